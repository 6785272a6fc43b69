"""This module chooses each group's engine, by the work that the engines have left.

A group stays on its engine, which has cached its prompt and its episodes' earlier turns. An
engine's work is counted in replies, because the tokens that a reply has so far say little about how
many it has left.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from nemo_rl.data.prompts import Prompt


class Balancer:
    """`unfinished_samples` says how many replies each engine has been given and has not ended.

    Use a balancer only on the event loop's thread.
    """

    def __init__(self, unfinished_samples: Callable[[], Sequence[int]]) -> None:
        self._unfinished_samples = unfinished_samples
        self.open_episodes = [0] * len(unfinished_samples())
        """Each of an engine's open episodes counts as one more reply that is yet to come."""

    def spread(self, prompts: Mapping[int, Prompt], samples: int) -> dict[int, int]:
        """Return an engine for each of `prompts`, whose groups are about to be submitted together.

        If the engines are idle, the result depends only on the arguments. They then get equal
        shares of each source, since sources differ in how long their replies are, and about equal
        numbers of prompt tokens.
        """
        replies = self._replies_left()
        tokens = [0] * len(replies)
        engines = {}
        for group in sorted(prompts, key=lambda group: _dealing_order(prompts[group])):
            engine = min(range(len(replies)), key=lambda number: (replies[number], tokens[number]))
            engines[group] = engine
            replies[engine] += samples
            tokens[engine] += len(prompts[group].tokens)
        return engines

    def least_busy(self) -> int:
        """Return the engine that has the least work left."""
        replies = self._replies_left()
        return replies.index(min(replies))

    def _replies_left(self) -> list[int]:
        return list(map(sum, zip(self._unfinished_samples(), self.open_episodes, strict=True)))


@dataclass
class EpisodePlacement:
    """This keeps the `episodes` of one group on one engine.

    The engine is chosen only when the first of them asks for a reply, since they may have waited
    long for their environment.
    """

    balancer: Balancer
    episodes: int
    """So many have not yet ended."""
    _engine: int | None = None

    def engine(self) -> int:
        """Return the group's engine, and choose it if this is the first call."""
        if self._engine is None:
            self._engine = self.balancer.least_busy()
            self.balancer.open_episodes[self._engine] += self.episodes
        return self._engine

    def end_episode(self) -> None:
        self.episodes -= 1
        if self._engine is not None:
            self.balancer.open_episodes[self._engine] -= 1


def _dealing_order(prompt: Prompt) -> tuple[str, int]:
    return prompt.source, -len(prompt.tokens)
