"""The quick start's reward compares the first number of a reply with the answer."""

import re
from decimal import Decimal

from nemo_rl.data.chat.reasoning import after_reasoning
from nemo_rl.environments.math.notation import ascii_symbols, without_digit_groups

_NUMBER = re.compile(r"(-?(?:\d+(?:\.\d+)?|(?<![\w.])\.\d+))(/\d|[eE][-+]?\d|\^)?")


def first_integer_reward(prompt: str, response: str, answer: str) -> float:
    """Return 1 if the first number after the reasoning has the value of `answer`, and otherwise 0.

    That number must be a plain integer or decimal, so `10/2` does not match 5. An `answer` that is
    not a plain integer or decimal raises ValueError.
    """
    expected = _NUMBER.fullmatch(_plain_numbers(answer).strip())
    if not expected or expected[2]:
        raise ValueError(f"cannot read the expected answer {answer!r} as an integer")
    return float(first_number(response) == Decimal(expected[1]))


def first_number(response: str) -> Decimal | None:
    """Return the first number after the reasoning, or None unless it is an integer or decimal."""
    first = _NUMBER.search(_plain_numbers(after_reasoning(response)))
    # In 12/5, 12e3 or 12^2, the 12 is only a part of the number.
    return Decimal(first[1]) if first and not first[2] else None


def _plain_numbers(text: str) -> str:
    return without_digit_groups(ascii_symbols(text))
