"""An advantage says how much better a sample did than the rest of its group.

A reward of NaN marks an unscored sample, which these functions treat as absent from its group.

No advantage depends on another group. A step that trains while it generates relies on that, so a
setting that breaks it must be listed in `nemo_rl.rollouts.overlap`.
"""

import math
from functools import partial

import torch
from torch import Tensor

from nemo_rl.config.grpo_sections import GRPOConfig

_EPSILON = 1e-6
# Rewards may have been computed in float32, so they count as equal if they differ by no more than
# this fraction of their group's largest.
_ROUNDING = 1e-6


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
    if config.use_leave_one_out_baseline:
        peers = peers[:, ~torch.eye(size, dtype=torch.bool)].view(-1, size, size - 1)
    # Subtracting first gives exactly 0 for equal values, whose mean can be off by a rounding.
    advantages = (rewards[..., None] - peers).nanmean(-1)
    if config.normalize_rewards:
        all_equal = are_equal(peers, rewards[:, None])
        advantages = torch.where(all_equal, advantages, advantages / (_std(peers) + _EPSILON))
    group_sizes = (~rewards.isnan()).sum(1, keepdim=True).double()
    return advantages.clamp(*_bounds(group_sizes, config)).nan_to_num(0).float()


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
    default = 2 * group_size.sqrt() if config.normalize_rewards else full(math.inf)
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
