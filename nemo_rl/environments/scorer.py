"""Scoring replies in processes that can be killed, so that no reply can freeze a run."""

import math
import multiprocessing
import os
import signal
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

from pebble import CONSTS, ProcessExpired, ProcessPool

from nemo_rl.environments.rewards import Reward, RewardSpec

_reward: Reward


class Score(NamedTuple):
    reward: float
    error: str | None = None
    """Why the reward is 0 although the reply was not judged."""


def _load(spec: RewardSpec) -> None:
    global _reward
    _outlast_sigterm()
    _reward = spec.load()


def _outlast_sigterm() -> None:
    """A run finishes its step after SIGTERM, but a reward must be able to end what it starts.

    Programs would inherit a blocked or an ignored signal, and they do not inherit a handler.
    """
    signal.signal(signal.SIGTERM, lambda *_: None)
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])


def _score(prompt: str, response: str, answer: Any) -> Score:
    try:
        value: Any = _reward(prompt, response, answer)
        if not hasattr(value, "__float__") or not math.isfinite(value):
            return Score(0.0, f"the reward function returned {value!r}, not a finite number")
        return Score(float(value))
    except Exception as error:
        return Score(0.0, f"{type(error).__name__}: {error}")


class Scorer:
    def __init__(self, spec: RewardSpec, cores: int) -> None:
        spec.load()  # Here a failure reaches the user; in the pool it would only end a process.
        self._seconds = spec.scoring.timeout_seconds
        CONSTS.term_timeout = 0.01  # Its SIGTERM has no effect, so go straight on to SIGKILL.
        self._pool = ProcessPool(
            max_workers=min(spec.scoring.num_workers, cores),
            initializer=_load,
            initargs=[spec],
            context=multiprocessing.get_context("spawn"),
        )
        self._pool.schedule(int).result()

    def score(self, prompt: str, responses: Sequence[str], answer: Any) -> list[Score]:
        futures = [
            self._pool.schedule(_score, [prompt, response, answer], timeout=self._seconds)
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
