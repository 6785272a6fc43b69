"""This module runs the turns of a user's environment class, in a worker process."""

import inspect
import pickle
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any

from nemo_rl.environments import End, Observation
from nemo_rl.environments.arguments import Needs
from nemo_rl.environments.failures import excerpt, finite_score, score_of_exception
from nemo_rl.environments.spec import Target
from nemo_rl.environments.types import Score

Start = Callable[[str, Any], Any]
"""This builds an environment from a prompt and an answer."""

_LONGEST_ROLE = 100


def load_turns(target: Target) -> tuple[Callable[..., Score], Needs]:
    """Return the function of (prompt, answer, response, state) that runs a turn, and its needs."""
    return partial(_run_turn, load_class(target)), Needs(answer=True)


def load_class(target: Target) -> Start:
    """Import the user's class, and return a function of (prompt, answer) that builds it.

    Each instance gets its own copy of the kwargs, which it may change.
    """
    wanted = "a class with __init__(self, prompt, answer, **kwargs) and step(self, reply)"
    with target.imported("Class", wanted) as environment_class:
        inspect.signature(environment_class).bind("prompt", "answer", **target.kwargs)
        inspect.signature(environment_class.step).bind("self", "reply")
    return lambda prompt, answer: environment_class(prompt, answer, **deepcopy(target.kwargs))


def _run_turn(start: Start, prompt: str, answer: Any, response: str, state: bytes | None) -> Score:
    """Run one turn of the user's environment, which is built anew if there is no `state`."""
    try:
        environment = pickle.loads(state) if state else start(prompt, answer)
        return _score_of(environment.step(response), environment)
    except BaseException as error:  # An environment that runs the model's code may meet `sys.exit`.
        return score_of_exception(error)


def _score_of(outcome: Any, environment: Any) -> Score:
    if not isinstance(outcome, End | Observation):
        described = excerpt(repr(outcome))
        return Score(0.0, f"step returned {described}, and not an Observation or an End")
    score = finite_score(outcome.reward, "step gave the reward")
    if isinstance(outcome, End) or score.error:
        return score
    if len(role := str(outcome.role)) > _LONGEST_ROLE:
        return Score(0.0, f"step gave a role of over {_LONGEST_ROLE} characters: {excerpt(role)}")
    # Copy the observation with plain types, so the controller needs none of the user's classes.
    # Encoding the text also fails here, and not in the controller, on half a surrogate pair.
    plain = Observation(str.encode(outcome.text).decode(), score.reward, role)
    return Score(score.reward, None, plain, pickle.dumps(environment))
