"""Generalized advantage estimation (GAE) turns rewards and a critic's values into advantages.

Every tensor [targets] here holds the episodes end to end, each with its sampled tokens in order. So
a token's successor is the next one that the policy sampled, whatever it observed in between.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from nemo_rl.config.ppo_sections import GAEConfig


class Estimates(NamedTuple):
    """The policy learns from `advantages` [targets], and the critic from `returns` [targets]."""

    advantages: Tensor
    returns: Tensor


def gae(
    rewards: Tensor,
    values: Tensor,
    lengths: Tensor,
    config: GAEConfig,
    penalties: Tensor | None = None,
) -> Estimates:
    """Return the advantages and the returns, in float64 and not yet whitened.

    Each episode has `lengths` [episodes] targets, and gets its one of `rewards` [episodes] at the
    last of them. Nothing follows that target, even if the episode was cut off. `values` [targets]
    are those of the tokens before each target, and `penalties` [targets] are taken off the rewards.
    """
    values = values.double()
    is_last = torch.zeros(len(values), dtype=torch.bool)
    is_last[lengths.cumsum(0)[lengths > 0] - 1] = True
    following = config.gae_gamma * values.roll(-1)
    deltas = torch.where(is_last, rewards.double().repeat_interleave(lengths), following) - values
    if penalties is not None:
        deltas = deltas - penalties

    def summed(lambdas: Tensor) -> Tensor:
        decays = config.gae_gamma * lambdas.repeat_interleave(lengths)
        return _discounted_sums(deltas, decays.masked_fill(is_last, 0))

    for_value = torch.full(lengths.shape, config.value_lambda, dtype=torch.float64)
    for_policy = torch.full_like(for_value, config.policy_lambda)
    if alpha := config.length_adaptive_alpha:
        for_policy = 1 - 1 / (alpha * lengths.double()).clamp(min=1)
    advantages = summed(for_policy)
    returns = values + (advantages if torch.equal(for_value, for_policy) else summed(for_value))
    return Estimates(advantages, returns)


def _discounted_sums(terms: Tensor, decays: Tensor) -> Tensor:
    """Solve `sums[t] = terms[t] + decays[t] * sums[t + 1]`, where the last decay is 0.

    Each round doubles the number of terms in every sum, so a long episode takes only a few.
    """
    sums, reach = terms, 1
    while decays.any():
        sums = sums + decays * sums.roll(-reach)
        decays = decays * decays.roll(-reach)
        reach *= 2
    return sums
