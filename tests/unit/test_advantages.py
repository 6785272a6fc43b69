import numpy as np
import pytest
import torch

from nemo_rl.algorithms.advantages import group_advantages
from nemo_rl.config.grpo import GRPOConfig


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
    """G6."""
    for size in (2, 7, 8):
        assert advantages([value] * size, use_leave_one_out_baseline=leave_one_out) == [0] * size


def test_a_sample_whose_peers_are_equal_is_not_divided():
    """G6."""
    assert advantages([0] + [0.35] * 7)[0] == pytest.approx(-0.35)


@pytest.mark.parametrize(
    "peers",
    [[0.1 + 0.2, 0.3, 0.3], [0.1 + 0.2 - 0.3, 0, 0], [np.float32(0.1) + np.float32(0.6), 0.7, 0.7]],
)
def test_nor_is_one_whose_peers_differ_by_rounding(peers):
    """G6. Turns are summed, and a reward may have been computed in float32."""
    assert advantages([1, *peers])[0] == pytest.approx(1 - peers[-1])


def test_differences_that_could_be_rounding_keep_their_baseline():
    rewards = [1e7 + it for it in (1, 0, 0, 0)]
    assert advantages(rewards) == pytest.approx([1, -1 / 3, -1 / 3, -1 / 3])


@pytest.mark.parametrize(
    ("settings", "largest"),
    [({}, 1981), ({"use_leave_one_out_baseline": False}, 3.75), ({"advantage_clip_high": 5}, 5)],
)
def test_nearly_equal_peers_bring_a_warning_unless_its_advice_is_taken(caplog, settings, largest):
    """One wrong reply is one token into a buffer of 256."""
    computed = advantages([1, -1 - 1 / 256] + [-1] * 14, **settings)
    assert computed[0] == pytest.approx(largest, rel=1e-3)
    assert ("An advantage of 1981" in caplog.text) == (not settings)


def test_groups_do_not_see_each_other():
    rewards = torch.rand(5, 6, generator=torch.Generator().manual_seed(0))
    together = group_advantages(rewards, GRPOConfig())
    assert together.tolist() == [advantages(group) for group in rewards.tolist()]
