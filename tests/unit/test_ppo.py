"""GAE and the critic's loss equal values worked by hand, and its settings follow the policy's."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from nemo_rl.algorithms.ppo import PPOObjective
from nemo_rl.batch.batch import Batch
from nemo_rl.config.load import load_config, to_yaml
from nemo_rl.config.ppo_sections import GAEConfig, ValueLossConfig
from nemo_rl.environments.types import Score
from nemo_rl.errors import UserError
from nemo_rl.generation.engine import Response
from nemo_rl.losses.gae import gae
from nemo_rl.losses.value import ValueLoss
from nemo_rl.models.heads import Scores
from nemo_rl.plan.planning import make_plan
from nemo_rl.rollouts.buffer import ScoredGroups
from nemo_rl.rollouts.reward_shaping import shaped_rewards
from nemo_rl.rollouts.types import Rollout, Turn
from nemo_rl.run.objective import load_loss
from tests.ppo_oracle import gae_by_loop, write_ppo_config

# The episodes have 3, 0 and 1 tokens.
REWARDS, LENGTHS = torch.tensor([1.0, 7.0, -2.0]), torch.tensor([3, 0, 1])
VALUES = torch.tensor([0.5, 0.25, 2.0, 1.0])


@pytest.fixture
def load(tmp_path, model_folder):
    path = write_ppo_config(tmp_path, model_folder)
    return lambda *overrides: load_config(path, overrides)


@pytest.mark.parametrize(
    ("settings", "advantages", "returns"),
    [
        # The one-step errors are -0.25, 1.75, -1 and -3.
        ({"gae_lambda": 0}, [-0.25, 1.75, -1, -3], [0.25, 2, 1, -2]),
        ({"gae_lambda": 1}, [0.5, 0.75, -1, -3], [1, 1, 1, -2]),
        ({"gae_lambda": 0.5}, [0.375, 1.25, -1, -3], [0.875, 1.5, 1, -2]),
        # With this discount they are -0.375, 0.75, -1 and -3.
        ({"gae_lambda": 0.5, "gae_gamma": 0.5}, [-0.25, 0.5, -1, -3], [0.25, 0.75, 1, -2]),
        ({"gae_lambda_policy": 0, "gae_lambda_value": 1}, [-0.25, 1.75, -1, -3], [1, 1, 1, -2]),
        # The first episode's lambda is 1 - 1 / (3 x 2 / 3).
        ({"gae_lambda": 1, "length_adaptive_alpha": 2 / 3}, [0.375, 1.25, -1, -3], [1, 1, 1, -2]),
    ],
)
def test_gae(settings, advantages, returns):
    estimates = gae(REWARDS, VALUES, LENGTHS, GAEConfig(**settings))
    assert estimates.advantages.tolist() == pytest.approx(advantages)
    assert estimates.returns.tolist() == pytest.approx(returns)


def test_a_penalty_counts_against_its_own_token_and_the_earlier_ones():
    penalties = torch.tensor([0.0, 0.5, 0.0, 1.0])
    returns = gae(REWARDS, VALUES, LENGTHS, GAEConfig(gae_lambda=1), penalties).returns
    assert returns.tolist() == [0.5, 0.5, 1, -3]


def test_long_episodes_get_what_a_loop_gives_them():
    random = torch.Generator().manual_seed(0)
    lengths = torch.tensor([1, 1025, 64, 2, 333])
    rewards, values = (torch.randn(int(size), generator=random) for size in (5, lengths.sum()))
    expected = []
    for reward, own in zip(rewards.tolist(), values.split(lengths.tolist()), strict=True):
        expected += gae_by_loop([0] * (len(own) - 1) + [reward], own.tolist(), 0.999, 0.99)
    actual = gae(rewards, values, lengths, GAEConfig(gae_gamma=0.999, gae_lambda=0.99)).advantages
    assert actual.tolist() == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize(
    ("cliprange", "squares", "gradient", "clipped"),
    [
        # The second value has passed its limit toward its return, and the third away from it.
        (0.25, 0.875**2 + 0.75**2 + 2**2, [-0.875, 0, -2, 0], 1),
        (None, 0.875**2 + 0.5**2 + 2**2, [-0.875, -0.5, -2, 0], 0),
    ],
)
def test_the_value_loss_and_its_gradient(cliprange, squares, gradient, clipped):
    batch = Batch.of([torch.ones(1)] * 2, [torch.ones(3), torch.ones(1)])
    batch = batch.with_columns("sample", excluded=torch.tensor([False, True]))
    returns = torch.tensor([1, 1, 1, math.nan])
    batch = batch.with_columns("target", old_values=torch.zeros(4), returns=returns)
    values = torch.tensor([0.125, 0.5, -1, 9], requires_grad=True)
    loss = ValueLoss(ValueLossConfig(scale=0.5, cliprange=cliprange))(Scores(values), batch)
    loss.total.backward()
    assert (loss.total.item(), loss.weight, loss.sums["clipped"]) == (squares / 4, 3, clipped)
    assert (2 * values.grad).tolist() == gradient


def rollout(*parents, score):
    """Each turn observes one token, and samples one whose id is the turn's number."""
    prompt = SimpleNamespace(tokens=np.zeros(1), images=(), env_name="python")
    turns = [
        Turn(np.array([9]), Response(np.array([number]), np.zeros(1, np.float32), False), None, up)
        for number, up in enumerate(parents)
    ]
    return Rollout(prompt, turns, "", score, False, 0)


