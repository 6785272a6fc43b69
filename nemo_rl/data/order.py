"""The order in which training rows are drawn."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Generic

import numpy as np

from nemo_rl.data.splits import Row


@dataclass
class RowStream(Generic[Row]):
    """Epoch after epoch of `rows`. Two integers, `epoch` and `drawn`, are all of its state."""

    rows: Sequence[Row]
    per_step: int
    seed: int | None
    """None keeps the order of the source."""
    epoch: int = 0
    drawn: int = 0
    _order: np.ndarray | None = field(default=None, init=False)

    @cached_property
    def fingerprint(self) -> str:
        """Differs if `epoch` and `drawn` would point at other rows."""
        digest = hashlib.sha256(str(self.seed).encode())
        for row in self.rows:
            digest.update(row.tokens)
        return digest.hexdigest()

    def steps_left(self, epochs: int) -> int:
        if self.epoch >= epochs:
            return 0
        in_this_epoch = max(len(self.rows) - self.drawn, 0) // self.per_step
        return in_this_epoch + (epochs - self.epoch - 1) * (len(self.rows) // self.per_step)

    def draw(self) -> list[Row]:
        if self.drawn + self.per_step > len(self.rows):
            self.epoch, self.drawn, self._order = self.epoch + 1, 0, None
        if self._order is None:
            self._order = np.arange(len(self.rows))
            if self.seed is not None:
                np.random.default_rng([self.seed, self.epoch]).shuffle(self._order)
        self.drawn += self.per_step
        return [self.rows[i] for i in self._order[self.drawn - self.per_step : self.drawn]]
