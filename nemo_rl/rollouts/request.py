"""This module defines a request for rollouts, and how the replies in it are limited and seeded."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

from nemo_rl.cluster.actors import coroutine_result
from nemo_rl.data.prompts import Prompt
from nemo_rl.rollouts.finish_order import FinishOrder
from nemo_rl.rollouts.types import Rollout
from nemo_rl.sampling import Sampling
from nemo_rl.tracking.timer import Timer

R = TypeVar("R")

EXPOSED = "exposed_generation"
"""A timer has under this name the time for which training waited for replies."""


@dataclass(frozen=True)
class RolloutRequest:
    """This asks for one group of `samples` rollouts for each prompt."""

    prompts: Sequence[Prompt]
    samples: int
    sampling: Sampling
    seed: Sequence[int]
    priority: int = 0
    """In asynchronous training, the engines serve requests with a lower number first."""
    unscored_tokens: int | None = None
    """If this is set, each rollout is a single reply of up to so many tokens, and is not scored."""
    prompt_seeds: Sequence[int] = ()
    """If these are given, each prompt has a random stream of its own, from `seed` and its number.

    Its samples then do not depend on which other prompts are sampled with it.
    """
    on_group: Callable[[int, list[Rollout]], None] | None = None
    """This gets each prompt's index and rollouts as soon as they end, on the loop's thread."""
    on_every_engine: bool = False
    """If this is true, single replies go to the engines in turn, however busy those are."""
    in_waves: bool = False
    """If this is true, `Collector.next_wave` can hand out the groups as they finish."""


@dataclass
class PendingRollouts:
    """This stands for the rollouts of one request, which may still be running."""

    request: RolloutRequest
    version: int
    """This is the version of the policy's weights when the rollouts began."""
    future: Future[list[Rollout]] = field(init=False)
    order: FinishOrder = field(init=False)
    waits: list[tuple[float, float]] = field(default_factory=list)
    """These are the start and the end of each wait for these rollouts, or for a wave of them."""
    began: float = field(default_factory=time.perf_counter)
    last_reply: float = field(default_factory=time.perf_counter)
    last_score: float = field(default_factory=time.perf_counter)

    def __post_init__(self) -> None:
        self.order = FinishOrder(len(self.request.prompts))

    def wait_for(self, future: Future[R]) -> R:
        """Return the result of a coroutine that waits for these rollouts, and note the wait."""
        asked = time.perf_counter()
        result = coroutine_result(future)
        self.waits.append((asked, time.perf_counter()))
        return result

    def wait(self, timer: Timer) -> list[Rollout]:
        """Wait for all the rollouts, add their times to `timer`, and return them group by group."""
        rollouts = self.wait_for(self.future)
        timer.seconds["generation"] += self.last_reply - self.began
        for start, end in self.waits:
            timer.seconds[EXPOSED] += max(min(end, self.last_reply) - start, 0)
        timer.seconds["reward_calculation"] += self.last_score - self.last_reply
        return rollouts


def reply_limit(room: int, *limits: int | None) -> int:
    """Return how many tokens a reply may have: `room`, or the least of the `limits` that is set."""
    return min([room, *filter(None, limits)])


def seed_from(*numbers: int) -> int:
    """Return the seed of a random stream that differs if any of `numbers` does."""
    return int(np.random.SeedSequence(numbers).generate_state(1, np.uint64)[0])