def test_a_branched_episode_is_credited_in_the_order_of_its_turns(load):
    """The batch has turns 0 and 2 in one sample, and then turn 1. The critic gives only zeros."""
    config = load(
        "ppo.adv_estimator={gae_gamma: 0.5, gae_lambda: 1, normalize_advantages: false}",
        "loss_fn.reference_policy_kl_penalty=0",
    )
    unscored = Score(0.0, unscored=True)
    rollouts = [rollout(None, score=unscored), rollout(None, None, 0, score=Score(8.0))]
    rollouts.insert(1, rollout(score=unscored))
    critic = SimpleNamespace(predict=lambda batch, _: Scores(torch.zeros(batch.num_targets)))
    groups = ScoredGroups(range(3), rollouts, shaped_rewards(rollouts, config), [0] * 3)
    objective = PPOObjective(config, load_loss(config))
    batch, _ = objective.batch(SimpleNamespace(side_models={"value": critic}), groups)
    assert batch.tokens[batch.loss_mask].tolist() == [0, 0, 2, 1]
    assert batch["advantages"].tolist() == batch["returns"].tolist() == [0, 2, 8, 4]
    assert batch["excluded"].tolist() == [True, False, False]


def test_a_failure_that_is_alone_in_its_group_gets_the_steps_lowest_reward(load):
    scores = Score(-1.0), Score(0.0, "crashed"), Score(-3.0), Score(0.0, unscored=True)
    rewards = shaped_rewards([rollout(None, score=score) for score in scores], load())
    assert rewards.flatten().tolist()[:3] == [-1, -3, -3]


def test_the_critic_follows_the_policy_except_where_value_differs(load, tmp_path):
    shared = "policy={dtensor_cfg: {activation_checkpointing: true}, hf_config_overrides: {a: 1}}"
    config = load(shared, "policy.scheduler.name=torch.optim.lr_scheduler.LinearLR")
    critic = config.critic
    assert (critic.model_name, critic.layout) == (config.policy.model_name, config.policy.layout)
    assert (critic.hf_config_overrides, critic.scheduler) == ({"a": 1}, None)
    assert critic.optimizer.kwargs["lr"] == 3e-3

    own = "value={model_name: other, dtensor_cfg: {cpu_offload: true}, max_grad_norm: null}"
    config = load(shared, own)
    critic = config.critic
    assert critic.layout.cpu_offload and not critic.layout.activation_checkpointing
    assert (critic.hf_config_overrides, critic.max_grad_norm) == ({}, None)
    (tmp_path / "saved.yaml").write_text(to_yaml(config))
    assert load_config(tmp_path / "saved.yaml").critic == critic


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("value.train_global_batch_size=3", "value.train_global_batch_size=3 does not divide"),
        ("value.dtensor_cfg.lora_cfg={enabled: true, dropout: 0.1}", "dropout=0.1 would move"),
        ("value.sequence_packing.train_mb_tokens=8", "value: train_mb_tokens=8 cannot hold"),
        ("loss_fn.force_on_policy_ratio=true", "needs one update a step"),
        ("ppo.async_ppo.enabled=true", "ppo.async_ppo needs devices that only generate"),
        ("ppo.adv_estimator.gae_lambda=1.5", "less than or equal to 1"),
    ],
)
def test_a_bad_setting_is_refused(load, override, message):
    with pytest.raises(UserError, match=message):
        load(override)


def test_the_plan_counts_the_critics_weights_and_optimizer(load, config_file):
    """The critic has the policy's weights, and a head of 64."""
    alone = make_plan(load_config(config_file)).phases["training"]
    both = make_plan(load()).phases["training"]
    assert both.weights == 2 * alone.weights + 4 * 64
    assert both.optimizer == 2 * alone.optimizer + 8 * 64
