"""YAML in files and in overrides, read as plain values within limits."""

import io
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from nemo_rl.config.secrets import HIDDEN, hide_assignments, holds_secret
from nemo_rl.errors import UserError
from nemo_rl.files import open_text

_MAX_CHARACTERS = 1_000_000
_MAX_NESTING = 32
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
        raise UserError(hide_assignments(str(error))) from None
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
    shown, secret = repr(hide_assignments(override)), holds_secret(override)
    try:
        _check(io.StringIO(text), lambda _: shown, secret)
        parsed: Any = OmegaConf.to_container(OmegaConf.from_dotlist([f"value={text}"]))
    except _ERRORS as error:
        raise UserError(
            f"cannot read the value in {shown}; put text in quotes. {_complaint(error, secret)}"
        ) from None
    return parsed["value"]


def _check(stream: io.StringIO, where: Callable[[int], str], secret: bool) -> None:
    """Refuse what the loader would misread, or overflow its stack on. It limits aliases itself.

    `where` puts a line's index in words. Nothing is quoted from a stream that holds a `secret`.
    """
    depth = 0
    for event in yaml.parse(stream, yaml.CSafeLoader):
        place = where(event.start_mark.line if event.start_mark else 0)
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        if depth > _MAX_NESTING:
            raise UserError(f"{place}: maps and lists nest more than {_MAX_NESTING} deep")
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
    if not secret or isinstance(error, _SYNTAX_ERRORS):
        return str(error)
    if isinstance(error, yaml.MarkedYAMLError):
        error.context = _QUOTED.sub(HIDDEN, error.context) if error.context else None
        error.problem = _QUOTED.sub(HIDDEN, error.problem) if error.problem else None
        return str(error)
    key = getattr(error, "full_key", None)
    return _QUOTED.sub(HIDDEN, str(error)) + (f", in {hide_assignments(key)}" if key else "")
