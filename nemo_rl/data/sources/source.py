"""One source's rows: all are checked at the start, and each is tokenised when it is needed."""

import logging
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from hashlib import blake2b
from typing import Any, Generic, Protocol, TypeVar

import numpy as np

from nemo_rl.config.data import SourceConfig
from nemo_rl.data.chat.columns import BlankAnswer, Columns
from nemo_rl.data.sources.digest import RowsDigest
from nemo_rl.data.sources.row_cache import RowCache, Stored
from nemo_rl.data.sources.rows import read_rows
from nemo_rl.errors import UserError

log = logging.getLogger(__name__)

# A source within both limits is tokenised whole at the start; of any other, a sample is.
_SMALL_ROWS, _SMALL_BYTES = 10_000, 8_000_000
_SAMPLE_ROWS, _SAMPLE_BYTES = 1000, 2_000_000
_BYTES_AT_ONCE = 2**19  # The tokenizer needs some hundred bytes for each.
_ROWS_BETWEEN_REPORTS = 250_000
_MOST_COLUMNS_NAMED = 20


class Tokenized(Protocol):
    @property
    def tokens(self) -> np.ndarray: ...


Row = TypeVar("Row", bound=Tokenized)


@dataclass(frozen=True)
class Outcome(Generic[Row]):
    row: Row | None
    """None if it is dropped."""
    counts_as: tuple[str, ...] = ()
    """Notices such as "dropped {} rows", in which {} takes the count."""


class Reader(Protocol[Row]):
    """What an algorithm makes of a row. `check` and `tokenize` raise UserError for a broken one."""

    columns: Columns

    def check(self, row: Any, where: str) -> tuple[bytes, Any]:
        """Quickly, with no tokenizer: the problem that the row poses, and what to keep of it."""

    def bytes_in_files(self, content: Any) -> int:
        """What tokenising a row reads besides what `check` kept of it."""

    def tokenize(self, rows: list[Stored]) -> list[Outcome[Row]]: ...

    def all_dropped(self, count: int, name: str) -> str:
        """The error if none of that many rows can be used."""


class Source(Generic[Row]):
    def __init__(self, config: SourceConfig, reader: Reader[Row]) -> None:
        self.config, self._reader = config, reader
        self.name = config.data_path or config.dataset_name or ""
        self._problems = array("Q")
        self._in_files = array("I")
        self.digest = RowsDigest()
        self.spool = RowCache(self._checked())
        if not self.spool:
            raise UserError(f"{self.name} has no rows")
        self._is_counted = np.zeros(len(self.spool), dtype=bool)
        self._counts: Counter[str] = Counter()
        self._reported: Counter[str] = Counter()
        self.numbers = self._try_out()
        """Of the rows in the spool that are not yet known to be dropped."""

    @property
    def problems(self) -> np.ndarray:
        """For each of `numbers`, a hash of its problem. Only a source that is split has them."""
        problems: np.ndarray = np.asarray(self._problems)[self.numbers]
        return problems

    def tokenize(self, numbers: list[int]) -> list[Row | None]:
        """A run may be days old by now, so a broken row is only named and dropped."""
        rows = []
        for lot in self._in_lots(numbers):
            try:
                rows += self._tokenize(lot)
            except UserError:
                rows += [self._tokenize_or_drop(number) for number in lot]
        self._report(" (of the rows tokenised so far)")
        return rows

    def _checked(self) -> Iterator[Stored]:
        is_split = self.config.split_validation_size
        count, blanks, first_blank = 0, 0, None
        for count, (where, row) in enumerate(read_rows(self.config), 1):
            self.digest.add(row)
            try:
                problem, content = self._reader.check(row, where)
            except BlankAnswer as error:
                if not self.config.named.hub_name:  # Users can mend their own files.
                    raise
                blanks, first_blank = blanks + 1, first_blank or error
                continue
            self._in_files.append(min(self._reader.bytes_in_files(content), 2**32 - 1))
            if self._in_files[-1]:
                self.digest.add(self._in_files[-1])  # Other images may have the same names.
            if is_split:
                self._problems.frombytes(blake2b(problem, digest_size=8).digest())
            if count % _ROWS_BETWEEN_REPORTS == 0:
                log.info("%s: checked %d rows", self.name, count)
            yield where, content
        if 2 * blanks > count:
            raise UserError(f"{first_blank}. Of {count} rows, {blanks} have a blank answer")
        self._report_checks(count, blanks)

    def _report_checks(self, total: int, blanks: int) -> None:
        """Say what the pass over all rows left out."""
        columns = self._reader.columns
        notices = columns.notices + Counter({"dropped {} rows whose answer is blank": blanks})
        for notice, count in notices.items():
            log.warning("%s: %s", self.name, notice.format(f"{count} of {total}"))
        if unread := sorted(map(repr, columns.unread)):
            more = " and more" if len(unread) > _MOST_COLUMNS_NAMED else ""
            named = ", ".join(unread[:_MOST_COLUMNS_NAMED])
            log.warning("%s: these columns are not used: %s%s", self.name, named, more)

    def _try_out(self) -> np.ndarray:
        total, size = len(self.spool), self.spool.size + sum(self._in_files)
        numbers = tried = np.arange(total)
        is_small = total <= _SMALL_ROWS and size <= _SMALL_BYTES
        if not is_small:
            count = min(total, _SAMPLE_ROWS, max(4, total * _SAMPLE_BYTES // size))
            tried = np.sort(np.random.default_rng(0).choice(total, count, replace=False))
        kept = [row is not None for lot in self._in_lots(tried) for row in self._tokenize(lot)]
        if not any(kept):
            name = self.name if is_small else f"a sample of {self.name}"
            raise UserError(self._reader.all_dropped(len(tried), name))
        self._report("" if is_small else f" (a sample of its {total} rows)")
        return numbers[kept] if is_small else numbers

    def _in_lots(self, numbers: Iterable[int]) -> Iterator[list[int]]:
        lot, size = [], 0
        for number in numbers:
            lot.append(number)
            size += self.spool.size_of(number) + self._in_files[number]
            if size >= _BYTES_AT_ONCE:
                yield lot
                lot, size = [], 0
        if lot:
            yield lot

    def _tokenize(self, lot: list[int]) -> list[Row | None]:
        outcomes = self._reader.tokenize([self.spool[number] for number in lot])
        for number, outcome in zip(lot, outcomes, strict=True):
            self._count(number, outcome.counts_as)
        return [outcome.row for outcome in outcomes]

    def _tokenize_or_drop(self, number: int) -> Row | None:
        try:
            return self._tokenize([number])[0]
        except UserError as error:
            if not self._is_counted[number]:
                log.warning("Dropped a broken row. %s", error)
            self._count(number, ("dropped {} rows that are broken",))
            return None

    def _count(self, number: int, notices: tuple[str, ...]) -> None:
        if not self._is_counted[number]:
            self._is_counted[number] = True
            self._counts.update(notices)

    def _report(self, scope: str) -> None:
        """Each count that has doubled since it was last given."""
        for notice, count in self._counts.items():
            if count >= 2 * self._reported[notice]:
                self._reported[notice] = count
                share = f"{count} of {np.count_nonzero(self._is_counted)}"
                log.warning("%s: %s%s", self.name, notice.format(share), scope)
