"""An advantage says how much better a sample did than the samples that it is compared with.

A reward of NaN marks an unscored sample, which these functions treat as absent from its group.

A step that trains while it generates relies on no advantage depending on another group. So an
estimator that looks further must say so in `AdvantageEstimatorConfig.compares_groups`.
"""

import math
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from nemo_rl.batch.batch import Batch
from nemo_rl.config.grpo_sections import GRPOConfig

_EPSILON = 1e-6
# Rewards may have been computed in float32, so they count as equal if they differ by no more than
# this fraction of their group's largest.
_ROUNDING = 1e-6
_LEAST_VARIANCE = 1e-8


class Outcomes(NamedTuple):
    """This is what an estimator knows of the rollouts. Every tensor is [groups, samples]."""

    rewards: Tensor
    """These are the rewards after scaling and shaping, in float64."""
    lengths: Tensor
    """Each rollout sampled this many tokens. In the batch, they are one run of targets."""
    truncated: Tensor
    reward_terms: Mapping[str, Tensor]
    """These are the values of the entries of `env.NAME.rewards`, or NaN where one gave none."""

    def for_each_target(self, per_rollout: Tensor) -> Tensor:
        """Repeat each rollout's value for each of its targets: [groups, samples] to [targets]."""
        return per_rollout.flatten().repeat_interleave(self.lengths.flatten())


class Advantages(NamedTuple):
    """An estimator gives the loss an advantage for each target, and the log one for each sample."""

    per_target: Tensor
    """[targets]"""
    per_rollout: Tensor
    """[groups, samples] This is the mean over the rollout's targets."""

    @classmethod
    def of_rollouts(cls, per_rollout: Tensor, outcomes: Outcomes) -> "Advantages":
        """Give every target its rollout's advantage."""
        return cls(outcomes.for_each_target(per_rollout), per_rollout)

    @classmethod
    def of_targets(cls, per_target: Tensor, outcomes: Outcomes) -> "Advantages":
        lengths = outcomes.lengths
        owners = outcomes.for_each_target(torch.arange(lengths.numel()))
        sums = torch.bincount(owners, per_target.double(), lengths.numel()).view_as(lengths)
        return cls(per_target.float(), (sums / lengths.clamp(min=1)).float())


def are_equal(some: Tensor, group: Tensor) -> Tensor:
    """Return a mask [...] that is true where the n rewards of `some` [..., n] are all equal.

    They may differ by rounding. The tolerance is relative to the largest magnitude in `group`
    [..., samples], which holds all the rewards of the group that `some` is taken from.
    """
    scale = group.nan_to_num(0).abs().amax(-1).clamp(min=_EPSILON)
    spread = some.nan_to_num(-math.inf).amax(-1) - some.nan_to_num(math.inf).amin(-1)
    return spread <= _ROUNDING * scale


def group_advantages(rewards: Tensor, config: GRPOConfig) -> Tensor:
    """Return the advantages [groups, samples] of `rewards` [groups, samples].

    An advantage is a reward minus the mean reward of its peers. The peers are its whole group, or
    with `use_leave_one_out_baseline` the rest of its group. With `normalize_rewards` it is divided
    by the standard deviation of the peers' rewards, unless those are all equal. In either case, it
    is then clipped to the range that `_bounds` gives. An unscored sample gets 0, and so does one
    that has no peers.
    """
    rewards = rewards.double()
    size = rewards.shape[1]
    peers = rewards[:, None].expand(-1, size, size)
    if _setting(config, "use_leave_one_out_baseline"):
        peers = peers[:, ~torch.eye(size, dtype=torch.bool)].view(-1, size, size - 1)
    # Subtracting first gives exactly 0 for equal values, whose mean can be off by a rounding.
    advantages = (rewards[..., None] - peers).nanmean(-1)
    if _setting(config, "normalize_rewards"):
        all_equal = are_equal(peers, rewards[:, None])
        advantages = torch.where(all_equal, advantages, advantages / (_std(peers) + _EPSILON))
    group_sizes = (~rewards.isnan()).sum(1, keepdim=True).double()
    return advantages.clamp(*_bounds(group_sizes, config)).nan_to_num(0).float()


