"""This module finds the header of a CSV file or a sheet, and names the cells of the rows below.

A title is any line with text above a header. A joined file is one that was appended to another, as
b.csv is by `cat a.csv b.csv`. The joined file's title and header then stand in the middle of the
table.
"""

import logging
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

from nemo_rl.config.data import SourceConfig
from nemo_rl.data.chat.columns import KNOWN_COLUMNS
from nemo_rl.data.formats.base import check_width
from nemo_rl.errors import UserError

log = logging.getLogger(__name__)

HEADER_SEARCH_ROWS = 100
"""The header is sought among this many lines at the top of a table."""

# A joined file's column name may be this many characters longer than the longest cell of the first
# file's header and title. A record with a longer cell is not taken for a header.
_EXTRA_NAME_LENGTH = 50
_TOTALS = re.compile(r"(?i)((grand )?totals?|sum):?(\t[-+$€£%.,\d ]+)+")
_USUAL_NAMES = {"question", "answer", "problem", "solution", "prompt", "response", "completion"}

Record = tuple[str, Sequence[str]]
"""A record is a table's row before its cells are named: its label, and its cells."""


def folded(name: str) -> str:
    """Return the form in which the names of columns are compared."""
    return name.strip().casefold()


@dataclass(frozen=True)
class ExpectedColumns:
    """These are the columns that a source reads if its rows have them."""

    keys: tuple[str, ...]
    """These are the names as configured or built in. A dot reaches into a nested column."""
    answers: tuple[str, ...]
    """These columns may hold a row's answer."""
    spellings: dict[str, str]
    """This maps a name, as `folded` returns it, to the spelling that the program uses."""

    @classmethod
    def of(cls, source: SourceConfig) -> "ExpectedColumns":
        configured = (source.input_column, source.output_column, source.named.context_key)
        keys = (*KNOWN_COLUMNS, *filter(None, configured), *source.named.distractor_keys)
        keys += source.reply_columns
        spellings = {}
        for key in keys:
            for name in (key, key.split(".")[0]):
                spellings[folded(name)] = name
        if source.reply_columns:
            return cls(keys, source.reply_columns, spellings)
        if source.output_key:
            return cls(keys, (source.output_key,), spellings)
        return cls(keys, (source.output_column, "completion"), spellings)

    def among(self, names: Iterable[str]) -> set[str]:
        """Return the folded names of the expected columns that are among `names`."""
        return self.spellings.keys() & map(folded, names)


def find_header(records: Sequence[Record], expected: ExpectedColumns) -> int | None:
    """Return the index of the header, or None if no record names an expected column.

    The header is the first record that names an expected column. But a record that names only one
    is passed over, as a title, if the next record that is not blank names several.
    """
    filled = [index for index, (_, cells) in enumerate(records) if _width(cells)]
    for index, following in zip(filled, [*filled[1:], None], strict=False):
        if expected.among(records[index][1]):
            # A title may itself hold a name, as "Prompt, with answers" does.
            below = () if following is None else records[following][1]
            if len(expected.among(records[index][1])) > 1 or len(expected.among(below)) < 2:
                return index
    return None


def check_title(above: Sequence[Record], header: Record, expected: ExpectedColumns) -> None:
    """Warn that the lines above a header are skipped, or refuse them if they may be rows.

    A line looks like a row if it has at least as many filled cells as the header. If two or more
    lines do, the table is refused. If one line does, the table is refused unless the header is
    beyond doubt. It is beyond doubt if it follows a blank line, if it names several expected
    columns, or if its only column is an expected one.
    """
    filled = [record for record in above if _width(record[1])]
    if not filled:
        return
    where, names = header
    like_rows = [record for record in filled if _width(record[1]) >= _width(names)]
    is_set_apart = not _width(above[-1][1])
    is_clearly_header = is_set_apart or len(expected.among(names)) >= min(2, _width(names))
    if len(like_rows) > (1 if is_clearly_header else 0):
        raise UserError(
            f"{where} looks like the header, since it names {min(expected.among(names))}, but "
            f"{like_rows[0][0]} above it looks like part of a table too: "
            f"{_excerpt(like_rows[0][1])}. Delete what is above the header, or name the columns "
            "with input_key and output_key"
        )
    log.warning(
        "%s is the header; left out %d line(s) above it, starting with %s",
        where,
        len(filled),
        _excerpt(filled[0][1]),
    )


