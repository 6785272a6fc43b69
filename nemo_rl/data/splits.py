"""Dividing the rows of a run's sources between training and validation."""

import random
from collections.abc import Callable
from itertools import zip_longest
from typing import Protocol, TypeVar

import numpy as np

from nemo_rl.config.data import DataConfig, SourceConfig


class Tokenised(Protocol):
    @property
    def tokens(self) -> np.ndarray: ...


Row = TypeVar("Row", bound=Tokenised)


def read_splits(
    config: DataConfig, read: Callable[[SourceConfig], list[Row]]
) -> tuple[list[Row], list[Row]]:
    """The training rows, and the validation rows with their sources taking turns.

    So a limit on the number of validation rows leaves out no source.
    """
    splits = [_split(read(source), source) for source in config.train_sources]
    validation = [held_out for _, held_out in splits] + [*map(read, config.validation_sources)]
    in_turns = [row for turn in zip_longest(*validation) for row in turn if row]
    return [row for kept, _ in splits for row in kept], in_turns


def _split(rows: list[Row], source: SourceConfig) -> tuple[list[Row], list[Row]]:
    """By distinct tokens, since data sets repeat a problem with several solutions."""
    if not source.split_validation_size:
        return rows, []
    distinct = list({row.tokens.tobytes(): row for row in rows}.values())
    count = max(1, round(source.split_validation_size * len(distinct)))
    held_out = random.Random(42 if source.seed is None else source.seed).sample(distinct, count)
    taken = {row.tokens.tobytes() for row in held_out}
    return [row for row in rows if row.tokens.tobytes() not in taken], held_out
