"""A reward of your own. Try it on the quick start:

uv run examples/run_grpo.py data.default.env_name=python \
    env.python.reward=examples/custom_reward.py:bare_answer \
    checkpointing.checkpoint_dir=results/bare_answer
"""

import re


def bare_answer(prompt: str, response: str, answer: str) -> float:
    """Full marks for the answer alone, and half for a reply that starts with it."""
    reply = response.rpartition("</think>")[2].strip()
    starts_with_answer = re.match(rf"{re.escape(answer)}(?![.,]?\d)", reply) is not None
    return 1.0 if reply == answer else 0.5 * starts_with_answer
