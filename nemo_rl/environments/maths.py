"""Rewards for maths problems. They set no time limit: the process that runs them is killed."""

import logging
import re
from itertools import accumulate

from math_verify import LatexExtractionConfig, parse, verify

# It would warn that its own time limit, a signal that cannot interrupt C code, is off.
logging.getLogger("math_verify").setLevel(logging.ERROR)

_ANSWER_LINE = re.compile(r"answer[\s*]*:[\s*]*(.+)", re.IGNORECASE)
_EXPONENT = re.compile(r"^([-+]?\d+(?:\.\d+)?)[eE]\+?(-?)0*(\d+)$")


def final_answer_reward(prompt: str, response: str, answer: str) -> float:
    """1 if the reply's last box equals `answer`; with no box, if its final answer does."""
    box = _last_box(response)
    return _equal(answer, parse(response, parsing_timeout=0) if box is None else _parse_whole(box))


def answer_line_reward(prompt: str, response: str, answer: str) -> float:
    """1 if the reply's last `Answer: X` equals `answer`."""
    stated = _ANSWER_LINE.findall(response)
    return _equal(answer, _parse_whole(stated[-1].rstrip(" .*"))) if stated else 0.0


def _last_box(text: str) -> str | None:
    for rest in reversed(text.split(r"\boxed{")[1:]):
        depths = accumulate((char == "{") - (char == "}") for char in rest)
        if end := next((i for i, depth in enumerate(depths) if depth < 0), None):
            return rest[:end]
    return None


def _parse_whole(expression: str) -> list[object]:
    r"""Left as they are, `1-\sqrt{2}` would be read as 1, and `1e-5` as Euler's number minus 5."""
    bare = re.sub(r"(?<!\\)\$|^\\[(\[]|\\[)\]]$", "", expression.strip())
    bare = _EXPONENT.sub(r"\1 \\times 10^{\2\3}", _last_box(bare) or bare)
    parsed: list[object] = parse(rf"\boxed{{{bare}}}", [LatexExtractionConfig()], parsing_timeout=0)
    return parsed


def _equal(answer: str, guess: list[object]) -> float:
    gold = _parse_whole(answer)
    if not gold:
        raise ValueError(f"cannot read the expected answer {answer!r} as maths")
    return float(verify(gold, guess, timeout_seconds=0))
