"""This module has the loss of a reward model, and what every loss on preference pairs reports."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_rl.batch.batch import Batch
from nemo_rl.losses.base import Loss
from nemo_rl.models.heads import Predictions

_MEANS = ("preference_loss", "sft_loss", "accuracy", "rewards_chosen_mean", "rewards_rejected_mean")


def reward_model_loss(scores: Predictions, batch: Batch) -> Loss:
    """Return the Bradley-Terry loss: the sum over the pairs of -log sigmoid(chosen - rejected).

    The samples must alternate between a chosen reply and its rejected one. A sample's score is
    that of its last target.
    """
    rewards = scores.values[batch.target_counts.cumsum(0) - 1]
    chosen, rejected = rewards[::2], rewards[1::2]
    return summed_over_pairs(-F.logsigmoid(chosen - rejected), chosen, rejected, batch)


def summed_over_pairs(
    losses: Tensor, chosen: Tensor, rejected: Tensor, batch: Batch, **parts: Tensor
) -> Loss:
    """Return the sum of `losses` [pairs], with the number of pairs as its weight.

    `chosen` and `rejected` [pairs] are the replies' rewards, and `parts` are terms of `losses`.
    """
    rewards = {"rewards_chosen_mean": chosen, "rewards_rejected_mean": rejected}
    by_pair = parts | rewards | {"accuracy": chosen > rejected}
    pairs = torch.ones_like(chosen).sum()
    sums = {name: values.sum() for name, values in by_pair.items()}
    sums |= {"global_valid_toks": batch.target_counts.sum(), "num_valid_samples": pairs}
    return Loss(losses.sum(), pairs, sums)


def pair_metrics(sums: Mapping[str, float], prefix: str) -> dict[str, float]:
    """Turn the added `Loss.sums` of `summed_over_pairs` into means over the pairs, and a count."""
    pairs = sums["num_valid_samples"]
    means = {f"{prefix}/{name}": sums[name] / pairs for name in _MEANS if name in sums}
    return means | {f"{prefix}/num_valid_samples": round(pairs)}
