"""Checked rows are kept on disk, and read back by number."""

import io
import os
import pickle
import tempfile
import weakref
import zlib
from array import array
from bisect import bisect_right
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from nemo_rl.data.formats.base import MAX_ROW_BYTES, RowLabel, too_large
from nemo_rl.errors import UserError


class CheckedRow(NamedTuple):
    """This is what is cached of a row."""

    where: RowLabel
    content: Any
    """This is what `Reader.check` kept of the row."""
    columns: dict[str, Any]
    """This is the whole row if `Reader.keeps_columns` is true, and is otherwise empty."""


class RowCache:
    """The cache pickles a source's rows into a temporary file.

    The file has no name, so it disappears with the process. Since it is a copy, editing a data file
    does not affect a run that has started. Image files that the rows name are not copied.
    """

    def __init__(self, rows: Iterable[CheckedRow]) -> None:
        ends = array("q", [0])
        checksums = array("I")
        # Consecutive rows mostly have the same folder, so only the changes are recorded.
        self._folders: list[Path] = []
        self._folder_starts: list[int] = []
        try:
            self._file = tempfile.TemporaryFile(buffering=2**20)  # noqa: SIM115
            weakref.finalize(self, _discard, self._file)
            for where, content, columns in rows:
                pickled = pickle.dumps(content, protocol=5)
                if len(pickled) > MAX_ROW_BYTES:
                    raise too_large(where)
                if not self._folders or where.folder is not self._folders[-1]:
                    self._folders.append(where.folder)
                    self._folder_starts.append(len(checksums))
                record = where.encode(errors="replace") + b"\0" + pickled
                record += pickle.dumps(columns, protocol=5)
                ends.append(ends[-1] + self._file.write(record))
                checksums.append(zlib.crc32(pickled))
            self._file.flush()
        except OSError as error:
            raise UserError(
                f"cannot keep the rows in {tempfile.gettempdir()}: {error.strerror}; set TMPDIR to "
                "a folder with room for them"
            ) from error
        self._ends = ends
        self.checksums = np.asarray(checksums)
        """This holds the CRC-32 of each row's pickled content, without its label and columns."""

    def __len__(self) -> int:
        return len(self.checksums)

    def __getitem__(self, number: int) -> CheckedRow:
        record = os.pread(self._file.fileno(), self.size_of(number), self._ends[number])
        where, _, pickled = record.partition(b"\0")
        folder = self._folders[bisect_right(self._folder_starts, number) - 1]
        both = io.BytesIO(pickled)
        return CheckedRow(RowLabel(where.decode(), folder), pickle.load(both), pickle.load(both))

    def size_of(self, number: int) -> int:
        """Return the bytes that one row takes in the file."""
        return self._ends[number + 1] - self._ends[number]

    @property
    def size(self) -> int:
        """This is the size of the whole file, in bytes."""
        return self._ends[-1]


def _discard(file: IO[bytes]) -> None:
    with suppress(OSError):  # Closing would try a failed write again.
        file.close()
