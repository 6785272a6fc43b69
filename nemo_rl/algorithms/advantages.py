"""How much better each sample did than the rest of its group."""

import logging

import torch
from torch import Tensor

from nemo_rl.config.grpo import GRPOConfig

log = logging.getLogger(__name__)

_EPSILON = 1e-6
_ROUNDING = 1e-6  # Of a group's largest reward, which may have been computed in float32.
_HUGE = 100  # With a sample in its own baseline, that would take a group of 10,000.


def are_equal(some: Tensor, group: Tensor) -> Tensor:
    """Along the last axis, for `some` of the rewards of a `group`."""
    scale = group.abs().amax(-1).clamp(min=_EPSILON)
    return some.amax(-1) - some.amin(-1) <= _ROUNDING * scale


def group_advantages(rewards: Tensor, config: GRPOConfig) -> Tensor:
    """[groups, samples] in and out."""
    rewards = rewards.double()
    size = rewards.shape[1]
    peers = rewards[:, None].expand(-1, size, size)
    if config.use_leave_one_out_baseline:
        peers = peers[:, ~torch.eye(size, dtype=torch.bool)].view(-1, size, size - 1)
    # Subtracting first gives exactly 0 for equal values, whose mean can be off by a rounding.
    advantages = (rewards[..., None] - peers).mean(-1)
    all_equal = are_equal(peers, rewards[:, None])
    if config.normalize_rewards and peers.shape[-1] > 1:
        advantages = torch.where(all_equal, advantages, advantages / (peers.std(-1) + _EPSILON))
    if config.advantage_clip_low is not None or config.advantage_clip_high is not None:
        advantages = advantages.clamp(config.advantage_clip_low, config.advantage_clip_high)
    if config.normalize_rewards and (largest := advantages[~all_equal].abs()).gt(_HUGE).any():
        log.warning(
            "An advantage of %.0f will dominate its update: the rest of its group have nearly "
            "equal rewards. Set grpo.use_leave_one_out_baseline=false, or "
            "grpo.advantage_clip_low and grpo.advantage_clip_high.",
            largest.max(),
        )
    return advantages.float()
