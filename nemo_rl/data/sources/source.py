"""All rows of a source are checked at the start, and each is tokenized when it is needed."""

import logging
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from hashlib import blake2b
from typing import Any, Generic, Protocol, TypeVar

import numpy as np

from nemo_rl.config.data import SourceConfig
from nemo_rl.config.env import OwnEnvConfig
from nemo_rl.data.chat.columns import BlankAnswer, Columns
from nemo_rl.data.formats.base import RowLabel
from nemo_rl.data.sources.digest import RowsDigest
from nemo_rl.data.sources.environment_rows import rows_for
from nemo_rl.data.sources.row_cache import CheckedRow, RowCache
from nemo_rl.errors import UserError

log = logging.getLogger(__name__)

# A source within `_SMALL_ROWS` and `_SMALL_BYTES` is tokenized whole at the start. Of a larger one,
# only a random sample is.
_SMALL_ROWS, _SMALL_BYTES = 10_000, 8_000_000
_SAMPLE_ROWS, _SAMPLE_BYTES = 1000, 2_000_000
_BYTES_AT_ONCE = 2**19  # The tokenizer needs some hundred bytes of memory for each byte of text.
_ROWS_BETWEEN_REPORTS = 250_000
_MOST_COLUMNS_NAMED = 20


class Tokenized(Protocol):
    """This is a row in a form that has token ids, such as a prompt or an SFT example."""

    @property
    def tokens(self) -> np.ndarray: ...


Row = TypeVar("Row", bound=Tokenized)


@dataclass(frozen=True)
class Outcome(Generic[Row]):
    """This is the result of tokenizing one row."""

    row: Row | None
    """This is None if the row is dropped."""
    notices: tuple[str, ...] = ()
    """The row counts toward these warnings, such as "dropped {} rows". The {} takes the count."""


class Reader(Protocol[Row]):
    """A reader turns a source's rows into an algorithm's inputs, such as prompts, in two passes.

    `check` sees every row once, at the start of a run. `tokenize` is slower, and is called whenever
    rows are needed. Both raise UserError for a broken row. A reader opens no data file: `rows_for`
    supplies the rows.
    """

    columns: Columns
    keeps_columns: bool
    """If this is true, `tokenize` also gets all of each row's columns, for a reward to read."""
    environment: OwnEnvConfig | None
    """This is the user's environment that plays the rows, if there is one."""

    def check(self, row: Any, where: RowLabel) -> tuple[bytes, Any]:
        """Check a row quickly, without tokenizing it, and return its problem and its content.

        The problem is bytes that identify the row's prompt, or the whole row if it is plain text or
        token ids. In an SFT conversation, the prompt is every message but the last. If
        `split_validation_size` holds a problem out, none of the source's rows with that problem is
        trained on. The content is what `tokenize` will need of the row, and is cached.
        """

    def bytes_in_files(self, content: Any) -> int:
        """Return the size of the files, such as images, that tokenizing this content will read."""

    def tokenize(self, rows: list[CheckedRow]) -> list[Outcome[Row]]:
        """Return one outcome for each row, in order."""

    def all_dropped(self, count: int, name: str) -> str:
        """Return the error message for the source `name`, none of whose `count` rows is usable."""


