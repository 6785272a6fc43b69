"""The order in which training prompts are drawn."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from nemo_rl.data.prompts import Prompt


@dataclass
class PromptStream:
    """Epoch after epoch of `prompts`. Two integers, `epoch` and `drawn`, are all of its state."""

    prompts: Sequence[Prompt]
    per_step: int
    seed: int | None
    """None keeps the order of the source."""
    epoch: int = 0
    drawn: int = 0
    _order: np.ndarray | None = field(default=None, init=False)

    @cached_property
    def fingerprint(self) -> str:
        """Differs if `epoch` and `drawn` would point at other prompts."""
        digest = hashlib.sha256(str(self.seed).encode())
        for prompt in self.prompts:
            digest.update(prompt.tokens)
        return digest.hexdigest()

    def steps_left(self, epochs: int) -> int:
        if self.epoch >= epochs:
            return 0
        in_this_epoch = max(len(self.prompts) - self.drawn, 0) // self.per_step
        return in_this_epoch + (epochs - self.epoch - 1) * (len(self.prompts) // self.per_step)

    def draw(self) -> list[Prompt]:
        if self.drawn + self.per_step > len(self.prompts):
            self.epoch, self.drawn, self._order = self.epoch + 1, 0, None
        if self._order is None:
            self._order = np.arange(len(self.prompts))
            if self.seed is not None:
                np.random.default_rng([self.seed, self.epoch]).shuffle(self._order)
        self.drawn += self.per_step
        return [self.prompts[i] for i in self._order[self.drawn - self.per_step : self.drawn]]
