"""This file shows how to write a reward of your own. Try it on the quick start:

uv run nemo-rl grpo data.default.env_name=python \
    env.python.reward=examples/custom_reward.py:bare_answer \
    checkpointing.checkpoint_dir=results/bare_answer
"""

import re


def bare_answer(prompt: str, response: str, answer: str) -> float:
    """Return 1 for the answer alone, 0.5 for a reply that starts with it, and otherwise 0."""
    reply = response.rpartition("</think>")[2].strip()
    if reply == answer:
        return 1.0
    # No digit may follow, so that the replies 123 and 12.5 do not count as starting with 12.
    starts_with_answer = re.match(rf"{re.escape(answer)}(?![.,]?\d)", reply)
    return 0.5 if starts_with_answer else 0.0
