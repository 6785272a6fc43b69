"""YAML in files and in overrides, read as plain values within limits."""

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
from nemo_rl.redaction import HIDDEN, holds_secret, redact_assignments

_MAX_CHARACTERS = 1_000_000
_MAX_NESTING = 32
_EXPANDED_LIMITS = {"nodes": 10_000, "characters": _MAX_CHARACTERS, "references": MAX_VALUES}
# YAML reads 010 as 8, in base 8, and 1:30 as 90, in base 60.
_ODD_BASE = re.compile(r"[-+]?(0[0-7]+|[1-9][0-9]*(:[0-5]?[0-9])+)")
_QUOTED = re.compile(r"(?s)['\"].*")
# These quote only YAML's own punctuation.
_SYNTAX_ERRORS = (yaml.reader.ReaderError, yaml.scanner.ScannerError, yaml.parser.ParserError)
# PyYAML 6 lets these escape from `!!bool x`, an empty `!!int` and `!!timestamp x`.
_MISFITS = (KeyError, IndexError, AttributeError)
_ERRORS = (yaml.YAMLError, OmegaConfBaseException, OSError, ValueError, RecursionError, *_MISFITS)


def parse_file(path: Path) -> dict[str, Any]:
    try:
        with open_text(path, context=0) as file:
            text = file.read(_MAX_CHARACTERS + 1)
    except UserError as error:  # The path may be a misplaced override, or a URL.
        raise UserError(redact_assignments(str(error))) from None
    if len(text) > _MAX_CHARACTERS:
        raise UserError(f"{path} is longer than the {_MAX_CHARACTERS:,} characters of a config")
    stream, lines = io.StringIO(text), [*text.splitlines(), "", ""]  # The parser may mark the end.
    stream.name, secret = str(path), holds_secret(text)
    try:
        _check(stream, lambda line: f"{path}, line {line + 1}", secret)
        stream.seek(0)
        values = OmegaConf.to_container(OmegaConf.load(stream))
    except _ERRORS as error:
        mark = getattr(error, "problem_mark", None)
        shown = _shown(lines[mark.line], secret) if mark else ""
        raise UserError(f"{path} is not valid YAML: {_complaint(error, secret)}{shown}") from None
    if not isinstance(values, dict):
        raise UserError(f"{path} must hold a map of config sections")
    return {str(name): value for name, value in values.items()}


def parse_value(text: str, override: str) -> Any:
    if _ODD_BASE.fullmatch(text):
        return text  # Such as a DD:HH:MM:SS duration. A shell would take away any quotes.
    shown, secret = repr(redact_assignments(override)), holds_secret(override)
    try:
        _check(io.StringIO(text), lambda _: shown, secret)
        parsed: Any = OmegaConf.to_container(OmegaConf.from_dotlist([f"value={text}"]))
    except _ERRORS as error:
        raise UserError(
            f"cannot read the value in {shown}; put text in quotes. {_complaint(error, secret)}"
        ) from None
    return parsed["value"]


class _ExpandedSize:
    """The size of YAML text with its aliases expanded."""

    def __init__(self) -> None:
        self.total = Counter[str]()
        self._anchored: dict[str | None, Counter[str]] = {}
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


def _check(stream: io.StringIO, where: Callable[[int], str], secret: bool) -> None:
    """Refuse what the loader would misread, or overflow its stack on, or take too long over.

    `where` puts a line's index in words. Nothing is quoted from a stream that holds a `secret`.
    """
    depth, size = 0, _ExpandedSize()
    for event in yaml.parse(stream, yaml.CSafeLoader):
        place = where(event.start_mark.line if event.start_mark else 0)
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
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
            if secret:
                raise UserError(f"{place}: YAML reads a value in base 8 or 60; put it in quotes")
            raise UserError(
                f"{place}: YAML reads {unquoted} as the number {yaml.safe_load(unquoted)}; "
                f'write "{unquoted}", in quotes'
            )
        if unquoted.startswith("\xa0") or ":\xa0" in unquoted:
            shown = "it" if secret else repr(unquoted)
            raise UserError(f"{place}: {shown} holds a no-break space; type a plain one")


def _shown(line: str, secret: bool) -> str:
    """A faulty line, in a form that shows its tabs and odd spaces."""
    if secret:
        return "; that line holds a tab" if "\t" in line else ""
    return f": {line[:100]!r}" if line else ""


def _complaint(error: Exception, secret: bool) -> str:
    """The loader's words, without what they quote from a text that holds a `secret`."""
    if type(error) in _MISFITS:
        return "a value does not fit its !! tag"
    if isinstance(error, RecursionError):
        return "a value nests too many ${...} inside each other"
    if not secret or isinstance(error, _SYNTAX_ERRORS):
        return str(error)
    if isinstance(error, yaml.MarkedYAMLError):
        error.context = _QUOTED.sub(HIDDEN, error.context) if error.context else None
        error.problem = _QUOTED.sub(HIDDEN, error.problem) if error.problem else None
        return str(error)
    key = getattr(error, "full_key", None)
    return _QUOTED.sub(HIDDEN, str(error)) + (f", in {redact_assignments(key)}" if key else "")
