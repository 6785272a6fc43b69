"""This module defines a learning-rate schedule with a warm-up and a decay, as Megatron has."""

import math
from collections.abc import Callable

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

# Each maps the fraction of the decay that is done to the share of the rate above `min_lr` that is
# left.
_SHAPES: dict[str, Callable[[float], float]] = {
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "exponential": lambda done: 2 * math.pow(0.5, done) - 1,
    "minus_sqrt": lambda done: 1 - math.sqrt(done),
}
_STYLES = ("constant", "inverse-square-root", *_SHAPES)


class WarmupDecayLR(LRScheduler):
    """The rate rises linearly from `warmup_lr` to the optimizer's, and then falls to `min_lr`.

    Steps count from 0. The rate peaks at `warmup_steps`, and is `min_lr` after `decay_end`. The
    decay fills the time between the two, or only the last `decay_steps` of it if that is set.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        warmup_steps: int = 0,
        warmup_lr: float = 0.0,
        decay_style: str = "constant",
        decay_end: int = 0,
        decay_steps: int | None = None,
        min_lr: float = 0.0,
    ) -> None:
        if decay_style not in _STYLES:
            raise ValueError(f"decay_style={decay_style} must be one of {', '.join(_STYLES)}")
        if decay_style != "constant" and decay_end <= warmup_steps:
            raise ValueError(f"decay_end={decay_end} must be above warmup_steps={warmup_steps}")
        self.warmup_steps = warmup_steps
        self.warmup_lr = warmup_lr
        self.decay_style = decay_style
        self.decay_end = decay_end
        self.decay_steps = decay_steps or decay_end - warmup_steps
        self.min_lr = min_lr
        super().__init__(optimizer)

    def get_lr(self) -> list[float | Tensor]:
        return [self._rate(self.last_epoch, float(peak)) for peak in self.base_lrs]

    def _rate(self, step: int, peak: float) -> float:
        if self.warmup_steps and step <= self.warmup_steps:
            return self.warmup_lr + (peak - self.warmup_lr) * step / self.warmup_steps
        if self.decay_style == "constant":
            return peak
        if step > self.decay_end:
            return self.min_lr
        if self.decay_style == "inverse-square-root":
            return max(peak * math.sqrt(max(self.warmup_steps, 1) / max(step, 1)), self.min_lr)
        done = max(1 - (self.decay_end - step) / self.decay_steps, 0)
        return self.min_lr + (peak - self.min_lr) * _SHAPES[self.decay_style](done)
