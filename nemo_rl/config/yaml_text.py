"""YAML in files and in overrides, read as plain values within limits."""

import io
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from nemo_rl.errors import UserError
from nemo_rl.files import open_text

_MAX_CHARACTERS = 1_000_000
_MAX_NESTING = 32
# YAML reads 010 as 8, in base 8, and 1:30 as 90, in base 60.
_ODD_BASE = re.compile(r"[-+]?(0[0-7]+|[1-9][0-9]*(:[0-5]?[0-9])+)")
_ERRORS = (yaml.YAMLError, OmegaConfBaseException, OSError, ValueError, RecursionError)


def parse_file(path: Path) -> dict[str, Any]:
    with open_text(path) as file:
        text = file.read(_MAX_CHARACTERS + 1)
    if len(text) > _MAX_CHARACTERS:
        raise UserError(f"{path} is longer than the {_MAX_CHARACTERS:,} characters of a config")
    stream = io.StringIO(text)
    stream.name = str(path)
    try:
        _check(stream, lambda line: f"{path}, line {line}")
        stream.seek(0)
        values = OmegaConf.to_container(OmegaConf.load(stream))
    except _ERRORS as error:
        raise UserError(f"{path} is not valid YAML: {error}{_shown(text, error)}") from error
    if not isinstance(values, dict):
        raise UserError(f"{path} must hold a map of config sections")
    return {str(name): value for name, value in values.items()}


def parse_value(text: str, override: str) -> Any:
    if _ODD_BASE.fullmatch(text):
        return text  # Such as a DD:HH:MM:SS duration. A shell would take away any quotes.
    try:
        _check(io.StringIO(text), lambda _: repr(override))
        parsed: Any = OmegaConf.to_container(OmegaConf.from_dotlist([f"value={text}"]))
    except _ERRORS as error:
        raise UserError(
            f"cannot read the value in {override!r}; put text in quotes. {error}"
        ) from error
    return parsed["value"]


def _check(stream: io.StringIO, where: Callable[[int], str]) -> None:
    """Refuse what the loader would misread, or overflow its stack on. It limits aliases itself."""
    depth = 0
    for event in yaml.parse(stream, yaml.CSafeLoader):
        place = where(event.start_mark.line + 1 if event.start_mark else 1)
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        if depth > _MAX_NESTING:
            raise UserError(f"{place}: maps and lists nest more than {_MAX_NESTING} deep")
        unquoted = event.value if isinstance(event, yaml.ScalarEvent) and event.implicit[0] else ""
        if _ODD_BASE.fullmatch(unquoted):
            raise UserError(
                f"{place}: YAML reads {unquoted} as the number {yaml.safe_load(unquoted)}; "
                f'write "{unquoted}", in quotes'
            )
        if unquoted.startswith("\xa0") or ":\xa0" in unquoted:
            raise UserError(f"{place}: {unquoted!r} holds a no-break space; type a plain one")


def _shown(text: str, error: Exception) -> str:
    """The line at fault, in a form that shows its tabs and odd spaces."""
    if not (isinstance(error, yaml.MarkedYAMLError) and error.problem_mark):
        return ""
    lines = text.splitlines()[error.problem_mark.line :]
    return f": {lines[0][:100]!r}" if lines else ""
