"""This module reads the answer that a reply gives, so that cons@k can count equal answers."""

from collections.abc import Callable, Mapping
from typing import Any

from nemo_rl.config.env import EnvConfig
from nemo_rl.environments.builtin.exact_match import ExactMatch
from nemo_rl.environments.builtin.multiple_choice import chosen_letter
from nemo_rl.environments.first_integer import first_number
from nemo_rl.environments.math.extraction import answer_line, final_answer
from nemo_rl.environments.math.rewards import stated_answer

VoteReader = Callable[[Mapping[str, Any]], object]
"""This takes a sample's record, and returns its answer, or None if that cannot be told."""


def vote_reader(env_name: str, config: EnvConfig) -> VoteReader | None:
    """Return the reader of the environment's first built-in reward that looks for an answer.

    The result is None if there is no such reward, or if the environment converses. Only the
    user's own code then knows which replies give the same answer.
    """
    if env_name == "math" and config.math.math_verify_impl == "dapo_math_verify":
        return _reader_of("answer_line", {})
    if env_name not in config.own:
        return _reader_of(env_name, {})
    if config.own[env_name].kind:  # A conversation's text holds observations too.
        return None
    readers = (_reader_of(term.path, term.kwargs) for term in config.own[env_name].rewards)
    return next(filter(None, readers), None)


def _reader_of(reward: str, kwargs: Mapping[str, Any]) -> VoteReader | None:
    if reward in ("math", "answer_line"):
        extract = final_answer if reward == "math" else answer_line
        return lambda record: stated_answer(extract, record["response"], record["answer"])
    if reward == "first_integer":
        return lambda record: first_number(record["response"])
    if reward == "multiple_choice":
        return lambda record: chosen_letter(record["prompt"], record["response"])
    if reward == "exact_match":
        return lambda record: ExactMatch(**kwargs).stated_answer(record["response"]) or None
    return None
