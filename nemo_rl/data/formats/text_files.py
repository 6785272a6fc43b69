"""This module reads the rows of CSV, TSV and plain text files.

The CSV reader of `datasets` 5.2 turns text such as "007" into numbers, and does not say which line
is broken. So CleverCSV finds the delimiter, and the standard library reads the cells as text.
"""

import csv
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, chain, islice
from pathlib import Path
from typing import Any

import clevercsv

from nemo_rl.data.formats import base
from nemo_rl.data.formats.base import BOM, MAX_COLUMNS, Rows, read_lines, too_large
from nemo_rl.data.formats.headers import (
    HEADER_SEARCH_ROWS,
    ExpectedColumns,
    Header,
    Record,
    check_title,
    find_header,
)
from nemo_rl.errors import UserError

_DELIMITERS = (",", ";", "\t", "|")
_SNIFFED_CHARACTERS = 1000
_EXCEL_HINT = re.compile(r'"?sep=([,;\t|])"?[,;\t]*\s*', re.IGNORECASE)
_NUMBER_WITH_COMMA = re.compile(
    r"[-+\u2212]?[$€£]?\s?\d+([.\s']\d{3})*,\d+([eE][-+]?\d+)?\s?[%$€£]?"
)
_THOUSANDS = re.compile(r"\D*[1-9]\d{0,2},\d{3}\D*")


def delimited_rows(file: Path, expected: ExpectedColumns, default_delimiter: str = ",") -> Rows:
    """Yield the rows of a CSV or TSV file, whose delimiter is detected from its header.

    `default_delimiter` applies if none is detected, as when the header has only one column.
    """
    csv.field_size_limit(base.MAX_ROW_BYTES)
    name = str(file)
    lines = read_lines(file)
    top = _top_lines(lines)
    hint = _EXCEL_HINT.fullmatch(top[0]) if top else None
    start, delimiter = _locate_header(top, hint, default_delimiter, name, expected)
    above = [
        (f"{name}, line {number}", next(csv.reader([line], delimiter=delimiter)))
        for number, line in enumerate(top[:start], 1)
    ]
    # A space after a delimiter is kept, since it may indent code, unless the header has one too.
    _, header_cells = next(_records(top[start:], name, start, delimiter=delimiter), ("", []))
    has_spaces = any(cell.startswith(" ") for cell in header_cells[1:])
    dialect = {"delimiter": delimiter, "skipinitialspace": has_spaces}
    if delimiter == "\t" and _is_unquoted(file, start, header_cells, dialect):
        dialect["quoting"] = csv.QUOTE_NONE
    records = _filled_records(chain(top[start:], lines), name, start, dialect)
    first = next(records, None)
    if first is None:
        return
    check_title(above[1:] if hint else above, first, expected)
    header = Header(first, above, expected)
    for where, row in header.rows(records):
        for column in header.answers:
            if delimiter != "," and "," in row.get(column, ""):
                _check_decimal_comma(row[column].strip(), delimiter, where)
        yield where, row


def text_rows(file: Path, expected: ExpectedColumns) -> Rows:
    """Yield each line of a .txt file as a row with the column `text`.

    If a tab-separated line near the top names several expected columns, the file is read as a table
    instead. Excel saves "Unicode Text" in that form.
    """
    if holds_table(file, expected):
        yield from delimited_rows(file, expected, "\t")
        return
    name = str(file)
    for number, line in enumerate(read_lines(file), 1):
        yield f"{name}, line {number}", {"text": line.removeprefix(BOM).removesuffix("\n")}


def holds_table(file: Path, expected: ExpectedColumns) -> bool:
    """Say whether a tab-separated line near the top of a file names several expected columns."""
    rows = (line.replace('"', "").split("\t", MAX_COLUMNS) for line in _top_lines(read_lines(file)))
    return any(len(expected.among(cells)) > 1 for cells in rows)


def _top_lines(lines: Iterator[str]) -> list[str]:
    """Take the lines among which the header is sought."""
    top = []
    size = 0
    for line in islice(lines, HEADER_SEARCH_ROWS):
        top.append(line)
        size += len(line)
        if size > base.MAX_ROW_BYTES:
            break
    return top


def _locate_header(
    top: list[str], hint: re.Match[str] | None, default: str, name: str, expected: ExpectedColumns
) -> tuple[int, str]:
    """Return the number of lines above the header, and its delimiter.

    Only the header says what the delimiter is, since prompts are full of commas and semicolons.
    `hint` is the match of Excel's `sep=;` line, if there is one. If no line names an expected
    column, the first line with any text is the header.
    """
    candidates: list[tuple[int, str]] = []
    records: list[Record] = []
    start = 1 if hint else 0
    while start < len(top):
        if hint:
            delimiter = hint[1]
        else:
            is_first = not candidates
            delimiter = _sniffed_delimiter(top[start:], expected, is_first) or default
        where, cells = next(
            _records(top[start:], name, start, delimiter=delimiter, skipinitialspace=True)
        )
        if any(map(str.strip, cells)):
            candidates.append((start, delimiter))
            records.append((where, cells[:MAX_COLUMNS]))
            if len(expected.among(records[-1][1])) > 1:
                break
        start += 1 + sum(cell.count("\n") for cell in cells)
    if not candidates:
        return len(top), default
    return candidates[find_header(records, expected) or 0]


