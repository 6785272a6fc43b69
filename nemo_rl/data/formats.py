"""The rows of one file, one at a time, each with a name for error messages.

The JSON and CSV readers of `datasets` 5.2 turn text such as "2020-01-01" and "007" into dates and
numbers, and do not say which line is broken. So the standard library reads those formats.
"""

import csv
import json
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, count
from pathlib import Path
from typing import Any, TextIO

from datasets import Dataset, Features, Image
from pyarrow import OSFile, ipc, parquet  # type: ignore[import-untyped, unused-ignore]

from nemo_rl.errors import UserError
from nemo_rl.files import open_text

Rows = Iterator[tuple[str, Any]]

MAX_ROW_BYTES = 10_000_000

_ROWS_AT_ONCE = 64  # Of a table, as Python objects.
_JSON_RULE = (
    "A data file holds one object on each line, or, if its name ends in .json, one list of objects"
)
_SPACE = re.compile(r"\s*")


def too_large(where: str) -> UserError:
    return UserError(f"{where} is larger than the {MAX_ROW_BYTES / 1e6:g} MB that a row may hold")


def folder_of(where: str) -> Path:
    """That of the file which a row's name begins with, or the data set's own."""
    name = where.rpartition(", ")[0]
    if name.endswith(")"):
        return Path(name.rpartition(" (")[0])
    return Path(name).parent


def _lines(file: Path) -> Iterator[str]:
    with open_text(file) as stream:
        for number, line in enumerate(iter(partial(stream.readline, MAX_ROW_BYTES + 1), ""), 1):
            if len(line) > MAX_ROW_BYTES:
                raise too_large(f"{file}, line {number}")
            yield line


def _json_line_rows(file: Path) -> Rows:
    name = str(file)
    for number, line in enumerate(_lines(file), 1):
        if line := line.rstrip():
            where = f"{name}, line {number}"
            try:
                yield where, json.loads(line)
            except (ValueError, RecursionError) as error:
                raise _not_json(where, error) from error


def _json_rows(file: Path) -> Rows:
    with open_text(file) as stream:
        window = _Window(stream)
        yield from _json_list_rows(window, str(file)) if window.skip("[") else _json_line_rows(file)


