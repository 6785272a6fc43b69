"""Training on finished groups while the others generate changes a run only by rounding."""

import time
from functools import wraps

import numpy as np
import pytest
import torch

from fixtures import tiny
from nemo_rl.generation.transformers.engine import TransformersEngine
from nemo_rl.policy.worker_group import Policy
from tests.functional.command import metrics
from tests.functional.jobs import write_two_turn_environment
from tests.functional.launching import IN_PROCESS, WITH_FAULTS, grpo, slow
from tests.functional.outputs import assert_same_state, samples, saved_tensors, untimed_lines

STEPS = 2
ON, OFF = "grpo.train_while_generating=true", "grpo.train_while_generating=false"
# Replies end at varying lengths, and the gradient is clipped. SGD keeps its scale, unlike Adam.
JOB = (
    f"grpo={{max_num_steps: {STEPS}, num_prompts_per_step: 8}}",
    "policy={train_global_batch_size: 32, max_total_sequence_length: 48, max_grad_norm: 0.1}",
    "policy.train_micro_batch_size=1",
    "policy.generation={max_new_tokens: 20, stop_token_ids: [2, 14, 15, 16, 17, 18]}",
    "policy.optimizer={_override_: true, name: torch.optim.SGD, kwargs: {lr: 0.1, momentum: 0.9}}",
)
# Each call sleeps for a time that no seed decides. Some samples fail, and some are unscored.
UNEVEN_REWARD = """import random, time
def digits(prompt, response, answer):
    time.sleep(random.SystemRandom().random() ** 4 / 50)
    if len(response) == 3:
        raise ValueError("planted")
    return None if len(response) == 5 else sum(map(ord, response)) % 7 - 3
"""


@pytest.fixture
def job(config_file):
    (config_file.parent / "reward.py").write_text(UNEVEN_REWARD)
    reward = f"[{{path: '{config_file.parent}/reward.py:digits'}}]"
    scored = f"env={{_override_: true, uneven: {{rewards: {reward}, num_workers: 2}}}}"
    return (config_file, *JOB, scored, "data.default.env_name=uneven")


def make_the_engine_wait(monkeypatch):
    """The engine all but stops after its first groups, until the trainer has been given some."""
    events, collect, accumulate = [], TransformersEngine.collect, Policy.start_accumulating

    @wraps(collect)
    def slowed(engine, seconds):
        if "generated" in events and "trained" not in events:
            time.sleep(0.2)
        collected = collect(engine, 0)
        events.extend("generated" for _ in collected.groups)
        return collected

    def noted(*arguments):
        events.append("trained")
        return accumulate(*arguments)

    monkeypatch.setattr(TransformersEngine, "collect", slowed)
    monkeypatch.setattr(Policy, "start_accumulating", noted)
    return events


def assert_same_but_for_rounding(folder, split_steps=(1, 2)):
    """Compare the run in `in_turn`, which was the first, with the one in `at_once`."""
    assert all(metrics(folder, 2)[step]["performance/waves"] > 1 for step in split_steps)
    assert metrics(folder, 2)[1].keys() - {"performance/waves"} == metrics(folder, 1)[1].keys()
    for line, expected in zip(untimed_lines(folder, 2), untimed_lines(folder, 1), strict=True):
        assert line == pytest.approx(expected, rel=1e-4, abs=1e-6)
        assert line["train/grad_norm"] > 0.1
    for step in range(1, STEPS + 1):
        assert samples(folder, step, 2) == samples(folder, step, 1)
        files = (folder / f"logs/exp_00{run}/train_tokens_step{step}.npz" for run in (2, 1))
        torch.testing.assert_close(*(dict(np.load(file)) for file in files), rtol=0, atol=1e-4)
    for part in ("weights", "optimizer"):
        saved = (folder / f"{run}/step_{STEPS}/policy/{part}" for run in ("at_once", "in_turn"))
        torch.testing.assert_close(*map(saved_tensors, saved), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param((), id="plain"),
        slow(
            (
                "loss_fn={token_level_loss: false, sequence_level_importance_ratios: true}",
                "loss_fn.reference_policy_kl_penalty=0",
                "loss_fn.use_importance_sampling_correction=true",
                "grpo={overlong_filtering: true, seq_logprob_error_threshold: 2}",
                "grpo.reward_shaping={enabled: true, overlong_buffer_length: 10}",
                "grpo.reward_scaling={enabled: true, source_min: -2}",
                "policy.generation={top_k: 30, temperature: 0.8}",
            ),
            id="every filter",
        ),
        slow(("policy.dtensor_cfg.lora_cfg.enabled=true", "policy.max_grad_norm=0.01"), id="lora"),
    ],
)
def test_the_updates_and_the_logs_are_those_of_a_step_that_waits(job, tmp_path, settings):
    grpo(*job, IN_PROCESS, *settings, "checkpointing.checkpoint_dir=in_turn")
    grpo(*job, IN_PROCESS, *settings, ON, "checkpointing.checkpoint_dir=at_once")
    assert_same_but_for_rounding(tmp_path)
    assert all(metrics(tmp_path)[1][f"train/{it}"] for it in ("reward_errors", "unscored_samples"))


