"""A dataset presents the rows of several sources as one sequence."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self, overload

import numpy as np

from nemo_rl.data.sources.source import Row, Source

_ROWS_AT_ONCE = 256


@dataclass(frozen=True, eq=False)
class Dataset(Sequence[Row]):
    """A dataset is a sequence of rows that are tokenized on demand.

    It stores only each row's source, and the row's number within that source. Iterating and
    indexing skip the rows that tokenizing drops, such as prompts that are too long. So `dataset[i]`
    has to tokenize every row up to the one that it returns. A large source is not tokenized whole
    at the start, so `len` also counts its rows that will be dropped, and is only an upper bound.
    """

    sources: Sequence[Source[Row]]
    owners: np.ndarray
    """`owners[i]` is the index in `sources` of the source that holds entry `i`."""
    numbers: np.ndarray
    """`numbers[i]` is the number of entry `i` among the rows of its source."""

    @classmethod
    def concatenated(cls, sources: Sequence[Source[Row]], numbers: Sequence[np.ndarray]) -> Self:
        """Take the rows `numbers[k]` of each source `k`, one whole source after another."""
        counts = [len(of_source) for of_source in numbers]
        owners = np.repeat(np.arange(len(sources), dtype=np.int32), counts)
        return cls(sources, owners, np.concatenate(numbers))

    @classmethod
    def interleaved(cls, sources: Sequence[Source[Row]], numbers: Sequence[np.ndarray]) -> Self:
        """Take the rows `numbers[k]` of each source `k`, one row from each source in turn."""
        joined = cls.concatenated(sources, numbers)
        turns = np.concatenate([np.arange(len(of_source)) for of_source in numbers])
        order = np.argsort(turns, kind="stable")
        return cls(sources, joined.owners[order], joined.numbers[order])

    def __len__(self) -> int:
        return len(self.numbers)

    def __iter__(self) -> Iterator[Row]:
        for start in range(0, len(self), _ROWS_AT_ONCE):
            yield from self._tokenize_at(np.arange(start, min(start + _ROWS_AT_ONCE, len(self))))

    @overload
    def __getitem__(self, index: int) -> Row: ...
    @overload
    def __getitem__(self, index: slice) -> list[Row]: ...
    def __getitem__(self, index: int | slice) -> Row | list[Row]:
        indices = np.arange(len(self))
        rows, _ = self.take(indices, np.max(indices[index], initial=-1) + 1)
        return rows[index]

    def take(self, indices: np.ndarray, count: int) -> tuple[list[Row], int]:
        """Return the first `count` rows at `indices` that tokenizing does not drop.

        There are fewer rows if the indices run out. The second result is the number of indices that
        were used up, including those of dropped rows.
        """
        rows: list[Row] = []
        used = 0
        while len(rows) < count and used < len(indices):
            chunk = indices[used : used + count - len(rows)]
            rows += self._tokenize_at(chunk)
            used += len(chunk)
        return rows, used

    @property
    def digest(self) -> bytes:
        """This is a hash of the rows' checksums in order, for format-1 checkpoints."""
        checksums = np.empty(len(self), dtype="<u4")
        for owner, source in enumerate(self.sources):
            owned = self.owners == owner
            checksums[owned] = source.row_cache.checksums[self.numbers[owned]]
        return hashlib.sha256(checksums.data).digest()

    def _tokenize_at(self, indices: np.ndarray) -> list[Row]:
        """Tokenize the entries at `indices`, and return those that are not dropped, in order."""
        owners, numbers = self.owners[indices], self.numbers[indices]
        tokenized = {
            owner: iter(self.sources[owner].tokenize(numbers[owners == owner].tolist()))
            for owner in np.unique(owners)
        }
        rows = [next(tokenized[owner]) for owner in owners]
        return [row for row in rows if row is not None]
