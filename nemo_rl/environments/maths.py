"""Rewards for maths problems. They set no time limit: the process that runs them is killed."""

import logging
import re

from math_verify import LatexExtractionConfig, parse, verify

# It would warn that its own time limit, a signal that cannot interrupt C code, is off.
logging.getLogger("math_verify").setLevel(logging.ERROR)

_ANSWER_LINE = re.compile(r"answer\s*:[\s*]*(.+)", re.IGNORECASE)


def final_answer_reward(prompt: str, response: str, answer: str) -> float:
    """1 if the reply's final answer, a boxed one if there is any, equals `answer`."""
    return _equal(answer, parse(response, parsing_timeout=0))


def answer_line_reward(prompt: str, response: str, answer: str) -> float:
    """1 if the reply's last `Answer: X` equals `answer`."""
    stated = _ANSWER_LINE.findall(response)
    return _equal(answer, _parse_whole(stated[-1].rstrip(" .*"))) if stated else 0.0


def _parse_whole(expression: str) -> list[object]:
    r"""Without delimiters, `1-\sqrt{2}` would be read as its first number."""
    bare = re.sub(r"(?<!\\)\$|^\\[(\[]|\\[)\]]$", "", expression.strip())
    boxed = bare if r"\boxed" in bare else rf"\boxed{{{bare}}}"
    parsed: list[object] = parse(boxed, [LatexExtractionConfig()], parsing_timeout=0)
    return parsed


def _equal(answer: str, guess: list[object]) -> float:
    gold = _parse_whole(answer)
    if not gold:
        raise ValueError(f"cannot read the expected answer {answer!r} as maths")
    return float(verify(gold, guess, timeout_seconds=0))
