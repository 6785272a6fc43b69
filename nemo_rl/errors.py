"""The two failures that the command line reports as a message, without a traceback."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """A mistake in the config, the data or the command. Exit status 2."""


class RunStopped(Exception):
    """A run that stopped itself because going on would waste it. Exit status 1."""


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest known one, or else all of them."""
    names = sorted(known)
    nearest = difflib.get_close_matches(name, names, n=1)
    return f"did you mean {nearest[0]}?" if nearest else f"known: {', '.join(names)}"
