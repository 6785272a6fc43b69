"""The sampler decides the order in which training rows are drawn."""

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
    """A position is all of a sampler's state. `RowSampler` describes its fields."""

    epoch: int
    drawn: int = 0
    carried: int = 0


@dataclass(frozen=True)
class Step(Generic[Row]):
    """This holds the rows of one draw, and the sampler's position after them.

    In this module, a step is one draw. With dynamic sampling, a training step may use several.
    """

    rows: list[Row]
    end: Position


@dataclass
class RowSampler(Generic[Row]):
    """The sampler draws `per_step` rows at a time, epoch after epoch.

    Rows that do not fill a step at the end of an epoch are skipped. The integers of `position` are
    all the state that a checkpoint needs. While a step runs, a thread tokenizes the rows of the
    next step.
    """

    rows: Dataset[Row]
    per_step: int
    seed: int | None
    """This seeds the shuffle of each epoch. None keeps the order of the dataset."""
    epoch: int = 0
    drawn: int = 0
    """This many entries of this epoch's order are used up, including rows that were dropped."""
    carried: int = 0
    """This many tokens of the drawn rows are left for later steps. Only text packing leaves any."""
    _prefetched: dict[Position, Future[Step[Row]]] = field(default_factory=dict, init=False)

    @property
    def position(self) -> Position:
        return Position(self.epoch, self.drawn, self.carried)

    @position.setter
    def position(self, position: Position) -> None:
        self.epoch, self.drawn, self.carried = position

    @cached_property
    def fingerprint(self) -> str:
        """Format-1 checkpoints recognize their data by this hash of the rows and their order."""
        return hashlib.sha256(str(self.seed).encode() + self.rows.digest).hexdigest()

    def steps_left(self, epochs: int) -> int:
        """Return an upper bound on the steps that remain in a run of `epochs` epochs.

        Rows that are dropped later may leave fewer steps. If the result is not 0, there is at least
        one more step.
        """
        end = self._next_end(epochs)
        if end is None:
            return 0
        in_its_epoch = 1 + (len(self.rows) - end.drawn) // self.per_step
        return in_its_epoch + (epochs - end.epoch - 1) * (len(self.rows) // self.per_step)

    def draw(self) -> list[Row]:
        """Return the rows of the next step, and start to tokenize those of the step after."""
        step = self._next_step().result()
        del self._prefetched[self.position]
        self.position = step.end
        self._next_step()
        return step.rows

    def peek(self, skipped: int) -> list[Row]:
        """Return what `draw` will give after `skipped` other draws, without moving the sampler."""
        step = self._next_step().result()
        for _ in range(skipped):
            step = self._prefetch(step.end).result()
        self._prefetch(step.end)
        return step.rows

    def _next_end(self, epochs: int) -> Position | None:
        """Return the position after the next step, or None if `epochs` epochs hold no such step."""
        if self.epoch >= epochs:
            return None
        end = self._next_step().result().end
        return end if end.epoch < epochs else None

    def _next_step(self) -> Future[Step[Row]]:
        return self._prefetch(self.position)

    def _prefetch(self, start: Position) -> Future[Step[Row]]:
        """Start a thread that loads the step at `start`, unless one was started already."""
        if start not in self._prefetched:
            thread = ThreadPoolExecutor(1)
            self._prefetched[start] = thread.submit(self._load_step, start)
            thread.shutdown(wait=False)
        return self._prefetched[start]

    def _load_step(self, start: Position) -> Step[Row]:
        """Tokenize one step's rows from `start` on, or from the next epoch if too few are left."""
        rows, used = self.rows.take(self._order(start.epoch)[start.drawn :], self.per_step)
        if len(rows) == self.per_step:
            return Step(rows, Position(start.epoch, start.drawn + used))
        if not start.drawn:
            raise UserError(
                f"a step takes {self.per_step} rows, and only {len(rows)} training rows can be used"
            )
        return self._load_step(Position(start.epoch + 1))

    def _order(self, epoch: int) -> np.ndarray:
        return _order(len(self.rows), self.seed, epoch)


@lru_cache(maxsize=1)
def _order(count: int, seed: int | None, epoch: int) -> np.ndarray:
    if seed is None:
        return np.arange(count)
    return np.random.default_rng([seed, epoch]).permutation(count)
