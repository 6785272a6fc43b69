"""These tests run `nemo-rl ppo` on tiny models."""

import shutil
from statistics import fmean

import pytest

from fixtures import tiny
from nemo_rl.cli import main
from nemo_rl.rollouts.buffer import RolloutBuffer
from tests.functional.command import metrics
from tests.functional.documented import IN_PPO, assert_documented_metrics_are_logged
from tests.functional.jobs import APART, write_two_turn_environment
from tests.functional.launching import (
    IN_PROCESS,
    TWO_WORKERS,
    call_main,
    cli,
    ppo,
)
from tests.functional.outputs import assert_each_token_has_both_logprobs, assert_same_state, samples
from tests.ppo_oracle import PlainPPO, write_ppo_config
from tests.reward_models import hf_classifier, save_reward_model

OWN_LAYOUTS = TWO_WORKERS, "value.dtensor_cfg.tensor_parallel_size=2"
LORA = "policy.dtensor_cfg.lora_cfg.enabled=true"


@pytest.fixture
def config(tmp_path, model_folder):
    return write_ppo_config(tmp_path, model_folder)


def for_ppo(overrides):
    return [override.replace("grpo.", "ppo.") for override in overrides]


def test_conversations_follow_plain_transformers(tmp_path, model_folder, config, monkeypatch):
    """Two thirds of the prompts have two turns. The critic is a reward model of another family."""
    critic = save_reward_model(tmp_path / "critic", "qwen3")
    taken, take = [], RolloutBuffer.take
    monkeypatch.setattr(RolloutBuffer, "take", lambda *it: taken.append(take(*it)) or taken[-1])
    ppo(
        config,
        IN_PROCESS,
        *for_ppo(write_two_turn_environment(tmp_path)),
        "ppo={max_num_steps: 3, policy_training_start_step: 1}",
        "ppo.adv_estimator={gae_gamma: 0.9, gae_lambda: 0.8}",
        "loss_fn={use_kl_in_reward: true, reference_policy_kl_penalty: 0.3}",
        "loss_fn.reference_policy_kl_type=k1",
        "policy.train_global_batch_size=4",
        "policy.optimizer={name: torch.optim.SGD, kwargs: {lr: 0.1}}",
        f"value={{model_name: {critic}, train_global_batch_size: 8}}",
        "value.optimizer={name: torch.optim.SGD, kwargs: {lr: 0.05}}",
    )
    models = tiny.hf_model(model_folder), tiny.hf_model(model_folder), hf_classifier(critic)
    plain = PlainPPO(*models, rates=(0.1, 0.05), gamma=0.9, lam=0.8, kl_penalty=0.3)
    log = metrics(tmp_path)
    for step, groups in enumerate(taken, 1):
        assert {len(rollout.turns) for rollout in groups.rollouts} == {1, 2}
        expected = plain.step(groups.rollouts, epochs=2, trains_policy=step > 1)
        logged = {name: log[step][name] for name in expected}
        assert logged == pytest.approx(expected, rel=1e-3, abs=1e-5)
        assert_each_token_has_both_logprobs(tmp_path, step)
    assert_documented_metrics_are_logged(IN_PPO, log[3])
    assert len(taken) == 3 and abs(log[3]["train/kl_penalty"]) > 0.01
    assert log[3]["train/vf_clipfrac"] > 0 and log[3]["train/probs_ratio_clamped_rate"] > 0


