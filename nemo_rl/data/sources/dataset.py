"""Rows from several sources as one sequence, which holds only their numbers."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self, overload

import numpy as np

from nemo_rl.data.sources.source import Row, Source

_ROWS_AT_ONCE = 256


@dataclass(frozen=True, eq=False)
class Dataset(Sequence[Row]):
    """Reading it tokenises from the first row on, and passes over those that are dropped.

    Which rows of a large source those are is not known beforehand, so `len` is an upper bound.
    """

    sources: Sequence[Source[Row]]
    owners: np.ndarray
    """For each place, the index of its source."""
    numbers: np.ndarray
    """For each place, its row in that source."""

    @classmethod
    def in_order(cls, sources: Sequence[Source[Row]], numbers: Sequence[np.ndarray]) -> Self:
        owners = np.repeat(np.arange(len(sources), dtype=np.int32), [len(it) for it in numbers])
        return cls(sources, owners, np.concatenate(numbers))

    @classmethod
    def in_turns(cls, sources: Sequence[Source[Row]], numbers: Sequence[np.ndarray]) -> Self:
        joined = cls.in_order(sources, numbers)
        order = np.argsort(np.concatenate([np.arange(len(it)) for it in numbers]), kind="stable")
        return cls(sources, joined.owners[order], joined.numbers[order])

    def __len__(self) -> int:
        return len(self.numbers)

    def __iter__(self) -> Iterator[Row]:
        for start in range(0, len(self), _ROWS_AT_ONCE):
            yield from self._at(np.arange(start, min(start + _ROWS_AT_ONCE, len(self))))

    @overload
    def __getitem__(self, index: int) -> Row: ...
    @overload
    def __getitem__(self, index: slice) -> list[Row]: ...
    def __getitem__(self, index: int | slice) -> Row | list[Row]:
        wanted = np.arange(len(self))[index]
        return self.take(np.arange(len(self)), np.max(wanted, initial=-1) + 1)[0][index]

    def take(self, places: np.ndarray, count: int) -> tuple[list[Row], int]:
        """Up to `count` rows from the start of `places`, and how many places that used."""
        rows: list[Row] = []
        used = 0
        while len(more := places[used : used + count - len(rows)]):
            rows, used = rows + self._at(more), used + len(more)
        return rows, used

    @property
    def digest(self) -> bytes:
        """Of what the rows hold, place by place."""
        checksums = np.empty(len(self), dtype="<u4")
        for owner, source in enumerate(self.sources):
            owned = self.owners == owner
            checksums[owned] = source.spool.checksums[self.numbers[owned]]
        return hashlib.sha256(checksums.data).digest()

    def _at(self, places: np.ndarray) -> list[Row]:
        owners, numbers = self.owners[places], self.numbers[places]
        tokenized = {
            owner: iter(self.sources[owner].tokenize(numbers[owners == owner].tolist()))
            for owner in np.unique(owners)
        }
        return [row for owner in owners if (row := next(tokenized[owner])) is not None]
