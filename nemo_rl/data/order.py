"""The order in which training rows are drawn."""

import hashlib
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Generic

import numpy as np

from nemo_rl.data.selection import Selection
from nemo_rl.data.source import Row
from nemo_rl.errors import UserError


@dataclass(frozen=True)
class _Step(Generic[Row]):
    """A step's rows, and where the stream stands after them."""

    rows: list[Row]
    epoch: int
    drawn: int


@dataclass
class RowStream(Generic[Row]):
    """Epoch after epoch of `rows`. Two integers, `epoch` and `drawn`, are all of its state.

    While a step runs, a thread tokenises the rows of the next.
    """

    rows: Sequence[Row]
    per_step: int
    seed: int | None
    """None keeps the order of the source."""
    epoch: int = 0
    drawn: int = 0
    """Places in this epoch's order that are used up, with those of dropped rows."""
    _ahead: dict[tuple[int, int], Future[_Step[Row]]] = field(default_factory=dict, init=False)

    @cached_property
    def fingerprint(self) -> str:
        """Differs if `epoch` and `drawn` would point at other rows."""
        digest, rows = hashlib.sha256(str(self.seed).encode()), self.rows
        for part in [rows.digest] if isinstance(rows, Selection) else (it.tokens for it in rows):
            digest.update(part)
        return digest.hexdigest()

    def steps_left(self, epochs: int) -> int:
        """Rows that are yet to be dropped may make it fewer, but if it is not 0 there is a step."""
        if self.epoch >= epochs or (step := self._next_step().result()).epoch >= epochs:
            return 0
        in_its_epoch = 1 + (len(self.rows) - step.drawn) // self.per_step
        return in_its_epoch + (epochs - step.epoch - 1) * (len(self.rows) // self.per_step)

    def draw(self) -> list[Row]:
        step = self._next_step().result()
        self.epoch, self.drawn = step.epoch, step.drawn
        self._next_step()
        return step.rows

    def _next_step(self) -> Future[_Step[Row]]:
        if (state := (self.epoch, self.drawn)) not in self._ahead:
            thread = ThreadPoolExecutor(1)
            self._ahead = {state: thread.submit(self._step_after, *state)}
            thread.shutdown(wait=False)
        return self._ahead[state]

    def _step_after(self, epoch: int, drawn: int) -> _Step[Row]:
        places = _order(len(self.rows), self.seed, epoch)[drawn:]
        if isinstance(self.rows, Selection):
            rows, used = self.rows.take(places, self.per_step)
        else:
            rows, used = [self.rows[i] for i in places[: self.per_step]], self.per_step
        if len(rows) == self.per_step:
            return _Step(rows, epoch, drawn + used)
        if not drawn:
            raise UserError(
                f"a step takes {self.per_step} rows, and only {len(rows)} training rows can be used"
            )
        return self._step_after(epoch + 1, 0)


@lru_cache(maxsize=1)
def _order(count: int, seed: int | None, epoch: int) -> np.ndarray:
    if seed is None:
        return np.arange(count)
    return np.random.default_rng([seed, epoch]).permutation(count)
