"""This module saves and loads what a run logs about each sampled token.

A step can sample millions of tokens. Their numbers would take seconds to write as JSON, so they go
into a NumPy file beside the step's samples. That file has no token ids, from which a secret that is
hidden in the samples' text could be read back.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np


@dataclass(frozen=True, eq=False)
class TokenLog:
    """This describes the tokens that the policy sampled in one rollout, over all of its turns."""

    text_lengths: np.ndarray
    """[tokens] This is the number of characters that each token adds to its turn's text."""
    generator_logprobs: np.ndarray
    """[tokens] These are the log-probabilities with which the tokens were sampled."""
    trainer_logprobs: np.ndarray | None = None
    """[tokens] These are the trainer's, before the step's first update. Validation has none."""


def save_token_logs(path: Path, logs: Sequence[TokenLog]) -> None:
    """Write the logs' arrays end to end, with `counts`, the number of tokens in each log."""
    arrays = {
        name: np.concatenate([getattr(log, name) for log in logs])
        for name, values in vars(logs[0]).items()
        if values is not None
    }
    np.savez(path, allow_pickle=False, counts=[len(log.text_lengths) for log in logs], **arrays)


def load_token_logs(path: Path) -> list[TokenLog]:
    """Read what `save_token_logs` wrote."""
    with path.open("rb") as stream, np.load(stream) as file:
        arrays = dict(file)
    bounds = [0, *arrays.pop("counts").cumsum().tolist()]
    return [
        TokenLog(**{name: values[start:end] for name, values in arrays.items()})
        for start, end in pairwise(bounds)
    ]
