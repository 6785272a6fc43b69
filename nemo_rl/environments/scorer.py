"""Scoring replies in processes that can be killed, so that no reply can freeze a run."""

import math
import multiprocessing
import os
import pickle
import signal
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple

from pebble import CONSTS, ProcessExpired, ProcessPool

from nemo_rl.environments import End, Observation
from nemo_rl.environments.rewards import Reward, RewardSpec


class Score(NamedTuple):
    reward: float
    error: str | None = None
    """Why the reward is 0 although the reply was not judged."""
    observation: Observation | None = None
    """None ends the conversation."""
    state: bytes | None = None
    """The environment as it then is. Its next turn may run in any process."""


_Judge = Callable[[str, str, Any, bytes | None], Score]
_judge: _Judge


def _judge_of(spec: RewardSpec) -> _Judge:
    return partial(_step, spec.load_class()) if spec.own_name else partial(_call, spec.load())


def _load(spec: RewardSpec) -> None:
    global _judge
    _outlast_sigterm()
    _judge = _judge_of(spec)


def _outlast_sigterm() -> None:
    """A run finishes its step after SIGTERM, but a reward must be able to end what it starts.

    Programs would inherit a blocked or an ignored signal, and they do not inherit a handler.
    """
    signal.signal(signal.SIGTERM, lambda *_: None)
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])


def _score(prompt: str, response: str, answer: Any, state: bytes | None) -> Score:
    try:
        return _judge(prompt, response, answer, state)
    except Exception as error:
        return Score(0.0, f"{type(error).__name__}: {error}")


def _call(reward: Reward, prompt: str, response: str, answer: Any, state: bytes | None) -> Score:
    return _finite(reward(prompt, response, answer), "the reward function returned")


def _step(
    start: Callable[[str, Any], Any], prompt: str, response: str, answer: Any, state: bytes | None
) -> Score:
    environment = pickle.loads(state) if state else start(prompt, answer)
    outcome = environment.step(response)
    if not isinstance(outcome, End | Observation):
        return Score(0.0, f"step returned {outcome!r}, and not an Observation or an End")
    score = _finite(outcome.reward, "step gave the reward")
    if isinstance(outcome, End) or score.error:
        return score
    # The controller must not need the user's classes, or meet half a surrogate pair.
    plain = Observation(str.encode(outcome.text).decode(), score.reward, str(outcome.role))
    return Score(score.reward, None, plain, pickle.dumps(environment))


def _finite(value: Any, origin: str) -> Score:
    if not hasattr(value, "__float__") or not math.isfinite(value):
        return Score(0.0, f"{origin} {value!r}, not a finite number")
    return Score(float(value))


class Scorer:
    def __init__(self, spec: RewardSpec, cores: int) -> None:
        _judge_of(spec)  # Here a failure reaches the user; in the pool it would end a process.
        self._seconds = spec.scoring.timeout_seconds
        CONSTS.term_timeout = 0.01  # Its SIGTERM has no effect, so go straight on to SIGKILL.
        self._pool = ProcessPool(
            max_workers=min(spec.scoring.num_workers, cores),
            initializer=_load,
            initargs=[spec],
            context=multiprocessing.get_context("spawn"),
        )
        self._pool.schedule(int).result()

    def score(
        self, prompt: str, responses: Sequence[str], answer: Any, state: bytes | None = None
    ) -> list[Score]:
        futures = [
            self._pool.schedule(_score, [prompt, response, answer, state], timeout=self._seconds)
            for response in responses
        ]
        return [self._outcome(future) for future in futures]

    def close(self) -> None:
        self._pool.stop()
        self._pool.join()

    def _outcome(self, future: Future[Score]) -> Score:
        try:
            return future.result()
        except TimeoutError:
            return Score(0.0, f"no result within {self._seconds:g} s")
        except ProcessExpired as error:
            return Score(0.0, f"the reward's process ended with status {error.exitcode}")
