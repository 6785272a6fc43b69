"""This module defines the errors that the command line reports as a message, with no traceback."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """The config, the data or the command has a mistake. The exit status is 2."""


class RunStopped(Exception):
    """The run stopped itself, because going on would waste it. The exit status is 1."""


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """Return a hint for an unknown name: the nearest known name, or else a list of them all."""
    names = sorted(known)
    nearest = difflib.get_close_matches(name, names, n=1)
    return f"did you mean {nearest[0]}?" if nearest else f"known: {', '.join(names)}"
