"""The order in which training rows are drawn."""

import hashlib
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Generic, NamedTuple

import numpy as np

from nemo_rl.data.sources.dataset import Dataset
from nemo_rl.data.sources.source import Row
from nemo_rl.errors import UserError


class Position(NamedTuple):
    """All of a stream's state."""

    epoch: int
    drawn: int = 0
    carried: int = 0


@dataclass(frozen=True)
class Step(Generic[Row]):
    rows: list[Row]
    end: Position


@dataclass
class RowSampler(Generic[Row]):
    """Epoch after epoch of `rows`. The integers of `position` are all of its state.

    While a step runs, a thread tokenises the rows of the next.
    """

    rows: Dataset[Row]
    per_step: int
    seed: int | None
    """None keeps the order of the source."""
    epoch: int = 0
    drawn: int = 0
    """Places in this epoch's order that are used up, with those of dropped rows."""
    carried: int = 0
    """Tokens of those rows that are left for later steps, in a stream that cuts rows."""
    _ahead: dict[Position, Future[Step[Row]]] = field(default_factory=dict, init=False)

    @property
    def position(self) -> Position:
        return Position(self.epoch, self.drawn, self.carried)

    @position.setter
    def position(self, position: Position) -> None:
        self.epoch, self.drawn, self.carried = position

    @cached_property
    def fingerprint(self) -> str:
        """The hash of the rows and their order by which format-1 checkpoints know their data."""
        return hashlib.sha256(str(self.seed).encode() + self.rows.digest).hexdigest()

    def steps_left(self, epochs: int) -> int:
        """Rows that are yet to be dropped may make it fewer, but if it is not 0 there is a step."""
        if self.epoch >= epochs or (end := self._next_step().result().end).epoch >= epochs:
            return 0
        in_its_epoch = 1 + (len(self.rows) - end.drawn) // self.per_step
        return in_its_epoch + (epochs - end.epoch - 1) * (len(self.rows) // self.per_step)

    def draw(self) -> list[Row]:
        step = self._next_step().result()
        self._ahead = {at: it for at, it in self._ahead.items() if at != self.position}
        self.position = step.end
        self._next_step()
        return step.rows

    def peek(self, skipped: int) -> list[Row]:
        """What `draw` will give after `skipped` other draws."""
        step = self._next_step().result()
        for _ in range(skipped):
            step = self._step_from(step.end).result()
        self._step_from(step.end)
        return step.rows

    def _next_step(self) -> Future[Step[Row]]:
        return self._step_from(self.position)

    def _step_from(self, start: Position) -> Future[Step[Row]]:
        if start not in self._ahead:
            thread = ThreadPoolExecutor(1)
            self._ahead[start] = thread.submit(self._step_after, start)
            thread.shutdown(wait=False)
        return self._ahead[start]

    def _step_after(self, start: Position) -> Step[Row]:
        rows, used = self.rows.take(self._order(start.epoch)[start.drawn :], self.per_step)
        if len(rows) == self.per_step:
            return Step(rows, Position(start.epoch, start.drawn + used))
        if not start.drawn:
            raise UserError(
                f"a step takes {self.per_step} rows, and only {len(rows)} training rows can be used"
            )
        return self._step_after(Position(start.epoch + 1))

    def _order(self, epoch: int) -> np.ndarray:
        return _order(len(self.rows), self.seed, epoch)


@lru_cache(maxsize=1)
def _order(count: int, seed: int | None, epoch: int) -> np.ndarray:
    if seed is None:
        return np.arange(count)
    return np.random.default_rng([seed, epoch]).permutation(count)