class Header:
    """A header turns a table's records into rows, by giving each cell its column's name.

    If a joined file's header is met, the rows below it follow that header's order of columns.
    """

    names: list[str]
    read_indices: list[int]
    """These are the indices of the expected columns."""
    answers: list[str]
    """These are the answer columns, as this table spells them."""
    _row_width: int
    """The first row below the header has this many cells. It is 0 until that row is read."""

    def __init__(self, header: Record, above: Sequence[Record], expected: ExpectedColumns) -> None:
        where, cells = header
        self._expected = expected
        self._set_names(_column_names(cells, where))
        self._spellings = {folded(name): name for name in self.names if name}
        self._read = expected.among(self.names)
        self._plausible = {*self._spellings, *expected.spellings, *_USUAL_NAMES}
        self._titles = [_filled(cells) for _, cells in above if _width(cells)]
        known = (*self.names, *(cell for title in self._titles for cell in title))
        self._longest = max(map(len, known)) + _EXTRA_NAME_LENGTH

    def rows(
        self, records: Iterable[Record], is_sheet: bool = False
    ) -> Iterator[tuple[str, dict[str, str]]]:
        """Yield the rows below this header, skipping the titles and headers of joined files.

        A joined file's title can be recognized only once the header below it is read. So rows are
        yielded with a delay of as many records as the first file has title lines, and at least one.

        A table's last row is refused if it holds only a label such as "Total" and then numbers.
        `is_sheet` is true for an Excel sheet.
        """
        pending: deque[Record] = deque()
        last: Record | None = None
        title_length = max(1, len(self._titles))
        for record in chain(records, [None]):
            next_header = record if record and self._is_repeated_by(*record) else None
            ends_table = record is None or next_header is not None
            if next_header:
                pending = deque(line for line in pending if not self._is_title(*line))
            elif record:
                pending.append(record)
            while len(pending) > (0 if ends_table else title_length):
                last = pending.popleft()
                where, cells = last
                if is_sheet:  # A note beside the table has no header, and is left out.
                    padding = [""] * len(self.names)
                    cells = [*cells, *padding][: len(self.names)]
                yield where, self._row(cells, where)
            if last and ends_table:
                where, cells = last
                _check_no_totals(where, cells[: len(self.names)])
            if next_header:
                self._switch_header(*next_header)

    def _is_repeated_by(self, where: str, cells: Sequence[str]) -> bool:
        """Say whether a record is the header of a joined file.

        A record that looks like a header, but names other columns, is refused.
        """
        if max(map(len, cells)) > self._longest:
            return False
        filled = _filled(cells)
        if filled in self._titles:
            return False
        if len(self._spellings) == 1:  # Under the header "text", a row may well be "Text".
            return filled == _filled(self.names)
        return self._is_header(set(map(folded, filled)), cells, where)

    def _is_title(self, where: str, cells: Sequence[str]) -> bool:
        """Say whether a record above a joined file's header is a title. Refuse it if in doubt."""
        filled = _filled(cells)
        if filled in self._titles:
            return True
        is_lone_cell = filled == (cells[0].strip(),) and len(self._read) > 1
        if is_lone_cell and (self._titles or len(cells) == 1):
            log.warning("%s is the title of a joined file; left out %s", where, _excerpt(filled))
            return True
        is_like_first_title = any(len(filled) <= len(title) for title in self._titles)
        if is_lone_cell or is_like_first_title:
            _check_no_totals(where, cells)
            raise UserError(
                f"{where} may be a row, or the title of the joined file whose header follows: "
                f"{_excerpt(cells)}. Delete the titles, or make each file a source of its own"
            )
        return False

    def _switch_header(self, where: str, cells: Sequence[str]) -> None:
        """Name the following rows by a joined file's header, in the first header's spelling."""
        names = _column_names(cells, where)
        if sorted(names) != sorted(self.names):
            names = _column_names(
                [self._spellings.get(folded(name), name) for name in names], where
            )
        self._set_names(names)

    def _row(self, cells: Sequence[str], where: str) -> dict[str, str]:
        """Return a map from each column's name to the row's cell.

        Every row must have as many cells as the first row below the header, since another number
        suggests a delimiter that should have been quoted. The header may be longer or shorter than
        the rows, provided that the extra cells are empty.
        """
        if len(cells) == self._row_width == len(self.names):
            return dict(zip(self.names, cells, strict=True))
        self._row_width = self._row_width or len(cells)
        paired = min(len(cells), len(self.names))
        if len(cells) != self._row_width or any((*cells[paired:], *self.names[paired:])):
            if len(cells) != len(self.names):
                other = f"the header {len(self.names)}"
            else:
                other = f"the row above {self._row_width}"
            raise UserError(
                f"{where} has {len(cells)} cells, and {other}: {_excerpt(self.names)}. The header "
                "names each column, and a cell that holds the separator is put in quotes"
            )
        return dict(zip(self.names, cells, strict=False))

    def _set_names(self, names: list[str]) -> None:
        self.names = names
        self._row_width = 0
        self.read_indices = [i for i, name in enumerate(names) if self._expected.among([name])]
        answers = set(map(folded, self._expected.answers))
        self.answers = [name for name in names if folded(name) in answers]

    def _is_header(self, names: set[str], cells: Sequence[str], where: str) -> bool:
        """Say whether a record repeats this header. `names` holds its filled cells, folded.

        It does if it has the same names, in any order. If the header has several expected columns,
        it is enough that the record has all of those. A record that does not repeat the header is
        refused if it has several names and all are likely column names, such as `question` and
        `answer`, since it may be the header of a joined file with other columns.
        """
        if names == self._spellings.keys() or (len(self._read) > 1 and names >= self._read):
            return True
        if len(names) > 1 and names <= self._plausible:
            raise UserError(
                f"{where} looks like the header of a joined file, but its columns "
                f"{_excerpt(cells)} are not {_excerpt(self.names)}; rename them, or make each file "
                "a source of its own"
            )
        return False


def _check_no_totals(where: str, cells: Sequence[str]) -> None:
    """Refuse a spreadsheet's row of totals, which would be trained on as a problem."""
    filled = _filled(cells)
    if len(filled) > 1 and _TOTALS.fullmatch("\t".join(filled)):
        raise UserError(f"{where} looks like a row of totals: {_excerpt(filled)}; delete it")


def _column_names(cells: Sequence[str], where: str) -> list[str]:
    """Return a header's cells without surrounding spaces. Refuse a name that is repeated."""
    check_width(len(cells), where)
    names = [cell.strip() for cell in cells]
    for name, count in Counter(names).items():
        if name and count > 1:
            raise UserError(f"{where} has more than one column named {name}")
    return names


def _filled(cells: Iterable[str]) -> tuple[str, ...]:
    """Return the cells that are not blank, without surrounding spaces."""
    return tuple(filter(None, map(str.strip, cells)))


def _width(cells: Iterable[str]) -> int:
    """Count the cells that are not blank."""
    return len(_filled(cells))


def _excerpt(cells: Sequence[str]) -> str:
    return str([cell[:60] for cell in cells[:20]])
