"""REINFORCE++ matches values worked out by hand, and a user's estimator is checked."""

import math
import re
from pathlib import Path

import pytest
import torch

from nemo_rl.batch.batch import Batch
from nemo_rl.config.grpo_sections import GRPOConfig, LossConfig
from nemo_rl.config.load import load_config
from nemo_rl.errors import RunStopped, UserError
from nemo_rl.losses.advantages import Outcomes, group_advantages, reinforce_plus_plus
from nemo_rl.losses.grpo import kl_estimate
from nemo_rl.losses.user_advantages import UserEstimator
from nemo_rl.losses.user_loss import UserLoss

NAN = math.nan
REINFORCE = "grpo.adv_estimator.name=reinforce_plus_plus"


def outcomes_of(rewards, lengths):
    lengths = torch.tensor(lengths)
    return Outcomes(torch.tensor(rewards, dtype=torch.float64), lengths, lengths > 2, {})


def reinforced(rewards, lengths, minus_baseline, penalties=None, excluded=None, **settings):
    outcomes = outcomes_of(rewards, lengths)
    replies = [torch.zeros(length) for length in outcomes.lengths.flatten() if length]
    batch = Batch.of([torch.zeros(1)] * len(replies), replies)
    if excluded:
        batch = batch.with_columns("sample", excluded=torch.tensor(excluded))
    config = GRPOConfig(adv_estimator={"minus_baseline": minus_baseline}, **settings)
    found = reinforce_plus_plus(outcomes, batch, config, penalties and torch.tensor(penalties))
    return found.per_target.tolist(), found.per_rollout.flatten().tolist()


def test_rewards_are_whitened_over_tokens_and_not_over_samples():
    """The tokens have 4, 0, 0 and 0, whose mean is 1 and whose variance is 3."""
    per_target, per_rollout = reinforced([[4], [0]], [[1], [3]], minus_baseline=False)
    root = math.sqrt(3)
    assert per_target == pytest.approx([root] + [-1 / root] * 3)
    assert per_rollout == pytest.approx([root, -1 / root])


def test_the_baseline_is_the_mean_of_the_whole_group():
    """Less their baselines, the tokens have 1, -1, 2 and -2, whose variance is 2.5."""
    per_target, _ = reinforced([[2, 0], [14, 10]], [[1, 1], [1, 1]], minus_baseline=True)
    assert per_target == pytest.approx([value / math.sqrt(2.5) for value in (1, -1, 2, -2)])


def test_a_token_pays_its_own_kl_penalty_and_the_later_ones_of_its_sample():
    """The returns are 3 - 3, 3 - 2, 3 - 2 and 1 + 1, whose mean is 1 and variance 0.5."""
    found = reinforced([[3, 1]], [[3, 1]], minus_baseline=False, penalties=[1.0, 0, 2, -1])
    root = math.sqrt(2)
    assert found == (pytest.approx([-root, 0, 0, root]), pytest.approx([-root / 3, root]))


@pytest.mark.parametrize(("kind", "value"), [("k1", 2), ("k2", 2), ("k3", math.exp(-2) + 1)])
def test_the_penalty_uses_the_configured_estimator(kind, value):
    config = LossConfig(reference_policy_kl_type=kind)
    found = kl_estimate(torch.tensor([-1.0, -1]), torch.tensor([-3.0, -math.inf]), config)
    assert found.tolist() == pytest.approx([value, 10])


def test_samples_that_are_left_out_are_not_whitened_with_the_rest():
    rewards, lengths = [[1, 0, NAN, NAN, 9]], [[1, 1, 0, 2, 1]]
    found = reinforced(rewards, lengths, True, excluded=[False, False, True, True])
    assert found == (pytest.approx([1, -1, 0, 0, 0]), pytest.approx([1, -1, 0, 0, 0]))
    assert reinforced([[NAN, NAN]], [[1, 1]], True) == ([0, 0], [0, 0])


@pytest.mark.parametrize("minus_baseline", [False, True])
def test_equal_rewards_give_no_advantage(minus_baseline):
    per_target, _ = reinforced([[0.35] * 7], [[3] * 7], minus_baseline)
    assert per_target == pytest.approx([0] * 21, abs=1e-10)


def test_the_bounds_on_advantages_hold_for_every_estimator():
    assert reinforced([[4], [0]], [[1], [3]], False, advantage_clip_high=1)[0][0] == 1
    own = estimator_of(lambda rewards: rewards, advantage_clip_low=-1)
    assert own(outcomes_of([[-5, 5]], [[1, 1]])).per_target.tolist() == [-1, 5]


