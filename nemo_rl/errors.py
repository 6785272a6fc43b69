"""This module defines the errors that the command line reports as a message, with no traceback."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """The config, the data or the command has a mistake. The exit status is 2."""


class RunStopped(Exception):
    """A run or `nemo-rl doctor` failed for a reason that the message gives. The exit status is 1.

    Examples are a full disk, an actor that keeps failing, and too large a mismatch.
    """


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """Return a hint for an unknown name: the most similar known name, or a list of all of them.

    The list is given only if no known name is similar.
    """
    names = sorted(known)
    nearest = difflib.get_close_matches(name, names, n=1)
    return f"did you mean {nearest[0]}?" if nearest else f"known: {', '.join(names)}"
