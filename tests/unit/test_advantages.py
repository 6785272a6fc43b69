"""Advantages match values worked out by hand, and stay bounded."""

import numpy as np
import pytest
import torch

from nemo_rl.config.grpo_sections import GRPOConfig
from nemo_rl.losses.advantages import group_advantages


def advantages(rewards, **settings):
    rewards = torch.tensor([rewards], dtype=torch.float64)
    return group_advantages(rewards, GRPOConfig(**settings))[0].tolist()


@pytest.mark.parametrize(
    ("rewards", "settings", "first", "last"),
    [
        ([1, 0, 0, 0], {}, 1.0, -0.5773),
        ([1, 0, 0, 0], {"use_leave_one_out_baseline": False}, 1.5, -0.5),
        ([1, 1] + [0] * 14, {}, 3.6148, -0.3789),
        ([1, 0, 0, 0], {"normalize_rewards": False}, 1.0, -1 / 3),
        ([1, 0], {}, 1.0, -1.0),
        ([1, 1] + [0] * 14, {"advantage_clip_high": 2, "advantage_clip_low": -0.1}, 2.0, -0.1),
    ],
)
def test_advantages_match_values_worked_by_hand(rewards, settings, first, last):
    computed = advantages(rewards, **settings)
    assert (computed[0], computed[-1]) == pytest.approx((first, last), abs=1e-4)


@pytest.mark.parametrize("value", [0.35, 0.1, 1 / 3, 1e6 + 0.1])
@pytest.mark.parametrize("leave_one_out", [True, False])
def test_equal_rewards_give_exactly_zero(value, leave_one_out):
    for size in (2, 7, 8):
        assert advantages([value] * size, use_leave_one_out_baseline=leave_one_out) == [0] * size


def test_a_sample_whose_peers_are_equal_is_not_divided():
    assert advantages([0] + [0.35] * 7)[0] == pytest.approx(-0.35)


@pytest.mark.parametrize(
    "peers",
    [[0.1 + 0.2, 0.3, 0.3], [0.1 + 0.2 - 0.3, 0, 0], [np.float32(0.1) + np.float32(0.6), 0.7, 0.7]],
)
def test_nor_is_one_whose_peers_differ_by_rounding(peers):
    """Turns are summed, and a reward may have been computed in float32."""
    assert advantages([1, *peers])[0] == pytest.approx(1 - peers[-1])


def test_differences_that_could_be_rounding_keep_their_baseline():
    rewards = [1e7 + it for it in (1, 0, 0, 0)]
    assert advantages(rewards) == pytest.approx([1, -1 / 3, -1 / 3, -1 / 3])


@pytest.mark.parametrize(
    ("settings", "last"),
    [
        ({}, -4),
        ({"advantage_clip_low": -10}, -10),
        ({"advantage_clip_low": -100}, -26.846),
        ({"advantage_clip_high": 100}, -4),
        ({"use_leave_one_out_baseline": False}, -1.4972),
    ],
)
def test_nearly_equal_peers_give_a_bounded_advantage_unless_that_side_is_clipped(settings, last):
    assert advantages([0.89, 0.95, 0.95, 0], **settings)[-1] == pytest.approx(last, abs=1e-3)


def test_the_bound_grows_with_the_group_and_needs_no_warning(caplog):
    """One wrong reply is one token into a buffer of 256."""
    rewards = [1, -1 - 1 / 256] + [-1] * 14
    assert advantages(rewards)[0] == 8 and not caplog.text
    assert advantages(rewards, advantage_clip_low=-20)[0] == 8
    assert advantages(rewards, advantage_clip_high=5000)[0] == pytest.approx(1981, rel=1e-3)


def test_only_normalized_advantages_are_bounded():
    assert advantages([100, 0, 0, 0])[0] == 4
    assert advantages([100, 0, 0, 0], normalize_rewards=False)[0] == 100


@pytest.mark.parametrize("leave_one_out", [True, False])
def test_the_bound_leaves_every_group_of_zeros_and_ones_as_it_is(leave_one_out):
    settings = {"use_leave_one_out_baseline": leave_one_out}
    unbounded = GRPOConfig(**settings, advantage_clip_low=-1e30, advantage_clip_high=1e30)
    for size in range(2, 65):
        every_count = torch.ones(size + 1, size).tril(-1)
        bounded = group_advantages(every_count, GRPOConfig(**settings))
        assert torch.equal(bounded, group_advantages(every_count, unbounded))
        assert bounded.abs().max() < size**0.5


@pytest.mark.parametrize("clip", [{"advantage_clip_low": 5}, {"advantage_clip_high": -5}])
def test_a_clip_that_gives_every_sample_the_same_sign_is_refused(clip):
    with pytest.raises(ValueError, match="every sample"):
        GRPOConfig(**clip)


def test_groups_do_not_see_each_other():
    rewards = torch.rand(5, 6, generator=torch.Generator().manual_seed(0))
    together = group_advantages(rewards, GRPOConfig())
    assert together.tolist() == [advantages(group) for group in rewards.tolist()]


@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize("leave_one_out", [True, False])
def test_an_unscored_sample_is_as_if_it_were_not_in_its_group(normalize, leave_one_out):
    settings = {"normalize_rewards": normalize, "use_leave_one_out_baseline": leave_one_out}
    random = np.random.default_rng(0)
    for _ in range(100):
        rewards = random.choice([np.nan, np.nan, -2, 0, 1, 1.001], size=6)
        is_scored = ~np.isnan(rewards)
        expected = np.zeros(6)
        if is_scored.sum() > 1:
            expected[is_scored] = advantages(rewards[is_scored].tolist(), **settings)
        assert advantages(rewards.tolist(), **settings) == pytest.approx(expected.tolist())