@pytest.mark.slow
def test_episodes_give_the_update_of_a_step_that_waits(config_file, tmp_path, monkeypatch):
    """Their waves depend on timing, so only the step whose engine waits must have several."""
    job = (config_file, IN_PROCESS, *JOB, *write_two_turn_environment(tmp_path))
    job += ("data.train=[{data_path: twice.jsonl, env_name: twice}]", "env.python.reward=null")
    grpo(*job, "checkpointing.checkpoint_dir=in_turn")
    make_the_engine_wait(monkeypatch)
    grpo(*job, ON, "checkpointing.checkpoint_dir=at_once")
    assert_same_but_for_rounding(tmp_path, split_steps=[1])
    assert metrics(tmp_path)[1]["train/avg_turns_per_sample"] > 1


@pytest.mark.slow
def test_training_begins_before_generation_ends(job, monkeypatch):
    events = make_the_engine_wait(monkeypatch)
    grpo(*job, IN_PROCESS, ON, "grpo.max_num_steps=1", "checkpointing.enabled=false")
    assert "generated" in events[events.index("trained") :]


@pytest.mark.slow
def test_a_reward_that_fails_on_every_sample_stops_the_run_before_its_update(job, monkeypatch):
    (job[0].parent / "reward.py").write_text("def digits(response):\n    return 1 / 0\n")
    monkeypatch.setattr(Policy, "apply_accumulated", lambda _: pytest.fail("it was applied"))
    assert "the reward failed on all 32 samples" in grpo(*job, IN_PROCESS, ON, status=1).stderr


@pytest.mark.slow
def test_episodes_that_never_ask_the_policy_stop_the_run_with_their_error(config_file, tmp_path):
    (tmp_path / "broken.py").write_text(
        "class Broken:\n"
        "    def __init__(self, prompt, answer): pass\n"
        "    def reset(self): raise OSError('planted')\n"
        "    def step(self, reply): pass\n"
    )
    broken = "env={_override_: true, broken: {class_path: 'broken.py:Broken', num_workers: 1}}"
    done = grpo(config_file, IN_PROCESS, ON, broken, "data.default.env_name=broken", status=1)
    assert "the reward failed on all 16 samples" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "backend", "layout"),
    [
        ("llama", "transformers", "{pipeline_parallel_size: 1}"),
        ("qwen3_moe", "vllm", "{context_parallel_size: 2, expert_parallel_size: 2}"),
    ],
    ids=["dp2", "vllm cp2 ep2 replay"],
)
def test_two_engines_apart_repeat_bit_for_bit_across_a_restart(
    job, tmp_path, family, backend, layout
):
    job += (
        f"policy.model_name={tiny.save_model(tmp_path / family, family)}",
        f"policy={{dtensor_cfg: {layout}, generation: {{backend: {backend}}}}}",
        f"policy.router_replay.enabled={family in tiny.WITH_EXPERTS}",
        "policy.generation.colocated={enabled: false, resources: {gpus_per_node: 2}}",
        "cluster.gpus_per_node=4",
        "checkpointing.save_period=1",
    )
    grpo(*job, OFF, "checkpointing.checkpoint_dir=in_turn")
    grpo(*job, "checkpointing.checkpoint_dir=at_once")
    assert_same_but_for_rounding(tmp_path)

    killing = (*WITH_FAULTS, "2 kill policy 1")
    done = grpo(*job, "checkpointing.checkpoint_dir=restarted", command=killing)
    assert "Restart" in done.stderr
    assert untimed_lines(tmp_path, 3) == untimed_lines(tmp_path, 2)
    assert_same_state(tmp_path / f"restarted/step_{STEPS}", tmp_path / f"at_once/step_{STEPS}")
