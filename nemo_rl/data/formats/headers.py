"""Finding the header of a CSV file or a sheet, and naming the cells of the rows below it."""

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

_SLACK = 50  # A joined file's header may have a name this much longer than any of the first.
_TOTALS = re.compile(r"(?i)((grand )?totals?|sum):?(\t[-+$€£%.,\d ]+)+")
_USUAL_NAMES = {"question", "answer", "problem", "solution", "prompt", "response", "completion"}

Record = tuple[str, Sequence[str]]
"""Where a row of a table is, and its cells."""


def folded(name: str) -> str:
    """Return the form in which the names of columns are compared."""
    return name.strip().casefold()


@dataclass(frozen=True)
class ExpectedColumns:
    """The columns that a source reads if its rows have them."""

    keys: tuple[str, ...]
    """As the config states them. A dot reaches into a nested column."""
    answers: tuple[str, ...]
    """The columns that may hold a row's answer."""
    spellings: dict[str, str]
    """The spelling that the rest of the program uses, by folded name."""

    @classmethod
    def of(cls, source: SourceConfig) -> "ExpectedColumns":
        own = (source.input_column, source.output_column, source.named.context_key)
        keys = (*KNOWN_COLUMNS, *filter(None, own))
        spellings = {folded(name): name for key in keys for name in (key, key.split(".")[0])}
        answers = (
            (source.output_key,) if source.output_key else (source.output_column, "completion")
        )
        return cls(keys, answers, spellings)

    def among(self, names: Iterable[str]) -> set[str]:
        return self.spellings.keys() & map(folded, names)


def find_header(records: Sequence[Record], expected: ExpectedColumns) -> int | None:
    """Return the index of the first record that names an expected column, if any does."""
    filled = [index for index, (_, cells) in enumerate(records) if _width(cells)]
    for index, following in zip(filled, [*filled[1:], None], strict=False):
        if expected.among(records[index][1]):
            # A title may itself hold a name, as "Prompt, with answers" does.
            below = () if following is None else records[following][1]
            if len(expected.among(records[index][1])) > 1 or len(expected.among(below)) < 2:
                return index
    return None


def check_title(above: Sequence[Record], header: Record, expected: ExpectedColumns) -> None:
    """Announce the lines above a header, or refuse them if they may be rows of the table."""
    if not (filled := [record for record in above if _width(record[1])]):
        return
    where, names = header
    like_rows = [record for record in filled if _width(record[1]) >= _width(names)]
    is_set_apart = not _width(above[-1][1])
    is_clearly_header = is_set_apart or len(expected.among(names)) >= min(2, _width(names))
    if len(like_rows) > (1 if is_clearly_header else 0):
        raise UserError(
            f"{where} looks like the header, since it names {min(expected.among(names))}, but "
            f"{like_rows[0][0]} above it looks like part of a table too: {_shown(like_rows[0][1])}."
            " Delete what is above the header, or name the columns with input_key and output_key"
        )
    log.warning(
        "%s is the header; left out %d line(s) above it, starting with %s",
        *(where, len(filled), _shown(filled[0][1])),
    )


