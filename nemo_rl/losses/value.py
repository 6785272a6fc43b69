"""This module has the loss of PPO's critic, and its metrics."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from nemo_rl.batch.batch import Batch
from nemo_rl.config.ppo_sections import ValueLossConfig
from nemo_rl.losses.base import Loss
from nemo_rl.models.heads import Predictions


@dataclass(frozen=True)
class ValueLoss:
    """The loss is the clipped squared error of the critic's values, as a mean over the targets.

    It reads the columns `returns` [targets] and `old_values` [targets], and leaves out any samples
    that are `excluded` [samples].
    """

    config: ValueLossConfig

    def __call__(self, scores: Predictions, batch: Batch) -> Loss:
        valid = torch.ones_like(scores.values, dtype=torch.bool)
        if "excluded" in batch:
            valid = ~batch.for_each_target(batch["excluded"])
        # The inputs are masked, since NaN times a zero gradient is NaN.
        inputs = scores.values, batch["old_values"], batch["returns"]
        values, old, returns = (torch.where(valid, tensor, 0) for tensor in inputs)
        errors = clipped_errors = (values - returns).square()
        if (limit := self.config.cliprange) is not None:
            clipped_errors = (values.clamp(old - limit, old + limit) - returns).square()
        is_clipped = clipped_errors > errors
        total = 0.5 * self.config.scale * torch.where(is_clipped, clipped_errors, errors).sum()
        return Loss(total, valid.sum(), {"targets": valid.sum(), "clipped": is_clipped.sum()})

    def zero_gradient(self, batch: Batch) -> Tensor | None:
        return batch.get("excluded")


def value_metrics(sums: Mapping[str, float], values: Tensor, returns: Tensor) -> dict[str, float]:
    """Describe a step's critic, from its loss's sums and the `values` that it had before the step.

    `values` and `returns` are those of the targets that count. With none, each metric is NaN.
    """
    errors, spread = (_variance(tensor) for tensor in (returns - values, returns))
    return {
        "train/vf_clipfrac": sums["clipped"] / (sums["targets"] or math.nan),
        "train/values_mean": values.mean().item(),
        "train/returns_mean": returns.mean().item(),
        "train/explained_variance": 1 - errors / (spread or math.nan),
    }


def _variance(values: Tensor) -> float:
    return (values.double() - values.double().mean()).square().mean().item()
