"""The suffix of a data file's name chooses its reader."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from nemo_rl.data.formats.arrow_tables import arrow_rows, parquet_rows
from nemo_rl.data.formats.base import LabelledRows, Rows, in_folder
from nemo_rl.data.formats.headers import ExpectedColumns
from nemo_rl.data.formats.image_folders import with_images
from nemo_rl.data.formats.json_files import json_line_rows, json_rows
from nemo_rl.data.formats.text_files import delimited_rows, text_rows
from nemo_rl.errors import UserError
from nemo_rl.files import COMPRESSIONS

_Reader = Callable[[Path, ExpectedColumns], Rows]


def _excel_rows(file: Path, expected: ExpectedColumns) -> Rows:
    # openpyxl is slow to import, and seldom used.
    from nemo_rl.data.formats.excel_files import excel_rows

    return excel_rows(file, expected)


_TEXT_READERS: dict[str, _Reader] = {
    ".jsonl": lambda file, _: json_line_rows(file),
    ".ndjson": lambda file, _: json_line_rows(file),
    ".json": lambda file, _: json_rows(file),
    ".csv": delimited_rows,
    ".tsv": partial(delimited_rows, default_delimiter="\t"),
    ".txt": text_rows,
}
READERS: dict[str, _Reader] = {
    ".parquet": parquet_rows,
    ".arrow": arrow_rows,
    ".feather": arrow_rows,
    **_TEXT_READERS,
    ".xlsx": _excel_rows,
}
"""This maps a suffix to its reader. Among copies of a file, the earliest format here is read."""


def format_of(file: Path) -> str | None:
    """Return the suffix that chooses a file's reader, such as `.jsonl` for `a.JSONL.gz`.

    The result is None if no reader takes the file. Only text formats may be compressed.
    """
    plain = _without_compression(file)
    suffix = plain.suffix.lower()
    return suffix if suffix in (READERS if plain == file else _TEXT_READERS) else None


def is_metadata(file: Path) -> bool:
    """Say whether a file has the name of an image folder's rows, such as `metadata.jsonl.gz`."""
    return _without_compression(file).stem == "metadata"


def _without_compression(file: Path) -> Path:
    return file.with_suffix("") if file.suffix.lower() in COMPRESSIONS else file


def file_rows(file: Path, expected: ExpectedColumns) -> LabelledRows:
    """Yield the rows of one data file of any supported format.

    In a `metadata` file, a `file_name` column becomes images; see `with_images`.
    """
    suffix = format_of(file)
    if suffix is None:
        raise unknown_format(file)
    rows = READERS[suffix](file, expected)
    if is_metadata(file):
        rows = with_images(rows, file.parent)
    return in_folder(rows, file.parent)


def unknown_format(file: Path | str) -> UserError:
    """Return the error for a file whose suffix has no reader."""
    return UserError(
        f"{file}: a data file's name must end in {', '.join(READERS)}, and a text file's may add "
        f"{', '.join(COMPRESSIONS)}; unpack, convert or rename it"
    )
