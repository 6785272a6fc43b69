"""What the readers of all formats share: rows with names for error messages, and their limits."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from nemo_rl.errors import UserError
from nemo_rl.files import open_text

Rows = Iterator[tuple[str, Any]]

MAX_ROW_BYTES = 10_000_000
MAX_COLUMNS = 10_000
BOM = "\ufeff"


def too_large(where: str) -> UserError:
    return UserError(f"{where} is larger than the {MAX_ROW_BYTES / 1e6:g} MB that a row may hold")


def check_width(columns: int, where: str) -> None:
    if columns > MAX_COLUMNS:
        raise UserError(
            f"{where} has {columns:,} columns, and the limit is {MAX_COLUMNS:,}; remove those that "
            "the run does not read"
        )


def folder_of(where: str) -> Path:
    """That of the file which a row's name begins with, or the data set's own."""
    name = where.rpartition(", ")[0]
    if name.endswith(")"):
        return Path(name.rpartition(" (")[0])
    return Path(name).parent


def read_lines(file: Path) -> Iterator[str]:
    """Yield each line with its end. The file is read no further than a line that is too long."""
    with open_text(file) as stream:
        for number, line in enumerate(iter(partial(stream.readline, MAX_ROW_BYTES + 1), ""), 1):
            if len(line) > MAX_ROW_BYTES:
                raise too_large(f"{file}, line {number}")
            yield line