@pytest.mark.slow
@pytest.mark.parametrize(("changes", "mark"), [((), 0.8), ((LORA,), 0.5)])
def test_it_learns_and_its_checkpoint_is_exported_and_evaluated(tmp_path, config, changes, mark):
    """Under LoRA the head is frozen, and no algorithm takes this model much past 0.6."""
    held_out = "data.train.split_validation_size=0.25"
    steps = "ppo={max_num_steps: 16, val_at_end: true, num_generations_per_prompt: 2}"
    done = ppo(config, IN_PROCESS, steps, held_out, "policy.train_global_batch_size=16", *changes)
    log = metrics(tmp_path)
    assert log[1]["train/reward"] < 0.4 and log[16]["train/reward"] > mark
    assert log[16]["validation/accuracy"] > mark - 0.1 and "value loss" in done.stdout
    values, returns = (
        fmean(log[step][f"train/{name}_mean"] for step in (14, 15, 16))
        for name in ("values", "returns")
    )
    assert values == pytest.approx(returns, abs=0.15) and values > mark - 0.2

    call_main(main, "export", "results/step_16", "exported", cwd=tmp_path)
    assert tiny.hf_model(tmp_path / "exported").config.architectures == ["LlamaForCausalLM"]
    saved = "--config", "results/step_16/config.yaml", IN_PROCESS
    assert "pass@1" in cli("eval", *saved, "policy.model_name=exported", cwd=tmp_path).stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout", [(IN_PROCESS,), (IN_PROCESS, LORA), OWN_LAYOUTS], ids=["plain", "lora", "ray"]
)
def test_a_run_in_three_parts_equals_an_unbroken_one(config, tmp_path, layout):
    """The first part ends within the critic's warm-up, and the second after it."""
    schedule = "{name: torch.optim.lr_scheduler.ExponentialLR, kwargs: {gamma: 0.5}}"
    settings = f"policy.scheduler={schedule}", f"value.scheduler={schedule}"
    job = config, *layout, *settings, "ppo={policy_training_start_step: 2, max_num_steps: 5}"
    ppo(*job, "checkpointing={checkpoint_dir: unbroken, async_save: false}")
    for steps in (1, 3, 5):
        ppo(*job, f"ppo.max_num_steps={steps}")

    unbroken, *parts = (metrics(tmp_path, experiment) for experiment in (1, 2, 3, 4))
    assert [list(part) for part in parts] == [[1], [2, 3], [4, 5]]
    assert [line["train/lr"] / 3e-3 for line in unbroken.values()] == [0, 0, 1, 0.5, 0.25]
    assert unbroken[3]["train/value_lr"] == 3e-3 / 4
    assert unbroken[2]["train/kl_penalty"] < 1e-9 and unbroken[3]["train/kl_penalty"] > 0.01
    for experiment, part in enumerate(parts, 2):
        for step, line in part.items():
            names = [name for name in line if name.startswith("train/")]
            assert [line[name] for name in names] == [unbroken[step][name] for name in names]
            assert samples(tmp_path, step, experiment) == samples(tmp_path, step, 1)
    for model in ("policy", "value"):
        assert_same_state(tmp_path / "results/step_5", tmp_path / "unbroken/step_5", model)


@pytest.mark.slow
def test_a_resume_refuses_another_critic_or_a_damaged_one(tmp_path, config):
    ppo(config, IN_PROCESS, "ppo.max_num_steps=1")
    other = tiny.save_model(tmp_path / "other", seed=1)
    for change, message in (
        (f"value.model_name={other}", "another value.model_name"),
        ("value.dtensor_cfg.lora_cfg.enabled=true", "other adapters"),
        ("value.optimizer.name=torch.optim.Adam", "the state of torch.optim.AdamW"),
    ):
        allowed = "checkpointing.resume_with_changes=true"
        assert message in ppo(config, IN_PROCESS, allowed, change, status=2).stderr
    shutil.rmtree(tmp_path / "results/step_1/value/weights")
    assert "value/weights" in ppo(config, IN_PROCESS, status=2).stderr


def test_the_warm_up_notices_a_generator_that_disagrees(config):
    warm_up = "ppo.policy_training_start_step=9"
    done = ppo(config, IN_PROCESS, warm_up, mismatch="sampling", status=1)
    assert "past ppo.max_gen_kl_error" in done.stderr


def test_preview_plan_and_audit_read_its_config(tmp_path, config):
    words = "--config", config, IN_PROCESS
    assert "say 0" in cli("preview", *words, cwd=tmp_path).stdout
    assert "the value" in cli("plan", *words, cwd=tmp_path).stdout
    assert "scored by python" in cli("audit", *words, cwd=tmp_path, status=1).stdout


@pytest.mark.slow
def test_asynchronous_rollouts_learn_after_a_warm_up(tmp_path, config):
    sizes = "ppo={num_generations_per_prompt: 4, max_num_steps: 16, policy_training_start_step: 2}"
    ppo(
        config,
        *for_ppo(APART),
        sizes,
        "ppo.async_ppo.enabled=true",
        "policy.generation.backend=transformers",
    )
    log = metrics(tmp_path)
    assert log[16]["train/max_trajectory_age"] == 1
    assert log[1]["train/reward"] < 0.4 and log[16]["train/reward"] > 0.7
