"""This script writes the rows that sft.yaml and grpo.yaml read, into results/agents.

Only half of the warm-up's conversations call the tool, and the others guess. So the warm-up teaches
how to write a call, and leaves it to GRPO to teach that the call is worth making.
"""

import json
import random
from pathlib import Path
from typing import Any

from openai_client import TOOLS
from shop import CITIES, INSTRUCTIONS, locate

FOLDER = Path("results/agents")
LESSONS, ORDERS = 96, 400


def question(order: int) -> str:
    return f"Where is order {order}?"


def lesson(order: int, guess: str | None) -> dict[str, Any]:
    """Return a conversation that answers with `guess`, or calls the tool if there is none."""
    messages: list[dict[str, Any]] = [
        {"role": "system", "content": INSTRUCTIONS},
        {"role": "user", "content": question(order)},
    ]
    if guess is None:
        call = {"type": "function", "function": {"name": "locate", "arguments": {"order": order}}}
        messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
        messages.append({"role": "tool", "content": locate(order)})
    messages.append({"role": "assistant", "content": f"It is in {guess or locate(order)}."})
    return {"messages": messages, "tools": TOOLS}


def write(name: str, rows: list[dict[str, Any]]) -> None:
    FOLDER.mkdir(parents=True, exist_ok=True)
    (FOLDER / name).write_text("".join(f"{json.dumps(row)}\n" for row in rows))


if __name__ == "__main__":
    draw = random.Random(0)
    orders = draw.sample(range(100, 1000), LESSONS + ORDERS)
    guesses = [draw.choice(CITIES) if number % 2 else None for number in range(LESSONS)]
    write("lessons.jsonl", list(map(lesson, orders[:LESSONS], guesses)))
    rows = [{"question": question(order), "city": locate(order)} for order in orders[LESSONS:]]
    write("orders.jsonl", rows)
