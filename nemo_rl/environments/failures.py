"""This module describes the failures of a user's code, briefly and without its secrets."""

import math
import re
import traceback
from pathlib import Path
from typing import Any

from nemo_rl.environments.types import Score
from nemo_rl.redaction import redact

_LONGEST_EXCERPT = 500
_LONGEST_SECRET = 10_000
_MOST_TRACEBACK_PARTS = 100
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # This spares \t and \n.
_CALLERS = {
    str(Path(__file__).parent / name)
    for name in (
        "rewards.py",
        "turns.py",
        "tools/toolbox.py",
        "tools/functions.py",
        "agents/function.py",
    )
}


def excerpt(text: str) -> str:
    """Shorten a message from the user's code, since it may be logged for every failed sample.

    A long message is redacted and then cut between words, because later redaction would not
    recognize a secret that was cut in two. Control characters are escaped, because the message may
    quote the model's reply, and a terminal would obey them.
    """
    if len(text) <= _LONGEST_EXCERPT:
        return _escaped(text)
    start = redact(text[: _LONGEST_EXCERPT + _LONGEST_SECRET])[:_LONGEST_EXCERPT]
    return f"{_escaped(start.rpartition(' ')[0])} ... ({len(text):,} characters)".lstrip()


def _escaped(text: str) -> str:
    return _CONTROL_CHARACTER.sub(lambda found: repr(found[0])[1:-1], text)


def score_of_exception(error: BaseException) -> Score:
    """Return a failed score, with a traceback that starts in the user's code."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename in _CALLERS:
        frames = frames.tb_next
    parts = traceback.format_exception(type(error), error, frames)[-_MOST_TRACEBACK_PARTS:]
    shown = "\n".join(excerpt(part.removesuffix("\n")) for part in parts)
    return Score(0.0, excerpt(f"{type(error).__name__}: {error}"), traceback=shown)


def finite_score(value: Any, origin: str) -> Score:
    """Return `value` as a score, which has failed unless the value is a finite number."""
    if not hasattr(value, "__float__") or not math.isfinite(value):
        return Score(0.0, f"{origin} {excerpt(repr(value))}, not a finite number")
    return Score(float(value))
