"""This module reads one sheet of an Excel workbook as a table, with each cell's value as text."""

import logging
import re
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import Any

import openpyxl

from nemo_rl.data.formats.base import Rows
from nemo_rl.data.formats.headers import (
    HEADER_SEARCH_ROWS,
    ExpectedColumns,
    Header,
    Record,
    check_title,
    find_header,
)
from nemo_rl.errors import UserError

log = logging.getLogger(__name__)

MAX_UNPACKED_BYTES = 1_000_000_000
"""The size is limited because openpyxl holds all of a workbook's text in memory."""

_DIGITS = 15  # Excel keeps this many digits of a number, and turns the others into zeros.
_FORMAT_LITERALS = re.compile(r'"[^"]*"|\\.|\[[^\]]*\]|[_*].')
_RETYPE_ADVICE = "format the column as Text, and type the value again"


def excel_rows(file: Path, expected: ExpectedColumns) -> Rows:
    """Yield the rows of the one sheet that holds a table."""
    try:
        with ExitStack() as stack:
            yield from _sheet_rows(_Workbook(file, stack), expected)
    except UserError:
        raise
    except Exception as error:  # openpyxl passes on whatever a damaged part raises.
        raise UserError(
            f"cannot read {file} as an Excel workbook: {error}. Save it again as .xlsx, with no "
            "password"
        ) from error


class _Workbook:
    """This gives a workbook's sheets, and the saved results of their formulas.

    openpyxl loads either formulas or results, never both. So the file is opened for its formulas,
    and opened a second time when a result is first needed.
    """

    def __init__(self, file: Path, stack: ExitStack) -> None:
        self.file = file
        self._stack = stack
        with zipfile.ZipFile(file) as archive:
            if sum(part.file_size for part in archive.infolist()) > MAX_UNPACKED_BYTES:
                raise UserError(
                    f"{file} unpacks to more than the {MAX_UNPACKED_BYTES / 1e9:g} GB that a "
                    "workbook may hold; save it as CSV"
                )
            # XlsxWriter, which pandas uses, saves 0 as each formula's result, and sets this flag.
            self.has_placeholders = b'fullCalcOnLoad="1"' in archive.read("xl/workbook.xml")
        self.sheets = self._open(results=False).worksheets
        self._results: Iterator[tuple[int, Sequence[Any]]] | None = None

    def results(self, sheet: Any, number: int) -> Sequence[Any]:
        """Return the cells of row `number`, counted from 1, with results in place of formulas.

        All calls must be for the same sheet, with increasing numbers.
        """
        if self._results is None:
            self._results = enumerate(_cells(self._open(results=True)[sheet.title]), 1)
        return next(cells for found, cells in self._results if found == number)

    def _open(self, results: bool) -> Any:
        with warnings.catch_warnings(action="ignore"):  # It warns of styles and extensions.
            book = openpyxl.load_workbook(self.file, read_only=True, data_only=results)
        return self._stack.enter_context(closing(book))


def _cells(sheet: Any) -> Iterator[Sequence[Any]]:
    sheet.reset_dimensions()  # Some programs understate a sheet's size, which would cut rows off.
    rows: Iterator[Sequence[Any]] = sheet.iter_rows()
    return rows


def _sheet_rows(book: _Workbook, expected: ExpectedColumns) -> Rows:
    sheet, top, start = _data_sheet(book, expected)
    check_title(top[:start], top[start], expected)
    header = Header(top[start], top[:start], expected)
    return header.rows(_records(book, sheet, start, header), is_sheet=True)


def _records(book: _Workbook, sheet: Any, start: int, header: Header) -> Iterator[Record]:
    """Yield the records that are not blank, below the header whose row index is `start`.

    A cell of an expected column is refused if `_unreadable_reason` gives a reason for it.
    """
    name = str(book.file)
    for number, raw_cells in enumerate(islice(_cells(sheet), start + 1, None), start + 2):
        where = f"{name}, row {number}"
        cells = raw_cells
        if any(cell.data_type == "f" for cell in raw_cells):
            cells = book.results(sheet, number)
        for index in header.read_indices:
            if index >= len(cells):
                continue
            if reason := _unreadable_reason(raw_cells[index], cells[index], book):
                place = f"cell {raw_cells[index].coordinate} ({header.names[index]})"
                raise UserError(f"{where}: {place} {reason}")
        texts = _texts(cells)
        if any(map(str.strip, texts)):
            yield where, texts


