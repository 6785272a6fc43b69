"""Rewards are scaled and shaped as documented."""

import pytest
import torch

from nemo_rl.config.policy_gradient import RewardScalingConfig, RewardShapingConfig
from nemo_rl.rollouts.reward_shaping import scaled, shaped, with_failures_last


def test_scaling_clips_to_the_source_range_and_maps_it_to_the_target():
    config = RewardScalingConfig(enabled=True, source_min=1, source_max=5, target_min=-1)
    rewards = torch.tensor([0.0, 1, 2, 5, 9])
    assert scaled(rewards, config).tolist() == [-1, -1, -0.5, 1, 1]
    assert scaled(rewards, config.model_copy(update={"enabled": False})).tolist() == [0, 1, 2, 5, 9]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"enabled": True}, [1, 1, 0.5, -1, -1.5]),
        ({"enabled": True, "stop_properly_penalty_coef": 0.25}, [1, 1, 1, 0.25, 1]),
        ({"enabled": True, "stop_properly_penalty_coef": 0}, [1, 1, 1, 0, 1]),
        ({"enabled": False}, [1] * 5),
    ],
)
def test_shaping_lowers_the_reward_of_long_or_truncated_responses(settings, expected):
    config = RewardShapingConfig(overlong_buffer_length=4, overlong_buffer_penalty=2, **settings)
    lengths = torch.tensor([1, 6, 7, 10, 11])
    assert shaped(torch.ones(5), lengths, lengths == 10, config, 10).tolist() == expected


@pytest.mark.parametrize("coef", [0, 0.3, 1])
def test_truncation_never_raises_a_reward(coef):
    config = RewardShapingConfig(enabled=True, stop_properly_penalty_coef=coef)
    rewards, lengths = torch.linspace(-1, 1, 101), torch.full((101,), 10)
    penalized = shaped(rewards, lengths, lengths == 10, config, 10)
    torch.testing.assert_close(penalized, rewards - (1 - coef) * rewards.abs())
    assert torch.equal(penalized[rewards >= 0], rewards[rewards >= 0] * coef)
    assert torch.equal(shaped(rewards, lengths, lengths != 10, config, 10), rewards)


def test_a_failed_sample_never_does_better_than_one_that_was_judged():
    rewards = torch.tensor([[-0.5, 0, 1], [0.5, 0, 1]])
    failed = torch.tensor([[False, True, False]] * 2)
    assert with_failures_last(rewards, failed).tolist() == [[-0.5, -0.5, 1], [0.5, 0, 1]]
