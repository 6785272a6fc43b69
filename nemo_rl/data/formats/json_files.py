"""This module reads the rows of JSON and JSON Lines files.

The JSON reader of `datasets` 5.2 turns text such as "2020-01-01" into dates, and does not say which
line is broken. So the standard library decodes each row. `json.load` would hold a whole file in
memory, could not stop at the limit on a row's size, and refuses concatenated files.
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
    """Yield the objects of a JSON Lines file.

    Where files were concatenated, a line may hold a byte order mark (BOM), or two objects.
    """
    name = str(file)
    for number, line in enumerate(read_lines(file), 1):
        where = f"{name}, line {number}"
        line = line.rstrip()
        offset = 0
        while offset < len(line):
            if line[offset] != "{":
                is_first = offset == 0
                offset = _after_space(line, offset)
                if offset == len(line):
                    break
                if not is_first and line[offset] != "{":
                    raise _not_json(where, json.JSONDecodeError("Extra data", line, offset))
            try:
                row, offset = _decode(line, offset)
            except (ValueError, RecursionError) as error:
                raise _not_json(where, error) from error
            yield where, row


def json_rows(file: Path) -> Rows:
    """Yield the rows of a .json file: a list, a series of indented objects, or JSON Lines."""
    with open_text(file) as stream:
        window = _TextWindow(stream)
        if window.skip("["):
            yield from _json_list_rows(window, str(file))
        elif _INDENTED_OBJECT.match(window.text, window.offset):
            yield from _indented_rows(window, str(file))
        else:
            yield from _line_rows(file)


class _TextWindow:
    """This is a sliding window over a file, with enough text after `offset` for the largest row."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._lines_before = 0
        self.text = ""
        self.offset = 0
        self.is_at_end = False

    def skip_space(self) -> None:
        """Skip white space and concatenated files' byte order marks, and refill the window."""
        while True:
            self.offset = _after_space(self.text, self.offset)
            if self.is_at_end or len(self.text) - self.offset > base.MAX_ROW_BYTES:
                break
            self._lines_before += self.text.count("\n", 0, self.offset)
            more = self._stream.read(base.MAX_ROW_BYTES // 2)
            self.text = self.text[self.offset :] + more
            self.offset = 0
            self.is_at_end = not more

    def skip(self, mark: str) -> bool:
        """Skip white space, and then `mark` if it is next. Return whether it was."""
        self.skip_space()
        found = self.text.startswith(mark, self.offset)
        if found:
            self.offset += len(mark)
        return found

    def skip_to_next_list(self) -> bool:
        """Skip the opening bracket of a list of objects if one is next. Return whether it was."""
        self.skip_space()
        return bool(_LIST_OF_OBJECTS.match(self.text, self.offset)) and self.skip("[")

    def line_at(self, offset: int) -> int:
        """Return the file's line number for an offset in `text`."""
        return self._lines_before + self.text.count("\n", 0, offset) + 1


def _json_list_rows(window: _TextWindow, name: str) -> Rows:
    """Yield the elements of a list one at a time. Its opening bracket is already skipped."""
    for number in count(1):
        # A second list of objects follows where two files were concatenated.
        if window.skip("]"):
            if not window.skip_to_next_list():
                break
            window.skip_space()
        where = f"{name}, row {number}"
        yield where, _next_value(window, where)
        if not (window.skip(",") or window.text.startswith("]", window.offset)):
            raise _not_json(f"{name}, line {window.line_at(window.offset)}", "Expecting , or ]")
    if window.text[window.offset :].strip():
        raise _not_json(f"{name}, line {window.line_at(window.offset)}", "Text follows the list")


def _indented_rows(window: _TextWindow, name: str) -> Rows:
    """Yield objects that follow each other over several lines each, as jq prints them."""
    for number in count(1):
        where = f"{name}, row {number}"
        yield where, _next_value(window, where)
        window.skip_space()
        if window.offset == len(window.text):
            return


def _next_value(window: _TextWindow, where: str) -> Any:
    """Decode the JSON value at the window's offset, and move past it."""
    start = window.offset
    try:
        value, window.offset = _decode(window.text, start)
    except json.JSONDecodeError as error:
        reached = len(window.text) if error.msg.startswith("Unterminated") else error.pos
        if reached - start > base.MAX_ROW_BYTES:
            raise too_large(where) from error
        raise _not_json(f"{where} (line {window.line_at(error.pos)})", error) from error
    except (ValueError, RecursionError) as error:
        raise _not_json(where, error) from error
    if window.offset - start > base.MAX_ROW_BYTES:
        raise too_large(where)
    return value


def _after_space(text: str, offset: int) -> int:
    """Return the first offset from `offset` on that holds neither white space nor a BOM."""
    space = _SPACE_OR_BOM.match(text, offset)
    assert space, "the pattern also matches empty text"
    return space.end()


def _not_json(where: str, cause: Exception | str) -> UserError:
    if isinstance(cause, json.JSONDecodeError):
        near = cause.doc[max(cause.pos - 20, 0) : cause.pos + 20]
        cause = f"{cause.msg.removesuffix(' at')} near {near!r}"
    return UserError(f"{where} is not valid JSON: {cause}. {_JSON_RULE}")