def _data_sheet(book: _Workbook, expected: ExpectedColumns) -> tuple[Any, list[Record], int]:
    """Return the sheet that holds the table, its top rows, and the index of its header.

    It is the sheet whose header names the most expected columns. The workbook is refused if a
    second sheet seems to hold a table too: either it has rows below a header with an expected
    column, or its rows are at least as wide as the chosen header. Any other sheet is left out, with
    a warning unless its top rows are empty.
    """
    tops = {}
    for sheet in book.sheets:
        rows = enumerate(islice(_cells(sheet), HEADER_SEARCH_ROWS), 1)
        top: list[Record] = [(f"{book.file}, row {n}", _texts(cells)) for n, cells in rows]
        if any(cells for _, cells in top):
            tops[sheet] = top
    if not tops:
        raise UserError(f"{book.file} has no rows among the first {HEADER_SEARCH_ROWS} of a sheet")
    starts = {sheet: find_header(top, expected) for sheet, top in tops.items()}

    def count_expected_columns(sheet: Any) -> int:
        _, header_cells = tops[sheet][starts[sheet] or 0]
        return len(expected.among(header_cells))

    chosen = max(tops, key=count_expected_columns)
    start = starts[chosen]
    if start is None:  # The rows will be refused, with a message that lists their columns.
        start = next(index for index, (_, cells) in enumerate(tops[chosen]) if cells)
    names = tops[chosen][start][1]
    for sheet, top in tops.items():
        if sheet is chosen:
            continue
        wide_rows = sum(len(cells) >= len(names) for _, cells in top)
        is_wide_table = wide_rows > 1 or (wide_rows and starts[sheet] is not None)
        if is_wide_table or _has_expected_rows(top, starts[sheet], expected):
            raise UserError(
                f"{book.file} has a table on more than one sheet: {chosen.title!r} and "
                f"{sheet.title!r}. Save each sheet that you want to use as a file of its own"
            )
        log.warning("%s: left out the sheet %r, which seems to hold notes", book.file, sheet.title)
    return chosen, tops[chosen], start


def _has_expected_rows(top: list[Record], start: int | None, expected: ExpectedColumns) -> bool:
    """Say whether a sheet has rows below its header, whose index `find_header` gave as `start`.

    Notes that describe the columns do not count. They name the expected columns one below the
    other, whereas a header names them side by side.
    """
    if start is None:
        return False
    header, *below = (cells for _, cells in top[start:])
    describes_columns = len(expected.among(header)) == 1 and any(map(expected.among, below))
    return any(below) and not describes_columns


def _texts(cells: Sequence[Any]) -> list[str]:
    """Return the text of each cell, up to the last that is filled."""
    texts = [_text(cell) for cell in cells]
    while texts and not texts[-1]:
        texts.pop()
    return texts


def _text(cell: Any) -> str:
    """Return a cell's value as text.

    A number keeps up to 15 significant digits, however few of them the cell displays.
    """
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, str):
        # Excel writes a carriage return as _x000D_, and openpyxl 3.1 leaves it so.
        return value.replace("_x000D_", "\r").replace("\r\n", "\n").replace("\r", "\n")
    if isinstance(value, datetime) and "h" not in cell.number_format.lower():
        return value.date().isoformat()
    if isinstance(value, bool) or not isinstance(value, int | float):
        return str(value)
    text = format(Decimal(f"{value:.{_DIGITS}g}"), "f")
    is_padded = set(cell.number_format) == {"0"} and text.isdigit()  # 7 is shown as 007.
    return text.zfill(len(cell.number_format)) if is_padded else text


def _unreadable_reason(raw: Any, cell: Any, book: _Workbook) -> str | None:
    """Return why the text that was typed into a cell cannot be known, or None if it can.

    For a formula, `raw` holds the formula and `cell` its saved result. Otherwise they are the same.
    """
    value = cell.value
    if raw.data_type == "f":
        is_missing = value is None and cell.data_type != "str"
        if is_missing or (value == 0 and book.has_placeholders):
            return (
                f"holds the formula {getattr(raw.value, 'text', raw.value)} with no saved "
                f"result; recalculate and save the workbook in Excel, or {_RETYPE_ADVICE}"
            )
    if cell.data_type == "e":
        return f"holds the error {value}; correct it, or delete the row"
    if value is None or isinstance(value, str | bool):
        return None
    date_format = cell.number_format.lower().replace("\\", "")
    if isinstance(value, date | time | timedelta):
        if date_format.removesuffix(";@") in (
            "yyyy-mm-dd",
            "yyyy-mm-dd h:mm:ss",
            "yyyy-mm-dd hh:mm:ss",
        ):
            return None
        return (
            f"holds the date or time {value}, which Excel also makes of 1/2 and 3:4, and not "
            f"what was typed; {_RETYPE_ADVICE}"
        )
    if re.search("[%/]", _FORMAT_LITERALS.sub("", cell.number_format)):
        return f"holds {_text(cell)} but shows it as a percentage or a fraction; {_RETYPE_ADVICE}"
    if abs(value) >= 10**_DIGITS:
        return f"holds {value}, of which Excel keeps only {_DIGITS} digits; {_RETYPE_ADVICE}"
    return None
