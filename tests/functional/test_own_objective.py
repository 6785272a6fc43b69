"""These tests run GRPO with a user's loss and advantages, an entropy bonus and REINFORCE++."""

import math
from statistics import fmean

import pytest

from tests.functional.command import ROOT, metrics
from tests.functional.documented import WITH_AN_OWN_LOSS, documented_metrics, matches
from tests.functional.jobs import write_two_turn_environment
from tests.functional.launching import IN_PROCESS, TWO_WORKERS, grpo, in_process_and_on_ray, slow
from tests.functional.outputs import samples

STEPS = 10
EXAMPLE = ROOT / "examples/own_loss.py"
OWN = """import torch
from helper import LATE

def likelihood(logprobs):
    return -logprobs

def fails_late(logprobs, tokens):
    assert tokens.max() < LATE, "planted"
    return -logprobs

def by_term(reward_terms, lengths):
    return reward_terms["said"].nan_to_num(-1) * lengths

def plain(logprobs, rewards):
    return -rewards * logprobs
"""


@pytest.fixture
def own_file(tmp_path):
    """The run starts in `tmp_path`, from which a relative path must reach the workers too."""
    (tmp_path / "code").mkdir()
    (tmp_path / "code/own.py").write_text(OWN)
    (tmp_path / "code/helper.py").write_text("LATE = 8")
    return "code/own.py"


def assert_reward_rises(folder):
    log = metrics(folder)
    assert log[1]["train/reward"] < 0.4 and log[STEPS]["train/reward"] > 0.7
    return log


@in_process_and_on_ray(TWO_WORKERS)
def test_the_example_learns(config_file, tmp_path, layout):
    own = f"loss_fn.path={EXAMPLE}:soft_clip", f"grpo.adv_estimator.path={EXAMPLE}:scaled_by_step"
    steps = f"grpo.max_num_steps={STEPS}", "policy.train_global_batch_size=8"
    grpo(config_file, *layout, *own, *steps, "loss_fn.kwargs.sharpness=2")
    first = assert_reward_rises(tmp_path)[1]
    assert 0.5 < first["train/loss_fn/gradient_kept"] < 1, "the second update is off policy"
    assert first["train/entropy"] == pytest.approx(first["train/approx_entropy"], rel=0.2)
    assert fmean(sample["advantage"] ** 2 for sample in samples(tmp_path, 1)) == pytest.approx(
        1, rel=1e-3
    )
    documented = [name for name in documented_metrics() if matches(name, WITH_AN_OWN_LOSS)]
    assert len(documented) == 2 and all(
        any(matches(key, [it]) for key in first) for it in documented
    )


@pytest.mark.parametrize(
    "overrides",
    [
        slow((), id="baseline"),
        pytest.param(
            (
                "grpo={num_generations_per_prompt: 1, num_prompts_per_step: 12}",
                "policy.train_global_batch_size=12",
                "grpo.adv_estimator.minus_baseline=false",
                "loss_fn={use_kl_in_reward: true, reference_policy_kl_type: k1}",
            ),
            id="one sample and the KL in the reward",
        ),
    ],
)
def test_reinforce_plus_plus_learns(config_file, tmp_path, overrides):
    estimator = "grpo.adv_estimator.name=reinforce_plus_plus"
    grpo(config_file, IN_PROCESS, estimator, f"grpo.max_num_steps={STEPS}", *overrides)
    assert assert_reward_rises(tmp_path)[STEPS]["train/kl_penalty"] > 0
    weighted = [it["advantage"] * it["response_tokens"] for it in samples(tmp_path, 2)]
    assert any(weighted) and sum(weighted) == pytest.approx(0, abs=1e-4)


@pytest.mark.parametrize(
    ("setting", "sign"),
    [("loss_fn.entropy_coef=1", 1), slow("loss_fn.path=code/own.py:likelihood", -1)],
)
def test_samples_with_no_advantage_are_trained_on(config_file, tmp_path, own_file, setting, sign):
    (tmp_path / "reward.py").write_text("def digits(prompt, response, answer): return 1")
    overlapped = "grpo={max_num_steps: 4, train_while_generating: true}"
    grpo(config_file, IN_PROCESS, overlapped, setting, "loss_fn.reference_policy_kl_penalty=0")
    log = metrics(tmp_path)
    assert log[1]["train/grad_norm"] > 0.01 and log[1]["train/advantages/max"] == 0
    assert "performance/waves" in log[1]
    assert math.copysign(1, -log[1]["train/loss"]) == sign
    if sign > 0:
        assert (
            log[4]["train/entropy"]
            > log[1]["train/entropy"]
            == pytest.approx(-log[1]["train/loss"])
        )


def test_a_loss_that_reads_rewards_waits_for_all_groups(config_file, tmp_path, own_file):
    overlapped = "grpo={max_num_steps: 1, train_while_generating: true}"
    done = grpo(config_file, IN_PROCESS, overlapped, f"loss_fn.path={own_file}:plain")
    assert "loss_fn.path reads rewards" in done.stderr
    assert "performance/waves" not in metrics(tmp_path)[1]


@pytest.mark.slow
def test_an_estimator_gets_the_terms_and_lengths_of_conversations(config_file, tmp_path, own_file):
    turns = write_two_turn_environment(tmp_path)
    estimator = f"grpo.adv_estimator.path={own_file}:by_term"
    grpo(config_file, IN_PROCESS, *turns, estimator, "grpo.max_num_steps=2")
    logged = samples(tmp_path, 1) + samples(tmp_path, 2)
    assert {sample["turns"] for sample in logged} == {1, 2}
    for sample in logged:
        assert sample["advantage"] == sample["response_tokens"] * (1 if sample["turns"] > 1 else -1)


@in_process_and_on_ray(TWO_WORKERS)
def test_an_exception_in_the_loss_stops_the_run_with_no_restart(config_file, own_file, layout):
    done = grpo(config_file, *layout, f"loss_fn.path={own_file}:fails_late", status=1)
    assert "loss_fn.path=code/own.py:fails_late raised AssertionError: planted" in done.stderr
    assert 'own.py", line 8' in done.stderr and "Restart" not in done.stderr


@pytest.mark.parametrize("key", ["loss_fn.path", "grpo.adv_estimator.path"])
def test_a_bad_path_is_found_before_the_model_is_read(config_file, key):
    bad = f"{key}=absent.py:function", "policy.model_name=/absent"
    assert f"{key}=absent.py:function" in grpo(config_file, IN_PROCESS, *bad, status=2).stderr
