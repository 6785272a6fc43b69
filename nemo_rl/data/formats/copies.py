"""This module finds data files that are copies in another format, so no row is read twice."""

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

    Among files with the same folder and stem, the one whose format comes first in `READERS` is
    kept. Each of the others is compared with it, by the expected columns only. A file that shares
    some rows with it, but is not the same row for row, is refused. So is any file of an unknown
    format.
    """
    by_stem = defaultdict(list)
    for file in files:
        suffix = format_of(file)
        if suffix is None:
            raise unknown_format(file)
        stem = file.name[: file.name.lower().rindex(suffix)]
        by_stem[file.parent, stem].append(file)
    copies = set()
    for group in by_stem.values():
        kept, *others = sorted(group, key=lambda file: list(READERS).index(format_of(file) or ""))
        for other in others:
            kept_hashes = array("q", _row_hashes(kept, expected))
            other_hashes = array("q", _row_hashes(other, expected))
            if kept_hashes == other_hashes:
                log.warning("Left out %s: it holds the same rows as %s", other, kept.name)
                copies.add(other)
            elif np.isin(kept_hashes, other_hashes).any():
                raise UserError(
                    f"{kept} and {other.name} share a name and some rows, so one may be an "
                    "outdated copy. Move it away, or rename it to read both"
                )
    return [file for file in files if file not in copies]


def _row_hashes(file: Path, expected: ExpectedColumns) -> Iterator[int]:
    """Hash the expected columns of each row. Cells count as text, as they are in a CSV file."""
    for _, row in file_rows(file, expected):
        cells = row.items() if isinstance(row, dict) else ()
        read = [(folded(name), str(cell)) for name, cell in cells if cell not in (None, "")]
        yield hash(frozenset(pair for pair in read if pair[0] in expected.spellings))