class _Window:
    """A place in a stream, with enough text ahead of it for the largest row."""

    def __init__(self, stream: TextIO) -> None:
        self._stream, self._lines_before = stream, 0
        self.text, self.place, self.is_last = "", 0, False

    def skip(self, mark: str) -> bool:
        """Pass any space, and then `mark` if it is next."""
        while True:
            self.place = _SPACE.match(self.text, self.place).end()  # type: ignore[union-attr]
            if self.is_last or len(self.text) - self.place > MAX_ROW_BYTES:
                break
            self._lines_before += self.text.count("\n", 0, self.place)
            more = self._stream.read(MAX_ROW_BYTES // 2)
            self.text, self.place, self.is_last = self.text[self.place :] + more, 0, not more
        found = self.text.startswith(mark, self.place)
        self.place += found
        return found

    def line_at(self, place: int) -> int:
        return self._lines_before + self.text.count("\n", 0, place) + 1


def _json_list_rows(window: _Window, name: str) -> Rows:
    """`json.load` would hold the whole list."""
    decode = json.JSONDecoder().raw_decode
    for number in count(1):
        if window.skip("]"):
            break
        where, start = f"{name}, row {number}", window.place
        try:
            row, window.place = decode(window.text, start)
        except json.JSONDecodeError as error:
            reached = len(window.text) if error.msg.startswith("Unterminated") else error.pos
            if reached - start > MAX_ROW_BYTES:
                raise too_large(where) from error
            raise _not_json(f"{where} (line {window.line_at(error.pos)})", error) from error
        except (ValueError, RecursionError) as error:
            raise _not_json(where, error) from error
        if window.place - start > MAX_ROW_BYTES:
            raise too_large(where)
        yield where, row
        if not (window.skip(",") or window.text.startswith("]", window.place)):
            raise _not_json(f"{name}, line {window.line_at(window.place)}", "Expecting , or ]")
    if window.text[window.place :].strip():
        raise _not_json(f"{name}, line {window.line_at(window.place)}", "Text follows the list")


def _not_json(where: str, cause: Exception | str) -> UserError:
    if isinstance(cause, json.JSONDecodeError):
        near = cause.doc[max(cause.pos - 20, 0) : cause.pos + 20]
        cause = f"{cause.msg.removesuffix(' at')} near {near!r}"
    return UserError(f"{where} is not valid JSON: {cause}. {_JSON_RULE}")


def _csv_rows(file: Path) -> Rows:
    csv.field_size_limit(MAX_ROW_BYTES)
    first, lines = _comma_separated(file)
    reader = csv.reader(lines, strict=True, skipinitialspace=", " in first)
    header: list[str] = []
    name, line = str(file), 1
    try:
        for cells in reader:
            where, line = f"{name}, line {line}", reader.line_num + 1
            if not any(map(str.strip, cells)):
                continue
            if not header:
                header, names = cells, _csv_names(cells, where)
            elif len(cells) != len(names):
                raise UserError(
                    f"{where} has {len(cells)} cells, and the header {len(names)}: {names}. The "
                    "header comes first, and a cell that holds a comma is put in quotes"
                )
            elif [cells[0].removeprefix("\ufeff"), *cells[1:]] != header:  # As in joined files.
                yield where, dict(zip(names, cells, strict=True))
    except csv.Error as error:
        raise UserError(f"{name}, line {line}: {error}; is a quote left open?") from error


def _comma_separated(file: Path) -> tuple[str, Iterator[str]]:
    """Its header, and all its lines. A file with other separators may also write 1.5 as 1,5."""
    lines, first = _lines(file), []
    for line in lines:
        first.append(line)
        if line.strip():
            if "," not in line and set(line) & set(";\t|"):
                raise UserError(
                    f"{file}, line {len(first)}: columns must be separated by commas, not as in "
                    f"{line.strip()[:80]!r}"
                )
            break
    return "".join(first), chain(first, lines)


def _csv_names(cells: list[str], where: str) -> list[str]:
    names = [cell.strip() for cell in cells]
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise UserError(f"{where} has more than one column named {repeated[0]}")
    return names


def _parquet_rows(file: Path) -> Rows:
    try:
        # By default it would read a row group whole, and one group may be the whole file.
        with parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False) as table:
            batches = table.iter_batches(_ROWS_AT_ONCE, use_threads=False)
            features = Features.from_arrow_schema(table.schema_arrow)
            yield from _table_rows(batches, features, str(file))
    except (OSError, ValueError, TypeError, NotImplementedError) as error:
        raise UserError(f"cannot read {file}: {str(error).strip()}") from error


def data_set_rows(table: Dataset, name: str) -> Rows:
    """Through its memory map, every page that was read would count as this process's memory."""
    files = [it["filename"] for it in table.cache_files]
    is_whole = files and str(table.split) in table.info.splits
    streams = (ipc.open_stream(OSFile(file)) for file in files)
    batches = chain.from_iterable(streams) if is_whole else table.data.to_batches()
    return _table_rows(batches, table.features, name)


def _table_rows(batches: Iterable[Any], features: Features, name: str) -> Rows:
    numbers, features = count(1), features.copy()
    _leave_images_encoded(features)
    for batch in batches:
        for start in range(0, len(batch), _ROWS_AT_ONCE):
            columns = features.decode_batch(batch.slice(start, _ROWS_AT_ONCE).to_pydict())
            for cells in zip(*columns.values(), strict=True):
                yield f"{name}, row {next(numbers)}", dict(zip(columns, cells, strict=True))


def _leave_images_encoded(feature: Any) -> None:
    """`datasets` would decode each one, and fetch it first if its path is a URL."""
    if isinstance(feature, Image):
        feature.decode = False
    elif isinstance(feature, dict):
        for inner in feature.values():
            _leave_images_encoded(inner)
    elif hasattr(feature, "feature"):
        _leave_images_encoded(feature.feature)


READERS: dict[str, Callable[[Path], Rows]] = {
    ".jsonl": _json_line_rows,
    ".ndjson": _json_line_rows,
    ".json": _json_rows,
    ".csv": _csv_rows,
    ".parquet": _parquet_rows,
}
