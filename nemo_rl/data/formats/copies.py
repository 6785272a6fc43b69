"""This module finds a data file's copies in other formats, such as a.csv beside a.jsonl."""

import logging
from array import array
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from nemo_rl.data.formats.headers import ExpectedColumns, folded
from nemo_rl.data.formats.readers import READERS, file_rows, format_of, unknown_format
from nemo_rl.errors import UserError

log = logging.getLogger(__name__)


def without_copies(files: list[Path], expected: ExpectedColumns) -> list[Path]:
    """Return `files` with only one of each set of copies, such as a.csv and a.jsonl.

    Only files with the same folder and stem are compared, and only by the columns that the source
    reads. Of those that hold the same rows, the one whose format comes first in `READERS` is kept.
    Two that share some rows, but are not the same row for row, are refused. So is any file of an
    unknown format.
    """
    by_stem = defaultdict(list)
    for file in files:
        suffix = format_of(file)
        if suffix is None:
            raise unknown_format(file)
        stem = file.name[: file.name.lower().rindex(suffix)]
        by_stem[file.parent, stem].append(file)
    copies: set[Path] = set()
    for namesakes in by_stem.values():
        if len(namesakes) > 1:
            copies.update(_copies_among(namesakes, expected))
    return [file for file in files if file not in copies]


def _copies_among(namesakes: list[Path], expected: ExpectedColumns) -> Iterator[Path]:
    """Yield the files to leave out, since another in a preferred format holds the same rows.

    Formats are preferred in the order of `READERS`. Files that overlap only in part are refused.
    """
    kept: dict[Path, array[int]] = {}
    for file in sorted(namesakes, key=lambda file: list(READERS).index(format_of(file) or "")):
        hashes = array("q", _row_hashes(file, expected))
        for original, original_hashes in kept.items():
            if hashes == original_hashes:
                log.warning("Left out %s: it holds the same rows as %s", file, original.name)
                yield file
                break
            if np.isin(original_hashes, hashes).any():
                raise UserError(
                    f"{original} and {file.name} share a name and some rows, so one may be an "
                    "outdated copy. Move it away, or rename it to read both"
                )
        else:
            kept[file] = hashes


def _row_hashes(file: Path, expected: ExpectedColumns) -> Iterator[int]:
    """Hash the expected columns of each row. Cells count as text, as they are in a CSV file."""
    for _, row in file_rows(file, expected):
        cells = row.items() if isinstance(row, dict) else ()
        read = [(folded(name), str(cell)) for name, cell in cells if cell not in (None, "")]
        yield hash(frozenset(pair for pair in read if pair[0] in expected.spellings))
