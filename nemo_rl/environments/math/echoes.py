"""This module recognizes a reply that hands the question's own calculation back.

"11 + 11" has the value 22, but it is no answer to "What is 11 + 11?". A formula that merely stands
in the prompt can well be the answer, as 3^2 is to "Which is larger, 2^3 or 3^2?".
"""

import re

from nemo_rl.environments.math.notation import WORD_MARK, normalized
from nemo_rl.environments.math.units import readings

_OPERATION = re.compile(
    r"[*/^!]|(?<=[\w)}]) ?[-+]|\\(?:times|cdot|div|frac|sqrt|binom|log|ln|sin|cos|tan|sum|int)"
)
_FRACTIONAL = re.compile(r"\.\d|%")
_REQUEST = (
    r"(?i:\b(?:what is|what's|how much is|calculate|compute|evaluate|simplify|solve|find|work out)"
    r"(?: the (?:value|result) of| the (?:following|expression)(?: expression)?)?):? ?"
)
_BLANK = r" ?= ?(?:[?_]|$)"
# A prompt's line breaks are spaces by now, so a capitalized word ends a request too.
_END_OF_REQUEST = rf"(?: ?[.?](?!\S)|$| [A-Z][a-z]| equal to ?\?|{_BLANK})"


def repeats_the_question(prompt: str, reply: str, guess: str, gold: str) -> bool:
    """Say whether `guess` is the prompt's own calculation, and is less worked out than `gold`.

    It is the prompt's own if the prompt asks for its value, or if the reply is only the prompt.
    `guess` and `gold` are normalized.
    """
    formula, expected = _without_units(guess), _without_units(gold)
    if not _OPERATION.search(formula) or _count_operations(formula) <= _count_operations(expected):
        return False
    return reply.split() == prompt.split() or _asks_for_value(prompt, formula)


def _without_units(answer: str) -> str:
    return min((reading.value for reading in readings(answer)), key=len)


def _count_operations(formula: str) -> int:
    """Count a decimal point or a percent sign as a division, so that 1/2 is as simple as 0.5."""
    return len(_OPERATION.findall(formula)) + len(_FRACTIONAL.findall(formula))


def _asks_for_value(prompt: str, formula: str) -> bool:
    """Say whether a sentence of the prompt is like "Compute 2 + 3." or "2 + 3 = ?"."""
    written = " ?".join(map(re.escape, re.sub(f"[ {WORD_MARK}]", "", formula)))
    request = rf"{_REQUEST}{written}{_END_OF_REQUEST}|(?:^|[.:?] ){written}{_BLANK}|^{written}$"
    return re.search(request, normalized(prompt).replace(WORD_MARK, "")) is not None
