"""How much better each sample did than the rest of its group."""

import torch
from torch import Tensor

from nemo_rl.config.grpo import GRPOConfig


def group_advantages(rewards: Tensor, config: GRPOConfig) -> Tensor:
    """[groups, samples] in and out."""
    rewards = rewards.double()
    size = rewards.shape[1]
    peers = rewards[:, None].expand(-1, size, size)
    if config.use_leave_one_out_baseline:
        peers = peers[:, ~torch.eye(size, dtype=torch.bool)].view(-1, size, size - 1)
    # Tested exactly: the mean of equal values can be off by a rounding, and their deviation too.
    all_equal = peers.amax(-1) == peers.amin(-1)
    advantages = rewards - torch.where(all_equal, peers[..., 0], peers.mean(-1))
    if config.normalize_rewards and peers.shape[-1] > 1:
        advantages = torch.where(all_equal, advantages, advantages / (peers.std(-1) + 1e-6))
    if config.advantage_clip_low is not None or config.advantage_clip_high is not None:
        advantages = advantages.clamp(config.advantage_clip_low, config.advantage_clip_high)
    return advantages.float()