def _sniffed_delimiter(lines: list[str], expected: ExpectedColumns, is_first: bool) -> str | None:
    """Return the delimiter that CleverCSV finds in the record with which `lines` start, or None.

    CleverCSV chooses among the delimiters for which splitting the record gives the name of an
    expected column. If there is no such delimiter, the result is None, unless `is_first` says that
    this is the file's first record with any text. That record serves as the header if no other is
    found, so for it every delimiter is tried.
    """
    quotes = accumulate(line.count('"') for line in lines)
    end = next((number for number, total in enumerate(quotes, 1) if total % 2 == 0), 1)
    line = "".join(lines[:end]).replace("\n", " ")  # A name in quotes may span lines.
    names = line.replace('"', "")
    offered = [mark for mark in _DELIMITERS if mark in names and _sets_off(mark, names, expected)]
    if not (offered or is_first):
        return None
    # CleverCSV 0.8 fails on a zero byte, and takes a quote after a space for text.
    sample = line[:_SNIFFED_CHARACTERS].replace("\0", "").strip(" ").replace(' "', '"')
    dialect = clevercsv.Sniffer().sniff(sample, offered or _DELIMITERS) if sample else None
    return dialect.delimiter if dialect else None


def _sets_off(delimiter: str, line: str, expected: ExpectedColumns) -> bool:
    """Say whether splitting `line` at `delimiter` gives the name of an expected column."""
    return bool(expected.among(line.split(delimiter, MAX_COLUMNS)))


def _is_unquoted(file: Path, start: int, names: Sequence[str], dialect: dict[str, Any]) -> bool:
    """Say whether the quotes in a tab-separated table are text, and do not enclose cells.

    Excel quotes cells, and scripts seldom do. So the file is read once with the quotes enclosing
    cells, and once with the quotes as text. The reading with fewer misfits wins, where a misfit is
    a record whose number of cells differs from the header's. In a tie the quotes enclose cells, but
    the file is refused as ambiguous if it has several columns and a quoted cell spans lines.
    """
    widths = {len(names), len("\t".join(names).rstrip("\t").split("\t"))}

    def count_misfits(quoting: int) -> tuple[float, str | None]:
        """Count the records of the wrong width, and label the first that spans several lines."""
        count = 0
        spanning = None
        lines = islice(read_lines(file), start, None)
        records = _filled_records(lines, str(file), start, dialect | {"quoting": quoting})
        try:
            if next(records, ("", names))[1] != names:  # The header itself has quotes.
                return math.inf, None
            for where, cells in records:
                if len(cells) not in widths:
                    count += 1
                if spanning is None and "\n" in "".join(cells):
                    spanning = where
        except UserError:  # The reading that is chosen will raise it again.
            return math.inf, None
        return count, spanning

    quoted, spanning = count_misfits(csv.QUOTE_MINIMAL)
    if not (quoted or spanning):
        return False
    plain, _ = count_misfits(csv.QUOTE_NONE)
    if spanning and plain == quoted and len(names) > 1:  # Any line fits a single column.
        raise UserError(
            f"{spanning} opens a quote that closes on a later line, and those lines also fit the "
            "header as separate rows. Save the file as CSV, JSON Lines or .xlsx"
        )
    return plain < quoted


def _filled_records(
    lines: Iterable[str], name: str, lines_above: int, dialect: dict[str, Any]
) -> Iterator[Record]:
    records = _records(lines, name, lines_above, strict=True, **dialect)
    return (record for record in records if any(map(str.strip, record[1])))


def _records(lines: Iterable[str], name: str, lines_above: int, **dialect: Any) -> Iterator[Record]:
    """Split lines into records, each of which may span several lines inside quotes."""
    where = ""
    size = 0

    def counted_lines() -> Iterator[str]:
        nonlocal where, size
        for number, line in enumerate(lines, lines_above + 1):
            if not size:  # This line starts a record, and perhaps a joined file.
                where = f"{name}, line {number}"
                line = line.removeprefix(BOM)
            size += len(line)
            if size > base.MAX_ROW_BYTES:
                raise UserError(f"{too_large(where)}; is a quote left open?")
            yield line

    try:
        for cells in csv.reader(counted_lines(), **dialect):
            yield where, cells
            size = 0
    except csv.Error as error:
        raise UserError(f"{where}: {error}; is a quote left open?") from error


def _check_decimal_comma(answer: str, delimiter: str, where: str) -> None:
    """Refuse a numeric answer whose comma may be a decimal mark, as in 1,5.

    A reward would read that comma as separating a list or thousands. Spreadsheets put semicolons
    between columns only in locales that have a decimal comma, so with semicolons even 1,234 is
    refused. Tabs are used in every locale, so with tabs or `|`, 1,234 is accepted as thousands. A
    file with commas between its columns is not checked.
    """
    if _NUMBER_WITH_COMMA.fullmatch(answer) and (
        delimiter == ";" or not _THOUSANDS.fullmatch(answer)
    ):
        raise UserError(
            f"{where}: the answer {answer!r} may have a decimal comma, since this file has "
            f"{delimiter!r} between its columns. Write a decimal with a point (1.5), thousands "
            "with no comma (1234) and a list with a space (1, 5), or save the file as .xlsx"
        )
