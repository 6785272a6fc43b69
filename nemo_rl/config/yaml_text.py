"""This module parses the YAML of files and overrides into plain values, within limits on size.

An error gives the place and the cause, and never quotes a value. In text that does not parse, a
secret cannot be told from anything else.
"""

import io
import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from nemo_rl.config.interpolation import MAX_VALUES
from nemo_rl.errors import UserError
from nemo_rl.files import open_text
from nemo_rl.redaction import HIDDEN, redact_assignments

_MAX_CHARACTERS = 1_000_000
_MAX_NESTING = 32
_EXPANDED_LIMITS = {"nodes": 10_000, "characters": _MAX_CHARACTERS, "references": MAX_VALUES}
# YAML reads 010 as 8, in base 8, and 1:30 as 90, in base 60.
_ODD_BASE = re.compile(r"[-+]?(0[0-7]+|[1-9][0-9]*(:[0-5]?[0-9])+)")
_QUOTED = re.compile(r"(?s)['\"].*")
# The messages of these errors quote nothing but YAML's own punctuation.
_SYNTAX_ERRORS = (yaml.reader.ReaderError, yaml.scanner.ScannerError, yaml.parser.ParserError)
# PyYAML 6 raises these bare errors for `!!bool x`, an empty `!!int` and `!!timestamp x`.
_TAG_ERRORS = (KeyError, IndexError, AttributeError)
_ERRORS = (
    yaml.YAMLError,
    OmegaConfBaseException,
    OSError,
    ValueError,
    RecursionError,
    *_TAG_ERRORS,
)


def parse_file(path: Path) -> dict[str, Any]:
    """Parse a config file, and leave its `defaults` and each `${...}` as they are."""
    try:
        with open_text(path, context=0) as file:
            text = file.read(_MAX_CHARACTERS + 1)
    except UserError as error:  # The path may be a misplaced override, or a URL.
        raise UserError(redact_assignments(str(error))) from None
    if len(text) > _MAX_CHARACTERS:
        raise UserError(f"{path} is longer than the {_MAX_CHARACTERS:,} characters of a config")
    stream = io.StringIO(text)
    stream.name = str(path)  # PyYAML puts this name beside the line and column.
    try:
        _check(stream, lambda line: f"{path}, line {line + 1}")
        stream.seek(0)
        values = OmegaConf.to_container(OmegaConf.load(stream))
    except _ERRORS as error:
        hint = "; that line holds a tab" if "\t" in _faulty_line(error, text) else ""
        raise UserError(f"{path} is not valid YAML: {_cause(error)}{hint}") from None
    if not isinstance(values, dict):
        raise UserError(f"{path} must hold a map of config sections")
    return {str(name): value for name, value in values.items()}


def parse_value(text: str, label: str) -> Any:
    """Parse the value of an override. An error calls the override by `label`."""
    if _ODD_BASE.fullmatch(text):
        return text  # A value such as 1:03:45:00 stays text, since a shell removes any quotes.
    try:
        _check(io.StringIO(text), lambda _: label)
        parsed: Any = OmegaConf.to_container(OmegaConf.from_dotlist([f"value={text}"]))
    except _ERRORS as error:
        raise UserError(
            f"cannot read the value of {label}; put text in quotes. {_cause(error)}"
        ) from None
    return parsed["value"]


class _ExpandedSize:
    """This adds up the size of YAML text with its aliases expanded, from the parser's events."""

    def __init__(self) -> None:
        self.total = Counter[str]()
        self._anchored: dict[str | None, Counter[str]] = {}  # This holds each anchor's size.
        # Each open map or list has its anchor here, and the total from before it opened.
        self._open: list[tuple[str | None, Counter[str]]] = []

    def add(self, event: yaml.Event) -> None:
        if isinstance(event, yaml.ScalarEvent):
            size = Counter(nodes=1, characters=len(event.value), references=event.value.count("${"))
            self._anchored[event.anchor] = size
            self.total += size
        elif isinstance(event, yaml.AliasEvent):
            self.total += self._anchored.get(event.anchor, Counter())
        elif isinstance(event, yaml.CollectionStartEvent):
            self._open.append((event.anchor, self.total.copy()))
            self.total["nodes"] += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = self._open.pop()
            self._anchored[anchor] = self.total - before


def _check(stream: io.StringIO, describe_line: Callable[[int], str]) -> None:
    """Refuse text that the loader would misread, overflow its stack on, or take too long over.

    `describe_line` turns a line's index into the words with which an error starts.
    """
    depth = 0
    size = _ExpandedSize()
    for event in yaml.parse(stream, yaml.CSafeLoader):
        place = describe_line(event.start_mark.line if event.start_mark else 0)
        if isinstance(event, yaml.CollectionStartEvent):
            depth += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            depth -= 1
        if depth > _MAX_NESTING:
            raise UserError(f"{place}: maps and lists nest more than {_MAX_NESTING} deep")
        size.add(event)
        for unit, limit in _EXPANDED_LIMITS.items():
            if size.total[unit] > limit:
                raise UserError(
                    f"{place}: with any aliases expanded, the text is past the limit of {limit} "
                    f"{unit} in a config; shorten it, or move data to a file of its own"
                )
        unquoted = event.value if isinstance(event, yaml.ScalarEvent) and event.implicit[0] else ""
        if _ODD_BASE.fullmatch(unquoted):
            raise UserError(
                f"{place}: YAML reads a value with a leading zero or a colon as a number in base "
                "8 or 60; put it in quotes"
            )
        if unquoted.startswith("\xa0") or ":\xa0" in unquoted:
            raise UserError(f"{place} holds a no-break space; type a plain one")


def _faulty_line(error: Exception, text: str) -> str:
    """Return the line of `text` that `error` points at, or an empty string if there is none."""
    mark = getattr(error, "problem_mark", None)
    lines = text.splitlines()
    return lines[mark.line] if mark and mark.line < len(lines) else ""


def _cause(error: Exception) -> str:
    """Return the loader's message, without the text that it quotes."""
    if type(error) in _TAG_ERRORS:
        return "a value does not fit its !! tag"
    if isinstance(error, RecursionError):
        return "a value nests too many ${...} inside each other"
    if isinstance(error, _SYNTAX_ERRORS):
        return str(error)
    if isinstance(error, yaml.MarkedYAMLError):
        error.context = _QUOTED.sub(HIDDEN, error.context) if error.context else None
        error.problem = _QUOTED.sub(HIDDEN, error.problem) if error.problem else None
        return str(error)
    key = getattr(error, "full_key", None)
    return _QUOTED.sub(HIDDEN, str(error)) + (f", in {redact_assignments(key)}" if key else "")
