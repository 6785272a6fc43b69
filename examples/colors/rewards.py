"""This reward reads a column of the row besides the prompt and the answer."""

import re
from typing import Any


def right_color(response: str, answer: str, row: dict[str, Any]) -> float:
    """Return 1 if the reply names the right color, and not the other one in the question.

    Without the row's `distractor`, the model could earn this by naming both.
    """
    words = re.findall(r"[a-z]+", response.lower())
    return float(answer in words and row["distractor"] not in words)
