"""These tests run GRPO with colocated vLLM, on random weights at the real models' layer shapes."""

import pytest
import torch

from nemo_rl.config.load import load_config
from nemo_rl.plan.gpus import GIB
from nemo_rl.plan.planning import make_plan
from tests.functional.command import metrics
from tests.functional.launching import grpo
from tests.gpu.jobs import SHAPES, write_job

SYNCS = 8


def run_until_a_sync_is_withheld(folder, shape, *overrides):
    """Check the steps that had a sync. Return the process, and each step's gen_kl_error."""
    done = grpo(
        *write_job(folder, shape),
        f"grpo.max_num_steps={SYNCS + 8}",
        "grpo={num_prompts_per_step: 8, num_generations_per_prompt: 8}",
        "grpo.max_gen_kl_error=0.02",
        "policy={train_global_batch_size: 64, max_total_sequence_length: 256}",
        "policy.sequence_packing={train_mb_tokens: 4096, logprob_mb_tokens: 4096}",
        "policy.optimizer.kwargs.lr=3e-5",
        "policy.generation.max_new_tokens=96",
        "policy.generation.vllm_cfg.gpu_memory_utilization=0.2",
        "policy.generation.vllm_kwargs={kv_cache_memory_bytes: 3000000000, max_num_seqs: 64}",
        *overrides,
        mismatch=f"stale {SYNCS}",
        status=1,
    )
    log = metrics(folder)
    errors = [step["train/gen_kl_error"] for step in log.values()]
    assert max(errors[:SYNCS]) < min(0.02, 2 * errors[0])
    # A generator that had kept its first weights would be this far off.
    assert log[SYNCS]["train/kl_penalty"] > 0.04
    assert "past grpo.max_gen_kl_error" in done.stderr
    assert "torch reference" not in done.stderr
    return done, errors


@pytest.mark.slow
@pytest.mark.parametrize("shape", SHAPES)
def test_the_generator_follows_the_trainer_until_a_sync_is_withheld(tmp_path, shape):
    done, errors = run_until_a_sync_is_withheld(tmp_path, shape)
    # An engine that stays awake falls behind by one update a step, and passes the limit later.
    assert "stay awake" in done.stderr
    assert errors[SYNCS] > max(errors[:SYNCS])


@pytest.mark.slow
def test_a_generator_that_sleeps_gets_its_weights_back_from_each_sync(tmp_path):
    sleeping = "policy.generation.colocated.always_sleep=true"
    done, _ = run_until_a_sync_is_withheld(tmp_path, "NEMOTRON_SLICE", sleeping)
    assert f"stopped at step {SYNCS + 1}" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("shape", ["GEMMA3_1B", "SMALL_MOE"])
def test_a_generator_in_fp8_is_quantized_again_at_each_sync(tmp_path, shape):
    grpo(
        *write_job(tmp_path, shape),
        f"grpo={{max_num_steps: {SYNCS}, num_prompts_per_step: 8, num_generations_per_prompt: 8}}",
        "loss_fn.use_importance_sampling_correction=true",
        "policy={train_global_batch_size: 64, max_total_sequence_length: 256}",
        "policy.sequence_packing={train_mb_tokens: 4096, logprob_mb_tokens: 4096}",
        "policy.optimizer.kwargs.lr=1e-4",
        "policy.generation={max_new_tokens: 96, vllm_cfg: {precision: fp8}}",
    )
    log = metrics(tmp_path)
    errors = [step["train/gen_kl_error"] for step in log.values()]
    print(errors, log[SYNCS]["train/kl_penalty"])
    assert errors[0] > 3e-4, "bfloat16 alone gives less"
    # A generator that had kept its first weights would be as far off as the reference.
    assert errors[-1] < log[SYNCS]["train/kl_penalty"] / 3


# Replies are long and many, so that the micro-batches are as full as the plan takes them to be.
FULL_STEPS = (
    "grpo={max_num_steps: 3, max_num_epochs: 3}",
    "grpo={num_prompts_per_step: 16, num_generations_per_prompt: 16}",
    "policy={train_global_batch_size: 256, max_total_sequence_length: 384}",
    "policy.sequence_packing={enabled: true, train_mb_tokens: 16384, logprob_mb_tokens: 16384}",
    "policy.generation.max_new_tokens=256",
    "logger.monitor_gpus=true",
)


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "engines"), [*zip(SHAPES, (2, 1, 2), strict=True)])
def test_a_whole_run_holds_what_its_plan_says(tmp_path, shape, engines):
    """It reads the whole GPU's memory, so no other job may start or end on it meanwhile."""
    config, *overrides = *write_job(tmp_path, shape), *FULL_STEPS
    overrides.append(f"policy.generation.vllm_cfg.engines_per_gpu={engines}")
    plan = make_plan(load_config(config, overrides))
    assert not plan.allocation.sleeps  # The plan would then give only the least that a run needs.
    before = torch.cuda.device_memory_used(0) / GIB
    grpo(config, *overrides)
    held = max(line["ray/node.0.gpu.0.mem_gb"] for line in metrics(tmp_path).values()) - before
    planned = plan.phases["training"].total / GIB
    print(f"planned {planned:.1f} GiB, held {held:.1f}")
    assert planned == pytest.approx(held, rel=0.15)
