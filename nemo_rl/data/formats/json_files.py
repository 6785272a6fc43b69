"""The rows of JSON and JSON Lines files.

The JSON reader of `datasets` 5.2 turns text such as "2020-01-01" into dates, and does not say
which line is broken. So the standard library reads these formats.
"""

import json
import re
from itertools import count
from pathlib import Path
from typing import Any, TextIO

from nemo_rl.data.formats import base
from nemo_rl.data.formats.base import BOM, Rows, read_lines, too_large
from nemo_rl.errors import UserError
from nemo_rl.files import open_text

_JSON_RULE = (
    "A data file holds one object on each line, or, if its name ends in .json, one list of objects"
)
_SPACE_OR_BOM = re.compile(rf"[\s{BOM}]*")
_LIST_OF_OBJECTS = re.compile(r"\s*\[\s*\{")
_INDENTED_OBJECT = re.compile(r"\s*\{ *\n")
_PEEKED_CHARACTERS = 1000
_decode = json.JSONDecoder().raw_decode


def json_line_rows(file: Path) -> Rows:
    """Read JSON Lines, or what is often saved under that name: a list, or indented objects."""
    with open_text(file) as stream:
        start = stream.read(_PEEKED_CHARACTERS)
    is_json = _LIST_OF_OBJECTS.match(start) or _INDENTED_OBJECT.match(start)
    return json_rows(file) if is_json else _line_rows(file)


def _line_rows(file: Path) -> Rows:
    """Where files were joined, a line may hold a BOM, or two objects with no line end between."""
    name = str(file)
    for number, line in enumerate(read_lines(file), 1):
        where, line, place = f"{name}, line {number}", line.rstrip(), 0
        while place < len(line):
            if line[place] != "{":
                is_first = place == 0
                place = _SPACE_OR_BOM.match(line, place).end()  # type: ignore[union-attr]
                if place == len(line):
                    break
                if not is_first and line[place] != "{":
                    raise _not_json(where, json.JSONDecodeError("Extra data", line, place))
            try:
                row, place = _decode(line, place)
            except (ValueError, RecursionError) as error:
                raise _not_json(where, error) from error
            yield where, row


def json_rows(file: Path) -> Rows:
    with open_text(file) as stream:
        window = _Window(stream)
        if window.skip("["):
            yield from _json_list_rows(window, str(file))
        elif _INDENTED_OBJECT.match(window.text, window.place):
            yield from _indented_rows(window, str(file))
        else:
            yield from _line_rows(file)


class _Window:
    """A place in a stream, with enough text ahead of it for the largest row."""

    def __init__(self, stream: TextIO) -> None:
        self._stream, self._lines_before = stream, 0
        self.text, self.place, self.is_last = "", 0, False

    def skip_space(self) -> None:
        """Pass any space, and the BOMs of joined files."""
        while True:
            self.place = _SPACE_OR_BOM.match(self.text, self.place).end()  # type: ignore[union-attr]
            if self.is_last or len(self.text) - self.place > base.MAX_ROW_BYTES:
                break
            self._lines_before += self.text.count("\n", 0, self.place)
            more = self._stream.read(base.MAX_ROW_BYTES // 2)
            self.text, self.place, self.is_last = self.text[self.place :] + more, 0, not more

    def skip(self, mark: str) -> bool:
        """Pass any space, and then `mark` if it is next."""
        self.skip_space()
        found = self.text.startswith(mark, self.place)
        self.place += found
        return found

    def skip_to_next_list(self) -> bool:
        """Pass the opening bracket of a list of objects, if one is next."""
        self.skip_space()
        return bool(_LIST_OF_OBJECTS.match(self.text, self.place)) and self.skip("[")

    def line_at(self, place: int) -> int:
        return self._lines_before + self.text.count("\n", 0, place) + 1


def _json_list_rows(window: _Window, name: str) -> Rows:
    """`json.load` would hold the whole list."""
    for number in count(1):
        # A second list of objects follows where two files were joined.
        if window.skip("]"):
            if not window.skip_to_next_list():
                break
            window.skip_space()
        where = f"{name}, row {number}"
        yield where, _next_value(window, where)
        if not (window.skip(",") or window.text.startswith("]", window.place)):
            raise _not_json(f"{name}, line {window.line_at(window.place)}", "Expecting , or ]")
    if window.text[window.place :].strip():
        raise _not_json(f"{name}, line {window.line_at(window.place)}", "Text follows the list")


def _indented_rows(window: _Window, name: str) -> Rows:
    """Yield objects that follow each other over several lines each, as jq prints them."""
    for number in count(1):
        where = f"{name}, row {number}"
        yield where, _next_value(window, where)
        window.skip_space()
        if window.place == len(window.text):
            return


def _next_value(window: _Window, where: str) -> Any:
    start = window.place
    try:
        value, window.place = _decode(window.text, start)
    except json.JSONDecodeError as error:
        reached = len(window.text) if error.msg.startswith("Unterminated") else error.pos
        if reached - start > base.MAX_ROW_BYTES:
            raise too_large(where) from error
        raise _not_json(f"{where} (line {window.line_at(error.pos)})", error) from error
    except (ValueError, RecursionError) as error:
        raise _not_json(where, error) from error
    if window.place - start > base.MAX_ROW_BYTES:
        raise too_large(where)
    return value


def _not_json(where: str, cause: Exception | str) -> UserError:
    if isinstance(cause, json.JSONDecodeError):
        near = cause.doc[max(cause.pos - 20, 0) : cause.pos + 20]
        cause = f"{cause.msg.removesuffix(' at')} near {near!r}"
    return UserError(f"{where} is not valid JSON: {cause}. {_JSON_RULE}")
