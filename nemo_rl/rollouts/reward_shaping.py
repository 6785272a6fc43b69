"""This module turns the environments' scores into the rewards from which advantages are taken.

Scores are first scaled to another range, and then shaped by a penalty for length. Each of the two
happens only if the config enables it. Every tensor here has the shape [groups, samples]. An
unscored sample, to which no reward applies, has NaN throughout.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from nemo_rl.config.policy_gradient import (
    PolicyGradientConfig,
    RewardScalingConfig,
    RewardShapingConfig,
)
from nemo_rl.config.policy_gradient_run import PolicyGradientRun
from nemo_rl.rollouts.types import Rollout


def scaled_rewards(rollouts: Sequence[Rollout], config: PolicyGradientConfig) -> Tensor:
    """Return the scaled rewards, before any penalty for length.

    A rollout whose scoring failed has a score of 0. Before scaling, that is lowered to the lowest
    score of its group, if any is negative. Dynamic sampling drops a group if these scaled rewards
    are all equal.
    """
    scores = _by_group([rollout.score.reward for rollout in rollouts], config)
    unscored = _by_group([rollout.score.unscored for rollout in rollouts], config).bool()
    scores = scores.masked_fill(unscored, math.nan)
    return scaled(with_failures_last(scores, _failed(rollouts, config)), config.reward_scaling)


def shaped_rewards(rollouts: Sequence[Rollout], config: PolicyGradientRun) -> Tensor:
    """Return the rewards after scaling and shaping."""
    settings = config.rollouts
    rewards = shaped(
        scaled_rewards(rollouts, settings),
        _by_group([rollout.sampled_tokens for rollout in rollouts], settings),
        _by_group([rollout.truncated for rollout in rollouts], settings).bool(),
        settings.reward_shaping,
        _by_group([_full_penalty_length(rollout, config) for rollout in rollouts], settings),
    )
    # A failed rollout may be short, and must not come out ahead by escaping the length penalty.
    rewards = with_failures_last(rewards, _failed(rollouts, settings))
    return with_failed_groups_last(rewards, rollouts) if config.compares_groups else rewards


def with_failed_groups_last(rewards: Tensor, rollouts: Sequence[Rollout]) -> Tensor:
    """Lower the rewards of each group that has only failures to the lowest of all groups.

    This matters wherever a reward is not just compared with the others of its group.
    """
    failed = torch.tensor([it.score.error is not None for it in rollouts]).view_as(rewards)
    unscored = rewards.isnan()
    only_failed = (failed | unscored).all(1, keepdim=True) & ~unscored
    return with_failures_last(rewards.view(1, -1), only_failed.view(1, -1)).view_as(rewards)


def with_failures_last(rewards: Tensor, failed: Tensor) -> Tensor:
    """Lower the reward of each rollout whose scoring failed to the lowest in its group.

    A failed rollout scores 0. If that were kept, it would beat negative rewards, and the policy
    would learn to cause failures.
    """
    lowest = rewards.nan_to_num(math.inf).amin(1, keepdim=True)
    return torch.where(failed, lowest, rewards)


def scaled(rewards: Tensor, config: RewardScalingConfig) -> Tensor:
    """Clamp `rewards` to the source range, and map that linearly onto the target range.

    If scaling is not enabled, the rewards are returned unchanged.
    """
    if not config.enabled:
        return rewards
    low, high = config.source_min, config.source_max
    fraction = (rewards.clamp(low, high) - low) / (high - low)
    return config.target_min + fraction * (config.target_max - config.target_min)


def shaped(
    rewards: Tensor,
    lengths: Tensor,
    truncated: Tensor,
    config: RewardShapingConfig,
    full_penalty_length: Tensor | int,
) -> Tensor:
    """Apply one of two length penalties to `rewards`, if shaping is enabled.

    If `stop_properly_penalty_coef` is set, each truncated rollout loses `(1 - coef) * |reward|`.

    If it is not set, DAPO's overlong penalty is subtracted from every reward. That penalty is 0
    until a rollout's length is `overlong_buffer_length` tokens short of `full_penalty_length`. From
    there it grows linearly, reaches `overlong_buffer_penalty` at `full_penalty_length`, and goes on
    growing past that length.
    """
    if not config.enabled:
        return rewards
    if (coef := config.stop_properly_penalty_coef) is not None:
        # Each product equals `reward - (1 - coef) * |reward|`, and is rounded only once.
        penalized = torch.where(rewards >= 0, rewards * coef, rewards * (2 - coef))
        return torch.where(truncated, penalized, rewards)
    buffer = config.overlong_buffer_length
    excess = (lengths - (full_penalty_length - buffer)).clamp(min=0).to(rewards.dtype)
    return rewards - config.overlong_buffer_penalty * excess / buffer


def _full_penalty_length(rollout: Rollout, config: PolicyGradientRun) -> int:
    """Return the number of sampled tokens at which this rollout would get the whole penalty.

    That is `max_response_length` if it is set. Otherwise it is the tokens that the rollout sampled,
    plus the further tokens that it had room for. The room ends when its longest branch reaches
    `max_total_sequence_length`, or its longest reply reaches `max_new_tokens`. A truncated rollout
    has no room left.
    """
    if configured := config.rollouts.reward_shaping.max_response_length:
        return configured
    policy = config.policy
    # An observation that does not fit may cut a conversation off while there is room to spare.
    longest = max((branch.length for branch in rollout.branches), default=0)
    spare = 0 if rollout.truncated else policy.max_total_sequence_length - longest
    if policy.generation.max_new_tokens:
        longest_reply = max((len(turn.reply.tokens) for turn in rollout.turns), default=0)
        spare = min(spare, policy.generation.max_new_tokens - longest_reply)
    return rollout.sampled_tokens + spare


def _failed(rollouts: Sequence[Rollout], config: PolicyGradientConfig) -> Tensor:
    """Mark the failed rollouts, except those that failed before the policy could be at fault."""
    failed = [rollout.score.error is not None and bool(rollout.turns) for rollout in rollouts]
    return _by_group(failed, config).bool()


def _by_group(values: Sequence[float], config: PolicyGradientConfig) -> Tensor:
    return torch.tensor(values, dtype=torch.float64).view(-1, config.num_generations_per_prompt)
