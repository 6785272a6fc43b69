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
_ERRORS = (yaml.YAMLError, OmegaConfBaseException, OSError, ValueError, RecursionError)


def parse_file(path: Path) -> dict[str, Any]:
    try:
        with open_text(path) as file:
            text = file.read(_MAX_CHARACTERS + 1)
    except UserError as error:  # It quotes the path, and any bytes that are not UTF-8.
        raise UserError(hide_assignments(str(error))) from None
    if len(text) > _MAX_CHARACTERS:
        raise UserError(f"{path} is longer than the {_MAX_CHARACTERS:,} characters of a config")
    stream, lines = io.StringIO(text), [*text.splitlines(), "", ""]  # The parser may mark the end.
    stream.name = str(path)
    try:
        _check(stream, lambda line: (f"{path}, line {line + 1}", lines[line]))
        stream.seek(0)
        values = OmegaConf.to_container(OmegaConf.load(stream))
    except _ERRORS as error:
        mark = getattr(error, "problem_mark", None)
        source = lines[mark.line] if mark else text
        # In a form that shows the line's tabs and odd spaces.
        shown = f": {hide_assignments(source)[:100]!r}" if mark and source else ""
        place = f"line {mark.line + 1}" if mark else getattr(error, "full_key", None)
        complaint = _complaint(error, source, f", in {place}" if place else "")
        raise UserError(f"{path} is not valid YAML: {complaint}{shown}") from None
    if not isinstance(values, dict):
        raise UserError(f"{path} must hold a map of config sections")
    return {str(name): value for name, value in values.items()}


def parse_value(text: str, override: str) -> Any:
    if _ODD_BASE.fullmatch(text):
        return text  # Such as a DD:HH:MM:SS duration. A shell would take away any quotes.
    shown = repr(hide_assignments(override))
    try:
        _check(io.StringIO(text), lambda _: (shown, override))
        parsed: Any = OmegaConf.to_container(OmegaConf.from_dotlist([f"value={text}"]))
    except _ERRORS as error:
        raise UserError(
            f"cannot read the value in {shown}; put text in quotes. {_complaint(error, override)}"
        ) from None
    return parsed["value"]


def _check(stream: io.StringIO, where: Callable[[int], tuple[str, str]]) -> None:
    """Refuse what the loader would misread, or overflow its stack on. It limits aliases itself.

    `where` gives, for a line's index, its place in words and the text that the user wrote there.
    """
    depth = 0
    for event in yaml.parse(stream, yaml.CSafeLoader):
        place, source = where(event.start_mark.line if event.start_mark else 0)
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        if depth > _MAX_NESTING:
            raise UserError(f"{place}: maps and lists nest more than {_MAX_NESTING} deep")
        unquoted = event.value if isinstance(event, yaml.ScalarEvent) and event.implicit[0] else ""
        if _ODD_BASE.fullmatch(unquoted):
            if holds_secret(source):
                raise UserError(f"{place}: YAML reads a value in base 8 or 60; put it in quotes")
            raise UserError(
                f"{place}: YAML reads {unquoted} as the number {yaml.safe_load(unquoted)}; "
                f'write "{unquoted}", in quotes'
            )
        if unquoted.startswith("\xa0") or ":\xa0" in unquoted:
            shown = "it" if holds_secret(source) else repr(hide_assignments(unquoted))
            raise UserError(f"{place}: {shown} holds a no-break space; type a plain one")


def _complaint(error: Exception, source: str, place: str = "") -> str:
    """The loader's words. If `source` holds a secret, `place` stands in for what they quote."""
    if not holds_secret(source):
        return str(error)
    words = error.problem if isinstance(error, yaml.MarkedYAMLError) else error
    return re.sub(r"(?s)['\"].*", HIDDEN, str(words)) + place
