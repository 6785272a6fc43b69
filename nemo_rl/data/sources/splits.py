"""This module divides the rows of a run's sources between training and validation."""

from collections.abc import Callable

import numpy as np

from nemo_rl.config.data import DataConfig, SourceConfig
from nemo_rl.data.sources.dataset import Dataset
from nemo_rl.data.sources.source import Reader, Row, Source
from nemo_rl.errors import UserError


def read_splits(
    config: DataConfig, reader: Callable[[SourceConfig], Reader[Row]]
) -> tuple[Dataset[Row], Dataset[Row]]:
    """Read every source, and return the training rows and the validation rows.

    The validation rows come from two places. A training source gives one row for each distinct
    prompt that its `split_validation_size` holds out, and a source in `data.validation` gives all
    its rows. They are interleaved, one from each source in turn, so that a limit on their number
    does not leave out the last sources.
    """
    train_sources = [Source(entry, reader(entry)) for entry in config.train_sources]
    validation_sources = [Source(entry, reader(entry)) for entry in config.validation_sources]
    kept, held_out = zip(*map(split_source, train_sources), strict=True)
    validation = Dataset.interleaved(
        train_sources + validation_sources,
        [*held_out, *(source.numbers for source in validation_sources)],
    )
    if validation and not validation[:1]:  # Slicing tokenizes up to the first usable row.
        raise UserError("every row that is held out is dropped; raise split_validation_size")
    return Dataset.concatenated(train_sources, kept), validation


def split_source(source: Source[Row]) -> tuple[np.ndarray, np.ndarray]:
    """Return the numbers of a source's training rows, and of one row for each held-out problem.

    A problem is a distinct prompt. All of this source's rows of a held-out problem leave the
    training set, since data sets repeat a problem with several solutions.
    """
    fraction = source.config.split_validation_size
    if not fraction:
        return source.numbers, source.numbers[:0]
    hashes = source.problems[source.numbers]
    _, first_rows, problems = np.unique(hashes, return_index=True, return_inverse=True)
    distinct = len(first_rows)
    count = max(1, round(fraction * distinct))
    if count == distinct:
        raise UserError(
            f"split_validation_size={fraction} holds out all {distinct} distinct prompt(s) of "
            f"{source.name}; lower it, or name a source in data.validation"
        )
    seed = 42 if source.config.seed is None else source.config.seed
    held_out = np.random.default_rng(seed).permutation(distinct)[:count]
    return source.numbers[~np.isin(problems, held_out)], source.numbers[first_rows[held_out]]


def held_out_problems(train: Dataset[Row], validation: Dataset[Row]) -> dict[str, list[int]]:
    """Map each training source's digest to the hashes of the problems that it holds out.

    The arguments are the results of `read_splits`.
    """
    by_digest: dict[str, list[int]] = {}
    for owner, source in enumerate(train.sources):
        problems = source.problems[validation.numbers[validation.owners == owner]]
        by_digest.setdefault(source.digest.hexdigest(), []).extend(problems.tolist())
    return by_digest
