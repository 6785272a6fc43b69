"""Scoring replies in processes that can be killed, so that no reply can freeze a run."""

import math
import pickle
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple

from nemo_rl.environments import End, Observation
from nemo_rl.environments.rewards import Reward, RewardSpec, excerpt
from nemo_rl.environments.workers import WorkerDied, WorkerPool
from nemo_rl.errors import UserError

_LONGEST_ROLE = 100


class Score(NamedTuple):
    reward: float
    error: str | None = None
    """Why the reward is 0 although the reply was not judged."""
    observation: Observation | None = None
    """None ends the conversation."""
    state: bytes | None = None
    """The environment as it then is. Its next turn may run in any process."""


def _load(spec: RewardSpec) -> Callable[..., Score]:
    judge = partial(_step, spec.load_class()) if spec.own_name else partial(_call, spec.load())
    return partial(_score, judge)


def _score(judge: Callable[..., Score], *args: Any) -> Score:
    try:
        return judge(*args)
    except BaseException as error:  # A reward that runs the model's code may meet `sys.exit`.
        return Score(0.0, excerpt(f"{type(error).__name__}: {error}"))


def _call(reward: Reward, prompt: str, response: str, answer: Any, state: bytes | None) -> Score:
    return _finite(reward(prompt, response, answer), "the reward function returned")


def _step(
    start: Callable[[str, Any], Any], prompt: str, response: str, answer: Any, state: bytes | None
) -> Score:
    environment = pickle.loads(state) if state else start(prompt, answer)
    outcome = environment.step(response)
    if not isinstance(outcome, End | Observation):
        shown = excerpt(repr(outcome))
        return Score(0.0, f"step returned {shown}, and not an Observation or an End")
    score = _finite(outcome.reward, "step gave the reward")
    if isinstance(outcome, End) or score.error:
        return score
    if len(role := str(outcome.role)) > _LONGEST_ROLE:
        return Score(0.0, f"step gave a role of over {_LONGEST_ROLE} characters: {excerpt(role)}")
    # The controller must not need the user's classes, or meet half a surrogate pair.
    plain = Observation(str.encode(outcome.text).decode(), score.reward, role)
    return Score(score.reward, None, plain, pickle.dumps(environment))


def _finite(value: Any, origin: str) -> Score:
    if not hasattr(value, "__float__") or not math.isfinite(value):
        return Score(0.0, f"{origin} {excerpt(repr(value))}, not a finite number")
    return Score(float(value))


class Scorer:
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
        futures = [self._pool.submit(prompt, response, answer, state) for response in responses]
        return [self._outcome(future) for future in futures]

    def close(self) -> None:
        self._pool.close()

    def _outcome(self, future: Future[Score]) -> Score:
        try:
            return future.result()
        except TimeoutError:
            return Score(0.0, f"no result within {self._seconds:g} s")
        except WorkerDied as status:
            return Score(0.0, f"the reward's process ended with status {status}")
        except UserError as error:  # It loaded at the start, but not in a later process.
            return Score(0.0, str(error))
