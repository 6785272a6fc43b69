"""The rows of one file, each with a name for error messages.

The JSON and CSV readers of `datasets` 5.2 turn text such as "2020-01-01" and "007" into dates and
numbers, and do not say which line is broken. For those formats it only supplies the lines.
"""

import csv
import json
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import datasets
from datasets import Dataset
from datasets.exceptions import DatasetGenerationError

from nemo_rl.errors import UserError

Rows = Iterator[tuple[str, Any]]


def _load(read: Callable[..., Dataset], file: Path, **options: Any) -> Dataset:
    """With no cache, so that an edited file is never stale."""
    if file.stat().st_size == 0:
        raise UserError(f"{file} is empty")
    datasets.disable_progress_bars()
    datasets.logging.set_verbosity(datasets.logging.CRITICAL)
    try:
        with tempfile.TemporaryDirectory() as scratch:
            # `datasets` would read brackets in the file's own name as a pattern.
            link = Path(scratch, f"rows{file.suffix.lower()}")
            link.symlink_to(file.absolute())
            return read(str(link), cache_dir=scratch, keep_in_memory=True, **options)
    except (DatasetGenerationError, OSError, ValueError) as error:
        cause = error.__cause__ or error
        advice = "; save it as UTF-8" if isinstance(cause, UnicodeError) else ""
        raise UserError(f"cannot read {file}: {str(cause).strip()}{advice}") from error


def _lines(file: Path) -> list[str]:
    table = _load(Dataset.from_text, file, encoding="utf-8-sig", keep_linebreaks=True)
    lines: list[str] = table["text"][:]
    return lines


def _json_rows(file: Path) -> Rows:
    """One object on each line, or one list of objects."""
    lines = _lines(file)
    if file.suffix.lower() == ".json" and "".join(lines).lstrip().startswith("["):
        for number, row in enumerate(_parse_json("".join(lines), file, 1), 1):
            yield f"{file}, row {number}", row
        return
    for number, line in enumerate(lines, 1):
        if line.strip():
            yield f"{file}, line {number}", _parse_json(line.rstrip(), file, number)


def _parse_json(text: str, file: Path, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise UserError(
            f"{file}, line {first_line + error.lineno - 1} is not valid JSON: {error.msg} "
            f"(column {error.colno}). A data file holds one object on each line, or, if its name "
            "ends in .json, one list of objects"
        ) from error


def _csv_rows(file: Path) -> Rows:
    csv.field_size_limit(2**31 - 1)
    reader = csv.reader(_lines(file), strict=True, skipinitialspace=True)
    names: list[str] = []
    line = 1
    try:
        for cells in reader:
            where, line = f"{file}, line {line}", reader.line_num + 1
            if not any(cell.strip() for cell in cells):
                continue
            if not names:
                names = _csv_header(cells, where)
            elif len(cells) == len(names):
                yield where, dict(zip(names, cells, strict=True))
            else:
                raise UserError(f"{where} has {len(cells)} cells, and the header {len(names)}")
    except csv.Error as error:
        raise UserError(f"{file}, line {line}: {error}; is a quote left open?") from error


def _csv_header(cells: list[str], where: str) -> list[str]:
    names = [cell.strip() for cell in cells]
    if len(names) == 1 and set(names[0]) & set(";\t|"):
        raise UserError(f"{where}: columns must be separated by commas, not as in {names[0]!r}")
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise UserError(f"{where} has more than one column named {repeated[0]}")
    return names


def _parquet_rows(file: Path) -> Rows:
    for number, row in enumerate(_load(Dataset.from_parquet, file), 1):
        yield f"{file}, row {number}", row


READERS: dict[str, Callable[[Path], Rows]] = {
    ".jsonl": _json_rows,
    ".ndjson": _json_rows,
    ".json": _json_rows,
    ".csv": _csv_rows,
    ".parquet": _parquet_rows,
}
