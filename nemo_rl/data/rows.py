"""Reading the rows of a file or a hub data set, each with a name for error messages."""

import json
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import datasets
from datasets import Dataset
from datasets.exceptions import DatasetGenerationError
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id

from nemo_rl.errors import UserError

Rows = Iterator[tuple[str, Any]]


def read_rows(path: str, subset: str | None, split: str | None) -> Rows:
    """Each row as (where it is, its content)."""
    file = Path(path).expanduser()
    reader = _READERS.get(file.suffix.lower())
    if reader is None or file.is_dir():
        if file.is_file():
            raise UserError(f"{path}: a data file's name must end in {', '.join(_READERS)}")
        return _hub_rows(path, subset, split or "train")
    if not file.is_file():
        raise UserError(f"there is no data file {path}")
    if file.stat().st_size == 0:
        raise UserError(f"{path} is empty")
    return reader(file)


def _load(read: Callable[..., Dataset], file: Path, **options: Any) -> Dataset:
    """With no cache, so that an edited file is never stale."""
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


def _json_rows(file: Path) -> Rows:
    """One object on each line, or one list of objects.

    The JSON reader of `datasets` 5.2 turns text such as "2020-01-01" into a timestamp, and does
    not say which line is broken, so it only supplies the lines.
    """
    lines = _load(Dataset.from_text, file, encoding="utf-8-sig")["text"][:]
    if file.suffix.lower() == ".json" and "".join(lines).lstrip().startswith("["):
        for number, row in enumerate(_parse_json("\n".join(lines), file, 1), 1):
            yield f"{file}, row {number}", row
        return
    for number, line in enumerate(lines, 1):
        if line.strip():
            yield f"{file}, line {number}", _parse_json(line, file, number)


def _parse_json(text: str, file: Path, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise UserError(
            f"{file}, line {first_line + error.lineno - 1} is not valid JSON: {error.msg} "
            f"(column {error.colno})"
        ) from error


def _csv_rows(file: Path) -> Rows:
    """Every cell stays text: `007` and `NA` are answers, not a number and a gap."""
    options = {"header": None, "na_filter": False, "encoding": "utf-8-sig"}
    columns = _load(Dataset.from_csv, file, nrows=1, **options).num_columns
    table = _load(Dataset.from_csv, file, converters=dict.fromkeys(range(columns), str), **options)
    header, *rows = zip(*table.to_dict().values(), strict=True)
    names = [name.strip() for name in header]
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise UserError(f"{file} has more than one column named {repeated[0]}")
    for number, cells in enumerate(rows, 2):
        if any(cell.strip() for cell in cells):
            yield f"{file}, row {number}", dict(zip(names, cells, strict=True))


def _parquet_rows(file: Path) -> Rows:
    for number, row in enumerate(_load(Dataset.from_parquet, file), 1):
        yield f"{file}, row {number}", row


def _hub_rows(name: str, subset: str | None, split: str) -> Rows:
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # It would call a server that is not the hub.
    datasets.enable_progress_bars()
    folder = Path(name).expanduser()
    try:
        if not folder.is_dir():
            validate_repo_id(name)
        table = datasets.load_dataset(str(folder), subset, split=split)
    except HFValidationError as error:
        raise UserError(f"there is no data file or folder {name}") from error
    except (DatasetGenerationError, OSError, ValueError, RuntimeError) as error:
        raise UserError(f"cannot load the data set {name}: {error.__cause__ or error}") from error
    for number, row in enumerate(table, 1):
        yield f"{name} ({split}), row {number}", row


_READERS: dict[str, Callable[[Path], Rows]] = {
    ".jsonl": _json_rows,
    ".ndjson": _json_rows,
    ".json": _json_rows,
    ".csv": _csv_rows,
    ".parquet": _parquet_rows,
}


def is_file_name(path: str) -> bool:
    return Path(path).suffix.lower() in _READERS
