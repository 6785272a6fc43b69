"""From the environments' rewards to those that advantages are taken of."""

import torch
from torch import Tensor

from nemo_rl.config.grpo import RewardScalingConfig, RewardShapingConfig


def with_failures_last(rewards: Tensor, failed: Tensor) -> Tensor:
    """[groups, samples] Where others lose reward, breaking the environment must not pay."""
    return torch.where(failed, rewards.amin(1, keepdim=True), rewards)


def scaled(rewards: Tensor, config: RewardScalingConfig) -> Tensor:
    if not config.enabled:
        return rewards
    low, high = config.source_min, config.source_max
    share = (rewards.clamp(low, high) - low) / (high - low)
    return config.target_min + share * (config.target_max - config.target_min)


def shaped(
    rewards: Tensor,
    lengths: Tensor,
    truncated: Tensor,
    config: RewardShapingConfig,
    longest: Tensor | int,
) -> Tensor:
    """`lengths` count sampled tokens, and the penalty is whole at `longest`."""
    if not config.enabled:
        return rewards
    if config.stop_properly_penalty_coef is not None:
        return torch.where(truncated, rewards * config.stop_properly_penalty_coef, rewards)
    buffer = config.overlong_buffer_length
    excess = (lengths - (longest - buffer)).clamp(min=0).to(rewards.dtype)
    return rewards - config.overlong_buffer_penalty * excess / buffer
