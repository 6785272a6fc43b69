"""This module hands out a request's groups as they finish, in an order that no timing affects.

Gradients are rounded as they are added up, so a run repeats only if it trains on its groups in the
same order. The order in which they arrive would depend on how fast each engine and reward was. So
each group has a logical time instead: the decoding step in which its last reply ended. A group is
handed out once it is scored, and no other group can still get an earlier time.

Episodes are the exception. They reach the engines at varying times, so their runs do not repeat
anyway, and one that waits for its turn would hold back all the others.
"""

import asyncio
import math

from nemo_rl.rollouts.types import Rollout

Wave = dict[int, list[Rollout]]
"""These groups are handed out together. The key is a group's index in its request."""

# Each wave costs a call to the workers, in which the ranks wait for the slowest.
_MAX_WAVES = 16


class FinishOrder:
    """This orders `groups` groups by logical time. Use it only on the event loop's thread."""

    def __init__(self, groups: int) -> None:
        self._min_groups = math.ceil(groups / _MAX_WAVES)
        self._times = dict.fromkeys(range(groups), 0)
        """Each group that is yet to be handed out will have at least this time."""
        self.by_arrival = False
        """If this is set, times are ignored, and a wave takes all the groups that are scored."""
        self._scored: Wave = {}
        self._error: Exception | None = None
        self._changed = asyncio.Event()

    def advance(self, group: int, time: int) -> None:
        """Note that the time of `group` is at least `time`. The highest such value is its time."""
        if time > self._times[group]:
            self._times[group] = time
            self._changed.set()

    def finish(self, group: int, rollouts: list[Rollout]) -> None:
        """Note that `group` has been scored. Its time must not be advanced any more."""
        self._scored[group] = rollouts
        self._changed.set()

    def fail(self, error: Exception) -> None:
        """Make `next_wave` raise `error`, since some group will never finish."""
        self._error = error
        self._changed.set()

    async def next_wave(self, min_tokens: int) -> Wave:
        """Wait for the next groups, and return them by index. The result is empty after the last.

        Every wave but the last has at least `min_tokens` tokens, and at least one in `_MAX_WAVES`
        of the groups. Groups with equal times are in the same wave.
        """
        wave: Wave = {}
        tokens = 0
        while self._times and (len(wave) < self._min_groups or tokens < min_tokens):
            earliest = await self._earliest()
            wave |= earliest
            tokens += sum(map(_distinct_tokens, earliest.values()))
        return dict(sorted(wave.items()))

    async def _earliest(self) -> Wave:
        """Wait until the groups that come next are scored, and take them out."""
        while not self._error:
            groups = self._next_groups()
            if groups and all(group in self._scored for group in groups):
                for group in groups:
                    del self._times[group]
                return {group: self._scored.pop(group) for group in groups}
            self._changed.clear()
            await self._changed.wait()
        raise self._error

    def _next_groups(self) -> list[int]:
        if self.by_arrival:
            return list(self._scored)
        least = min(self._times.values())
        return [group for group, time in self._times.items() if time == least]


def _distinct_tokens(group: list[Rollout]) -> int:
    """Estimate the tokens that the trainer computes for a group, whose samples share a prompt."""
    later_turns = (turn for rollout in group for turn in rollout.turns[1:])
    observed = len(group[0].first_context[0]) + sum(len(turn.observed) for turn in later_turns)
    return observed + sum(rollout.sampled_tokens for rollout in group)