class Header:
    """The names of a table's columns. A joined file's header may change their order midway."""

    names: list[str]
    read_indices: list[int]
    """The places of the expected columns."""
    answers: list[str]
    """The columns of answers, as this table spells them."""
    _row_width: int

    def __init__(self, header: Record, above: Sequence[Record], expected: ExpectedColumns) -> None:
        where, cells = header
        self._expected = expected
        self._take(_names(cells, where))
        self._spellings = {folded(name): name for name in self.names if name}
        self._read = expected.among(self.names)
        self._plausible = {*self._spellings, *expected.spellings, *_USUAL_NAMES}
        self._titles = [_filled(cells) for _, cells in above if _width(cells)]
        known = (*self.names, *(cell for title in self._titles for cell in title))
        self._longest = max(map(len, known)) + _SLACK

    def rows(
        self, records: Iterable[Record], is_sheet: bool = False
    ) -> Iterator[tuple[str, dict[str, str]]]:
        """Yield the rows below this header, through the titles and headers of joined files.

        As many records as a title may have are held back, until it is known that no header follows.
        """
        held: deque[Record] = deque()
        last: Record | None = None
        for record in chain(records, [None]):
            is_end = record is None or self._is_repeated_by(*record)
            if record and is_end:
                held = deque(line for line in held if not self._is_title(*line))
            elif record:
                held.append(record)
            while len(held) > (0 if is_end else max(1, len(self._titles))):
                where, cells = last = held.popleft()
                if is_sheet:  # A note beside the table has no header, and is left out.
                    cells = [*cells, *[""] * len(self.names)][: len(self.names)]
                yield where, self._row(cells, where)
            if last and is_end:
                _check_no_totals(last[0], last[1][: len(self.names)])
            if record and is_end:
                self._follow(*record)

    def _is_repeated_by(self, where: str, cells: Sequence[str]) -> bool:
        """Whether this is the header of a joined file."""
        if max(map(len, cells)) > self._longest or (filled := _filled(cells)) in self._titles:
            return False
        if len(self._spellings) == 1:  # Under the header "text", a row may well be "Text".
            return filled == _filled(self.names)
        return self._is_header(set(map(folded, filled)), cells, where)

    def _is_title(self, where: str, cells: Sequence[str]) -> bool:
        """Whether a record above a joined file's header is its title. Refuse one that may be."""
        filled = _filled(cells)
        if filled in self._titles:
            return True
        is_lone_cell = filled == (cells[0].strip(),) and len(self._read) > 1
        if is_lone_cell and (self._titles or len(cells) == 1):
            log.warning("%s is the title of a joined file; left out %s", where, _shown(filled))
            return True
        is_like_first_title = any(len(filled) <= len(title) for title in self._titles)
        if is_lone_cell or is_like_first_title:
            _check_no_totals(where, cells)
            raise UserError(
                f"{where} may be a row, or the title of the joined file whose header follows: "
                f"{_shown(cells)}. Delete the titles, or make each file a source of its own"
            )
        return False

    def _follow(self, where: str, cells: Sequence[str]) -> None:
        """Let a joined file's header take effect."""
        names = _names(cells, where)
        if sorted(names) != sorted(self.names):
            names = _names([self._spellings.get(folded(name), name) for name in names], where)
        self._take(names)

    def _row(self, cells: Sequence[str], where: str) -> dict[str, str]:
        """Name a row's cells.

        Empty cells at the end of the header, or of every row, are padding. At the end of only some
        rows, they are a sign of a separator that should have been in quotes.
        """
        if len(cells) == self._row_width == len(self.names):
            return dict(zip(self.names, cells, strict=True))
        self._row_width = self._row_width or len(cells)
        shared = min(len(cells), len(self.names))
        if len(cells) != self._row_width or any((*cells[shared:], *self.names[shared:])):
            is_odd = len(cells) != len(self.names)
            other = (
                f"the header {len(self.names)}" if is_odd else f"the row above {self._row_width}"
            )
            raise UserError(
                f"{where} has {len(cells)} cells, and {other}: {_shown(self.names)}. The header "
                "names each column, and a cell that holds the separator is put in quotes"
            )
        return dict(zip(self.names, cells, strict=False))

    def _take(self, names: list[str]) -> None:
        self.names, self._row_width = names, 0
        self.read_indices = [i for i, name in enumerate(names) if self._expected.among([name])]
        answers = set(map(folded, self._expected.answers))
        self.answers = [name for name in names if folded(name) in answers]

    def _is_header(self, names: set[str], cells: Sequence[str], where: str) -> bool:
        if names == self._spellings.keys() or (len(self._read) > 1 and names >= self._read):
            return True
        if len(names) > 1 and names <= self._plausible:
            raise UserError(
                f"{where} looks like the header of a joined file, but its columns {_shown(cells)} "
                f"are not {_shown(self.names)}; rename them, or make each file a source of its own"
            )
        return False


def _check_no_totals(where: str, cells: Sequence[str]) -> None:
    """Refuse a spreadsheet's row of totals, which would be trained on as a problem."""
    filled = _filled(cells)
    if len(filled) > 1 and _TOTALS.fullmatch("\t".join(filled)):
        raise UserError(f"{where} looks like a row of totals: {_shown(filled)}; delete it")


def _names(cells: Sequence[str], where: str) -> list[str]:
    check_width(len(cells), where)
    names = [cell.strip() for cell in cells]
    for name, count in Counter(names).items():
        if name and count > 1:
            raise UserError(f"{where} has more than one column named {name}")
    return names


def _filled(cells: Iterable[str]) -> tuple[str, ...]:
    return tuple(filter(None, map(str.strip, cells)))


def _width(cells: Iterable[str]) -> int:
    return len(_filled(cells))


def _shown(cells: Sequence[str]) -> str:
    return str([cell[:60] for cell in cells[:20]])
