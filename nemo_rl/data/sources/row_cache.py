"""Checked rows, kept on disk and read back by number."""

import os
import pickle
import tempfile
import weakref
import zlib
from array import array
from collections.abc import Iterable
from contextlib import suppress
from typing import IO, Any

import numpy as np

from nemo_rl.data.formats.base import MAX_ROW_BYTES, too_large
from nemo_rl.errors import UserError

Stored = tuple[str, Any]
"""Where a row came from, and its content."""


class RowCache:
    """The file has no name, so it goes with the process, and no edit to the data reaches a run."""

    def __init__(self, rows: Iterable[Stored]) -> None:
        ends, checksums = array("q", [0]), array("I")
        try:
            self._file = tempfile.TemporaryFile(buffering=2**20)  # noqa: SIM115
            weakref.finalize(self, _discard, self._file)
            for where, content in rows:
                pickled = pickle.dumps(content, protocol=5)
                if len(pickled) > MAX_ROW_BYTES:
                    raise too_large(where)
                record = where.encode(errors="replace") + b"\0" + pickled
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
        """Of each row's content, wherever it came from."""

    def __len__(self) -> int:
        return len(self.checksums)

    def __getitem__(self, number: int) -> Stored:
        record = os.pread(self._file.fileno(), self.size_of(number), self._ends[number])
        where, _, pickled = record.partition(b"\0")
        return where.decode(), pickle.loads(pickled)

    def size_of(self, number: int) -> int:
        return self._ends[number + 1] - self._ends[number]

    @property
    def size(self) -> int:
        return self._ends[-1]


def _discard(file: IO[bytes]) -> None:
    with suppress(OSError):  # Closing would try a failed write again.
        file.close()