def test_the_estimators_section_overrides_the_grpo_sections_switches():
    off = {"normalize_rewards": False, "use_leave_one_out_baseline": False}
    rewards = torch.tensor([[3.0, 0, 0]])
    assert group_advantages(rewards, GRPOConfig(adv_estimator=off)).tolist() == [[2, -1, -1]]


def estimator_of(function, **settings):
    return UserEstimator.of("mine", function, {}, GRPOConfig(**settings), ["style"])


def test_a_users_advantages_reach_the_tokens_of_their_samples():
    def shorter_is_better(rewards, lengths, truncated):
        return rewards.mul_(6) / lengths - truncated.float()

    outcomes = outcomes_of([[1, NAN], [2, 3]], [[2, 1], [1, 3]])
    found = estimator_of(shorter_is_better)(outcomes)
    assert found.per_target.tolist() == [3, 3, 0, 12, 5, 5, 5]
    assert found.per_rollout.tolist() == [[3, 0], [12, 5]]
    assert outcomes.rewards[0, 0] == 1, "the log must not see what the function did to its input"


def test_a_user_may_give_each_token_its_own_advantage():
    def discounted(rewards, lengths):
        tokens_left = lengths[..., None] - 1 - torch.arange(lengths.max())
        return (rewards[..., None] * 0.5**tokens_left).where(tokens_left >= 0, NAN)

    found = estimator_of(discounted)(outcomes_of([[4, NAN], [1, 12]], [[2, 1], [1, 3]]))
    assert found.per_target.tolist() == [2, 4, 0, 1, 3, 6, 12]
    assert found.per_rollout.tolist() == [[3, 0], [1, 7]]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda rewards: rewards.flatten(), r"shape \[512\]; return a tensor of shape \[32, 16\]"),
        (lambda rewards: rewards.tolist(), "type list"),
        (lambda reward: reward, "did you mean rewards"),
        (lambda reward_terms: reward_terms["stile"], "KeyError: 'stile'"),
    ],
)
def test_a_faulty_estimator_is_refused_by_its_trial(function, message):
    with pytest.raises(UserError, match=f"mine .*{message}"):
        estimator_of(function)


@pytest.mark.parametrize(("rewards", "hint"), [([[1, 1]], "epsilon"), ([[1, NAN]], "nanmean")])
def test_a_nan_advantage_stops_the_run(rewards, hint):
    own = estimator_of(lambda rewards: (rewards - rewards.mean()) / rewards.std())
    with pytest.raises(RunStopped, match=f"mine returned nan for a scored sample.*{hint}"):
        own(outcomes_of(rewards, [[1, 1]]))


ALONE = ("grpo.num_generations_per_prompt=1", "policy.train_global_batch_size=4")
NO_BASELINE = (REINFORCE, "grpo.adv_estimator.minus_baseline=false")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ((REINFORCE, "grpo.adv_estimator.path=a.py:b"), "each choose an estimator"),
        (("grpo.adv_estimator.kwargs={a: 1}",), "set path="),
        (("loss_fn.kwargs={a: 1}",), "set path="),
        (("loss_fn={path: 'a.py:b', use_cispo: true}",), "which path replaces"),
        (("loss_fn.use_kl_in_reward=true",), "reinforce_plus_plus"),
        ((REINFORCE, *ALONE), "nothing to be compared with"),
        ((*NO_BASELINE, *ALONE, "grpo.use_dynamic_sampling=true"), "nothing to be compared with"),
    ],
)
def test_settings_that_contradict_each_other_are_refused(config_file, overrides, message):
    with pytest.raises(UserError, match=message):
        load_config(config_file, overrides)


def test_keys_that_the_chosen_objective_does_not_read_are_named(config_file):
    overrides = "grpo.normalize_rewards=false", "loss_fn={path: 'a.py:b', ratio_clip_max: 0.3}"
    config = load_config(config_file, [*NO_BASELINE, *overrides])
    assert config.idle_keys == ["loss_fn.ratio_clip_max", "grpo.normalize_rewards"]


def test_the_guides_functions_pass_their_trials():
    page = (Path(__file__).parents[2] / "docs/guides/own-loss.md").read_text()
    functions = {}
    exec("\n".join(re.findall(r"(?s)```python\n(.*?)```", page)), functions)
    for name in ("clipped", "whole_sample"):
        assert not UserLoss.of(name, functions[name], {}, ["advantages"]).metrics
    outcomes = outcomes_of([[1, 3, NAN]], [[2, 1, 1]])
    assert estimator_of(functions["above_the_median"])(outcomes).per_target.tolist() == [0, 0, 2, 0]
    found = estimator_of(functions["discounted"])(outcomes).per_target
    assert found.tolist() == pytest.approx([-0.99, -1, 1, 0])
