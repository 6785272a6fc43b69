"""This module defines the scorer, the actor that runs one reward or environment.

It scores replies in child processes that can be killed, so that no reply can freeze a run.
"""

import math
import pickle
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

from nemo_rl.environments import End, Observation
from nemo_rl.environments.rewards import Reward, RewardSpec, excerpt
from nemo_rl.environments.types import Score
from nemo_rl.environments.workers import WorkerDied, WorkerPool
from nemo_rl.errors import UserError

_LONGEST_ROLE = 100


def _load(spec: RewardSpec) -> Callable[..., Score]:
    """Load the reward or environment, and return the function that scores one reply with it."""
    judge = (
        partial(_step_environment, spec.load_class())
        if spec.own_name
        else partial(_call_reward, spec.load())
    )
    return partial(_score, judge)


def _score(judge: Callable[..., Score], *args: Any) -> Score:
    try:
        return judge(*args)
    except BaseException as error:  # A reward that runs the model's code may meet `sys.exit`.
        return Score(0.0, excerpt(f"{type(error).__name__}: {error}"))


def _call_reward(
    reward: Reward, prompt: str, response: str, answer: Any, state: bytes | None
) -> Score:
    return _finite_score(reward(prompt, response, answer), "the reward function returned")


def _step_environment(
    start: Callable[[str, Any], Any], prompt: str, response: str, answer: Any, state: bytes | None
) -> Score:
    """Run one turn of the user's environment, which is built anew if there is no `state`."""
    environment = pickle.loads(state) if state else start(prompt, answer)
    outcome = environment.step(response)
    if not isinstance(outcome, End | Observation):
        described = excerpt(repr(outcome))
        return Score(0.0, f"step returned {described}, and not an Observation or an End")
    score = _finite_score(outcome.reward, "step gave the reward")
    if isinstance(outcome, End) or score.error:
        return score
    if len(role := str(outcome.role)) > _LONGEST_ROLE:
        return Score(0.0, f"step gave a role of over {_LONGEST_ROLE} characters: {excerpt(role)}")
    # Copy the observation with plain types, so the controller needs none of the user's classes.
    # Encoding the text also fails here, and not in the controller, on half a surrogate pair.
    plain = Observation(str.encode(outcome.text).decode(), score.reward, role)
    return Score(score.reward, None, plain, pickle.dumps(environment))


def _finite_score(value: Any, origin: str) -> Score:
    if not hasattr(value, "__float__") or not math.isfinite(value):
        return Score(0.0, f"{origin} {excerpt(repr(value))}, not a finite number")
    return Score(float(value))


class Scorer:
    """The scorer runs one environment in a pool of child processes. A failed call scores 0."""

    def __init__(self, spec: RewardSpec, cores: int) -> None:
        self._seconds = spec.scoring.timeout_seconds
        size = min(spec.scoring.num_workers, cores)
        try:
            self._pool = WorkerPool(partial(_load, spec), size, self._seconds)
        except WorkerDied as status:
            message = f"loading {spec.target} ended its process with status {status}"
            raise UserError(message) from None

    def score(
        self, prompt: str, responses: Sequence[str], answer: Any, state: bytes | None = None
    ) -> list[Score]:
        """Score the responses in parallel. After the first turn, pass the last `Score.state`."""
        futures = [self._pool.submit(prompt, response, answer, state) for response in responses]
        return [self._outcome(future) for future in futures]

    def close(self) -> None:
        """Kill the child processes, and every program that they started."""
        self._pool.close()

    def _outcome(self, future: Future[Score]) -> Score:
        try:
            return future.result()
        except TimeoutError:
            return Score(0.0, f"no result within {self._seconds:g} s")
        except WorkerDied as status:
            return Score(0.0, f"the reward's process ended with status {status}")
        except UserError as error:  # The reward loaded in the first process, but not in this one.
            return Score(0.0, str(error))
