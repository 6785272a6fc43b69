"""A dotted key such as `answers.text.0` names a value in a row's nested columns."""

from typing import Any

EMPTY_VALUES: tuple[Any, ...] = (None, "", [], {})


def lookup(row: Any, key: str) -> Any:
    """Return the value at `key`, or None if there is none. A dot steps into a map or a list.

    A column whose own name is `key`, dots included, takes precedence.
    """
    if isinstance(row, list):
        row = {str(index): entry for index, entry in enumerate(row)}
    if not isinstance(row, dict):
        return None
    if key in row or "." not in key:
        return row.get(key)
    first, _, rest = key.partition(".")
    return lookup(row.get(first), rest)


def is_filled(row: dict[str, Any], key: str) -> bool:
    """Say whether the row has a value at `key` that is not empty."""
    return lookup(row, key) not in EMPTY_VALUES


def describe_missing(row: dict[str, Any], key: str) -> str:
    """Return the part of an error message that says why `key` has no value in the row."""
    if key in row:
        return f"{key} is empty"
    if key.partition(".")[0] not in row:
        return f"there is no column {key}, only {', '.join(map(repr, row))}"
    path, _, name = key.rpartition(".")
    parent = lookup(row, path)
    if parent is None:
        return describe_missing(row, path)
    if not isinstance(parent, dict | list):
        return f"there is no column {key}, since {path} holds a single value"
    if isinstance(parent, dict) and parent and name not in parent:
        return f"there is no column {key}; {path} has only {', '.join(map(repr, parent))}"
    return f"{key} is empty"
