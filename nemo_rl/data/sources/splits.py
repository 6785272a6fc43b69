"""Dividing the rows of a run's sources between training and validation."""

from collections.abc import Callable

import numpy as np

from nemo_rl.config.data import DataConfig, SourceConfig
from nemo_rl.data.sources.dataset import Dataset
from nemo_rl.data.sources.source import Reader, Row, Source
from nemo_rl.errors import UserError


def read_splits(
    config: DataConfig, reader: Callable[[SourceConfig], Reader[Row]]
) -> tuple[Dataset[Row], Dataset[Row]]:
    """The training rows, and the validation rows with their sources taking turns.

    So a limit on the number of validation rows leaves out no source.
    """
    train = [Source(it, reader(it)) for it in config.train_sources]
    others = [Source(it, reader(it)) for it in config.validation_sources]
    kept, held_out = zip(*map(_split, train), strict=True)
    validation = Dataset.in_turns(train + others, [*held_out, *(it.numbers for it in others)])
    if validation and not validation[:1]:
        raise UserError("every row that is held out is dropped; raise split_validation_size")
    return Dataset.in_order(train, kept), validation


def _split(source: Source[Row]) -> tuple[np.ndarray, np.ndarray]:
    """By distinct problem, since data sets repeat a problem with several solutions."""
    share, seed = source.config.split_validation_size, source.config.seed
    if not share:
        return source.numbers, source.numbers[:0]
    _, first_rows, problems = np.unique(source.problems, return_index=True, return_inverse=True)
    distinct = len(first_rows)
    if (count := max(1, round(share * distinct))) == distinct:
        raise UserError(
            f"split_validation_size={share} holds out all {distinct} distinct prompt(s) of "
            f"{source.name}; lower it, or name a source in data.validation"
        )
    held_out = np.random.default_rng(42 if seed is None else seed).permutation(distinct)[:count]
    return source.numbers[~np.isin(problems, held_out)], source.numbers[first_rows[held_out]]
