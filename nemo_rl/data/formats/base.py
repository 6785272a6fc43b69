"""This module defines what the file readers share: row labels, size limits and line reading."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, Self

from nemo_rl.errors import UserError
from nemo_rl.files import open_text


class RowLabel(str):
    """This names a row in errors, as "train.jsonl, line 3", and knows its data file's folder."""

    __slots__ = ("folder",)
    folder: Path
    """The row's relative image paths start here."""

    def __new__(cls, text: str, folder: Path) -> Self:
        label = super().__new__(cls, text)
        label.folder = folder
        return label


Rows = Iterator[tuple[str, Any]]
"""A file's reader yields pairs: the text that names a row in error messages, and the row."""
LabelledRows = Iterator[tuple[RowLabel, Any]]

MAX_ROW_BYTES = 10_000_000
MAX_COLUMNS = 10_000
BOM = "\ufeff"


def too_large(where: str) -> UserError:
    """Return the error for a row of more than `MAX_ROW_BYTES`."""
    return UserError(f"{where} is larger than the {MAX_ROW_BYTES / 1e6:g} MB that a row may hold")


def check_width(columns: int, where: str) -> None:
    """Refuse a table or a row that has more than `MAX_COLUMNS` columns."""
    if columns > MAX_COLUMNS:
        raise UserError(
            f"{where} has {columns:,} columns, and the limit is {MAX_COLUMNS:,}; remove those that "
            "the run does not read"
        )


def in_folder(rows: Rows, folder: Path) -> LabelledRows:
    """Record in each row's label that its relative image paths start at `folder`."""
    for where, row in rows:
        yield RowLabel(where, folder), row


def read_lines(file: Path) -> Iterator[str]:
    """Yield each line with its newline. Refuse one of more than `MAX_ROW_BYTES` characters.

    Reading stops at the limit, so such a line is never held in memory whole.
    """
    with open_text(file) as stream:
        for number, line in enumerate(iter(partial(stream.readline, MAX_ROW_BYTES + 1), ""), 1):
            if len(line) > MAX_ROW_BYTES:
                raise too_large(f"{file}, line {number}")
            yield line