def reinforce_plus_plus(
    outcomes: Outcomes, batch: Batch, config: GRPOConfig, penalties: Tensor | None = None
) -> Advantages:
    """Return each target's return, whitened over all the targets that are not `excluded`.

    The return is the rollout's reward, less the `penalties` [targets] of that target and of the
    later ones in its sample. With `minus_baseline`, the group's mean reward is subtracted too.
    """
    rewards = outcomes.rewards
    if config.adv_estimator.minus_baseline:
        rewards = (rewards[..., None] - rewards[:, None]).nanmean(-1)
    returns = outcomes.for_each_target(rewards)
    counted = ~returns.isnan()
    if "excluded" in batch:
        counted &= ~batch.for_each_target(batch["excluded"])
    if penalties is not None:
        by_sample = penalties.double().split(batch.target_counts.tolist())
        returns = returns - torch.cat([values.flip(0).cumsum(0).flip(0) for values in by_sample])
    return Advantages.of_targets(clipped(whitened(returns, counted), config), outcomes)


def teacher_advantages(gaps: Tensor, outcomes: Outcomes, config: GRPOConfig) -> Advantages:
    """Return each target's gap, plus `reward_weight` times its rollout's advantage in its group.

    `gaps` [targets] are the teacher's log-probabilities of the sampled tokens, less the policy's.
    """
    if weight := config.adv_estimator.reward_weight:
        gaps = gaps + weight * outcomes.for_each_target(group_advantages(outcomes.rewards, config))
    return Advantages.of_targets(clipped(gaps, config), outcomes)


def whitened(values: Tensor, counted: Tensor) -> Tensor:
    """Shift and scale the `counted` values to mean 0 and variance 1. The others become 0."""
    centered = values - values[counted].mean()
    variance = centered[counted].square().mean().clamp(min=_LEAST_VARIANCE)
    return torch.where(counted, centered * variance.rsqrt(), 0)


def clipped(advantages: Tensor, config: GRPOConfig) -> Tensor:
    """Clip `advantages` to whichever of `advantage_clip_low` and `advantage_clip_high` is set."""
    low, high = config.advantage_clip_low, config.advantage_clip_high
    return advantages if low is None and high is None else advantages.clamp(low, high)


def _setting(config: GRPOConfig, name: str) -> bool:
    """Return a switch of the `grpo` section, unless `grpo.adv_estimator` overrides it."""
    override = getattr(config.adv_estimator, name)
    return bool(getattr(config, name) if override is None else override)


def _std(rewards: Tensor) -> Tensor:
    """Return the standard deviation [...] of `rewards` [..., n], with Bessel's correction."""
    squares = (rewards - rewards.nanmean(-1, keepdim=True)).square().nansum(-1)
    return (squares / ((~rewards.isnan()).sum(-1) - 1)).sqrt()


def _bounds(group_size: Tensor, config: GRPOConfig) -> tuple[Tensor, Tensor]:
    """Return the range to which advantages are clipped. Each tensor is [groups, 1].

    `advantage_clip_low` and `advantage_clip_high` set it. Either one that is unset defaults to a
    magnitude of 2 * sqrt(group_size) with `normalize_rewards`, and to no limit without.

    The default exists for leave-one-out: if a sample's peers have nearly equal rewards, its
    advantage is divided by their tiny standard deviation, and would dominate the update. Rewards of
    0 and 1 never give an advantage beyond sqrt(group_size), so the default leaves them as they are.
    """
    full = partial(torch.full_like, group_size)
    default = 2 * group_size.sqrt() if _setting(config, "normalize_rewards") else full(math.inf)
    low, high = config.advantage_clip_low, config.advantage_clip_high
    return -default if low is None else full(low), default if high is None else full(high)


def advantage_metrics(advantages: Tensor, rewards: Tensor) -> dict[str, float]:
    """Return the mean, the minimum and the maximum of the scored samples' advantages."""
    if not rewards.isnan().all():
        advantages = advantages[~rewards.isnan()]
    return {
        "train/advantages/mean": advantages.mean().item(),
        "train/advantages/min": advantages.min().item(),
        "train/advantages/max": advantages.max().item(),
    }
