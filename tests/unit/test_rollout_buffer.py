"""The rewards that a step's groups are given, for rollouts written by hand."""

from types import SimpleNamespace

import numpy as np
import pytest

from nemo_rl.config.load import load_config
from nemo_rl.environments.types import Score
from nemo_rl.errors import RunStopped, UserError
from nemo_rl.generation.engine import Response
from nemo_rl.rollouts.buffer import RolloutBuffer
from nemo_rl.rollouts.types import Rollout, Turn
from nemo_rl.tracking.timer import Timer

SHAPING = (
    "grpo.reward_shaping={enabled: true, overlong_buffer_length: 10}",
    "policy={max_total_sequence_length: 100, generation: {max_new_tokens: 20}}",
)


def rollout(*replies, given=5, reward=0.0, error=None, truncated=False, unscored=False):
    """`replies` are lengths, and `given` is the prompt's."""
    prompt = SimpleNamespace(tokens=np.zeros(given), images=(), env_name="python", where="row 1")
    turns = []
    for length in replies:
        observed, parent = (np.zeros(0), len(turns) - 1) if turns else (prompt.tokens, None)
        reply = Response(np.zeros(length), np.zeros(length), False)
        turns.append(Turn(observed, reply, parent=parent))
    return Rollout(prompt, turns, "", Score(reward, error, unscored=unscored), truncated, 0)


@pytest.fixture
def rewards(config_file):
    def of_one_group(group, *overrides):
        config = load_config(
            config_file,
            [
                f"grpo={{num_prompts_per_step: 1, num_generations_per_prompt: {len(group)}}}",
                f"policy.train_global_batch_size={len(group)}",
                *overrides,
            ],
        )
        started = SimpleNamespace(wait=lambda _: group)
        generator = SimpleNamespace(weights_version=0)
        collector = SimpleNamespace(generator=generator, start=lambda _: started)
        buffer = RolloutBuffer(config, collector, SimpleNamespace(draw=list), lambda: 0)
        return buffer.take(1, Timer()).rewards[0].tolist()

    return of_one_group


@pytest.mark.parametrize("turns", [1, 4])
def test_a_single_reply_is_penalised_however_many_turns_others_may_take(rewards, turns):
    group = [rollout(10), rollout(15), rollout(20), rollout(10, given=88)]
    assert rewards(group, *SHAPING, f"grpo.max_rollout_turns={turns}") == [0, -0.5, -1, -0.8]


def test_a_conversation_is_penalised_for_the_limit_that_it_comes_nearest(rewards):
    group = [rollout(10, 10, 10), rollout(20, 1), rollout(1, 15), rollout(9, 9, given=80)]
    settings = (*SHAPING, "grpo.max_rollout_turns=3")
    assert rewards(group, *settings) == [0, -1, -0.5, -0.8]
    stated = "grpo.reward_shaping.max_response_length=30"
    assert rewards(group, *settings, stated) == [-1, -0.1, 0, 0]
    with pytest.raises(
        UserError, match=r"more than the 20 tokens that policy\.generation\.max_new"
    ):
        rewards(group, *settings, "grpo.reward_shaping.overlong_buffer_length=21")


def test_an_observation_that_does_not_fit_brings_the_whole_penalty(rewards):
    group = [rollout(9, 9, given=60), rollout(9, 9, given=60, truncated=True)]
    assert rewards(group, *SHAPING, "grpo.max_rollout_turns=3") == [0, -1]


def test_breaking_the_environment_does_not_escape_the_penalty_for_length(rewards):
    group = [rollout(2, error="crashed"), rollout(15), rollout(20), rollout(10, reward=1)]
    assert rewards(group, *SHAPING) == [-1, -0.5, -1, 1]


@pytest.mark.parametrize("group", [(0.3, 0.1 + 0.2), (0, 0.1 + 0.2 - 0.3), (0.7, np.float32(0.7))])
def test_dynamic_sampling_drops_a_group_whose_rewards_differ_by_rounding(rewards, group):
    with pytest.raises(RunStopped, match="gave 0 of the 1 groups"):
        rewards([rollout(1, reward=it) for it in group], "grpo.use_dynamic_sampling=true")


@pytest.mark.parametrize(
    "settings",
    [
        (),
        SHAPING,
        ("grpo.reward_shaping={enabled: true, stop_properly_penalty_coef: 0.5}",),
        ("grpo.reward_scaling={enabled: true, source_min: -2, target_min: -1}",),
    ],
)
def test_an_unscored_sample_gets_no_reward_and_changes_no_other(rewards, settings):
    group = [rollout(2, error="crashed"), rollout(15, reward=-1), rollout(20, truncated=True)]
    first, *others = rewards([rollout(20, truncated=True, unscored=True), *group], *settings)
    assert np.isnan(first) and others == rewards(group, *settings)


@pytest.mark.parametrize("scores", [(1, 1, None), (1, None, None), (None, None, None)])
def test_dynamic_sampling_does_not_take_an_unscored_sample_for_a_difference(rewards, scores):
    group = [rollout(1, reward=score or 0, unscored=score is None) for score in scores]
    with pytest.raises(RunStopped, match="gave 0 of the 1 groups"):
        rewards(group, "grpo.use_dynamic_sampling=true")
    kept = rewards([*group, rollout(1), rollout(1, reward=2)], "grpo.use_dynamic_sampling=true")
    assert kept[-2:] == [0, 2]
