"""This module compiles the regular expressions that users give to built-in rewards."""

import re

from nemo_rl.errors import UserError


def compile_pattern(pattern: str) -> re.Pattern[str]:
    """Compile a term's `pattern`, in which a dot also matches a line break."""
    if not isinstance(pattern, str):
        raise UserError(f"pattern={pattern!r} is not text; in YAML, put it in single quotes")
    if "\b" in pattern:
        raise UserError(
            f"pattern={pattern!r} holds a backspace, which is what \\b means in YAML's double "
            "quotes; put it in single quotes"
        )
    try:
        return re.compile(pattern, re.DOTALL)
    except re.error as error:
        raise UserError(f"pattern={pattern!r} is not a regular expression: {error}") from None