class Source(Generic[Row]):
    """A source holds the checked rows of one entry of `data.train` or `data.validation`."""

    def __init__(self, config: SourceConfig, reader: Reader[Row]) -> None:
        self.config = config
        self.columns = reader.columns
        self._reader = reader
        self.name = config.data_path or config.dataset_name or f"env.{config.environment}"
        self._problem_hashes = array("Q")
        self._file_bytes = array("I")
        self.digest = RowsDigest()
        self.row_cache = RowCache(self._checked_rows())
        if not self.row_cache:
            raise UserError(f"{self.name} has no rows")
        self._is_counted = np.zeros(len(self.row_cache), dtype=bool)
        self._counts: Counter[str] = Counter()
        self._reported: Counter[str] = Counter()
        self.numbers = self._tokenize_at_start()
        """These are the numbers of the cached rows that were not dropped at the start."""

    @property
    def problems(self) -> np.ndarray:
        """This holds a hash of the problem, or prompt, of each cached row, dropped or not.

        It is empty unless the source sets `split_validation_size`.
        """
        return np.asarray(self._problem_hashes)

    def tokenize(self, numbers: list[int]) -> list[Row | None]:
        """Tokenize the rows with these numbers, giving None for each that is dropped.

        A broken row is logged and dropped. It raises no error, since this is called during
        training, when the run may be days old.
        """
        rows = []
        for chunk in self._in_chunks(numbers):
            try:
                rows += self._tokenize(chunk)
            except UserError:
                rows += [self._tokenize_or_drop(number) for number in chunk]
        self._report(" (of the rows tokenized so far)")
        return rows

    def _checked_rows(self) -> Iterator[CheckedRow]:
        """Read, hash and check every row, and yield what is to be cached.

        A named set from the hub, or a local copy of one, skips the rows whose answer is blank, and
        is refused if they are more than half of its rows. In any other source, one such row is
        refused.
        """
        is_split = self.config.split_validation_size
        count = blanks = 0
        first_blank = None
        for count, (where, row) in enumerate(rows_for(self.config, self._reader.environment), 1):
            self.digest.add(row)
            try:
                problem, content = self._reader.check(row, where)
            except BlankAnswer as error:
                if not self.config.named.hub_name:  # Users can fix their own files.
                    raise
                blanks += 1
                first_blank = first_blank or error
                continue
            self._file_bytes.append(min(self._reader.bytes_in_files(content), 2**32 - 1))
            if self._file_bytes[-1]:
                self.digest.add(self._file_bytes[-1])  # The same paths may name other images.
            if is_split:
                self._problem_hashes.frombytes(blake2b(problem, digest_size=8).digest())
            if count % _ROWS_BETWEEN_REPORTS == 0:
                log.info("%s: checked %d rows", self.name, count)
            yield CheckedRow(where, content, row if self._reader.keeps_columns else {})
        if 2 * blanks > count:
            raise UserError(f"{first_blank}. Of {count} rows, {blanks} have a blank answer")
        self._report_checks(count, blanks)

    def _report_checks(self, total: int, blanks: int) -> None:
        """Log the rows, messages and columns that checking left out."""
        columns = self.columns
        notices = columns.notices + Counter({"dropped {} rows whose answer is blank": blanks})
        for notice, count in notices.items():
            log.warning("%s: %s", self.name, notice.format(f"{count} of {total}"))
        if unread := sorted(map(repr, columns.unread)):
            more = " and more" if len(unread) > _MOST_COLUMNS_NAMED else ""
            named = ", ".join(unread[:_MOST_COLUMNS_NAMED])
            if self._reader.keeps_columns:
                log.info("%s: only a reward can use these columns: %s%s", self.name, named, more)
            else:
                log.warning("%s: these columns are not used: %s%s", self.name, named, more)

    def _tokenize_at_start(self) -> np.ndarray:
        """Tokenize a small source or a sample of a large one, so that faults show before training.

        A broken row raises UserError here, and so does a source or sample with no usable row.
        Return the numbers of the rows to use: those that were not dropped or, for a large source,
        all of them.
        """
        total = len(self.row_cache)
        size = self.row_cache.size + sum(self._file_bytes)
        numbers = tried = np.arange(total)
        is_small = total <= _SMALL_ROWS and size <= _SMALL_BYTES
        if not is_small:
            count = min(total, _SAMPLE_ROWS, max(4, total * _SAMPLE_BYTES // size))
            tried = np.sort(np.random.default_rng(0).choice(total, count, replace=False))
        kept = []
        for chunk in self._in_chunks(tried):
            kept += [row is not None for row in self._tokenize(chunk)]
        if not any(kept):
            name = self.name if is_small else f"a sample of {self.name}"
            raise UserError(self._reader.all_dropped(len(tried), name))
        self._report("" if is_small else f" (a sample of its {total} rows)")
        return numbers[kept] if is_small else numbers

    def _in_chunks(self, numbers: Iterable[int]) -> Iterator[list[int]]:
        """Group row numbers into chunks of about `_BYTES_AT_ONCE`, to bound the memory in use."""
        chunk = []
        size = 0
        for number in numbers:
            chunk.append(number)
            size += self.row_cache.size_of(number) + self._file_bytes[number]
            if size >= _BYTES_AT_ONCE:
                yield chunk
                chunk = []
                size = 0
        if chunk:
            yield chunk

    def _tokenize(self, chunk: list[int]) -> list[Row | None]:
        outcomes = self._reader.tokenize([self.row_cache[number] for number in chunk])
        for number, outcome in zip(chunk, outcomes, strict=True):
            self._count(number, outcome.notices)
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
        """Count a row toward its notices, only the first time that it is tokenized."""
        if not self._is_counted[number]:
            self._is_counted[number] = True
            self._counts.update(notices)

    def _report(self, scope: str) -> None:
        """Log each notice that is new, or whose count has doubled since it was last logged."""
        for notice, count in self._counts.items():
            if count >= 2 * self._reported[notice]:
                self._reported[notice] = count
                fraction = f"{count} of {np.count_nonzero(self._is_counted)}"
                log.warning("%s: %s%s", self.name, notice.format(fraction), scope)
