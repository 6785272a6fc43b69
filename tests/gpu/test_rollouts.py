"""Router replay, conversations and images, with real vLLM."""

import re
from statistics import fmean

import pytest

from tests import tiny
from tests.functional import test_image_prompts
from tests.functional.command import WITH_MISMATCH, grpo, metrics, run
from tests.functional.test_turns import write_environment
from tests.gpu.test_grpo import write_job

pytestmark = pytest.mark.slow

ON_A_GPU = (
    "cluster.device=cuda",
    "policy={precision: bfloat16, generation: {backend: vllm}}",
    "policy.generation.vllm_cfg.enforce_eager=true",
)
SMALL = (
    "grpo={num_prompts_per_step: 8, num_generations_per_prompt: 8}",
    "policy={train_global_batch_size: 64, max_total_sequence_length: 256}",
    "policy.sequence_packing={train_mb_tokens: 4096, logprob_mb_tokens: 4096}",
    "policy.generation.max_new_tokens=96",
    "policy.generation.vllm_cfg.gpu_memory_utilization=0.1",
    "policy.generation.vllm_kwargs={kv_cache_memory_bytes: 3000000000, max_num_seqs: 64}",
    "policy.optimizer.kwargs.lr=3e-5",
)


@pytest.mark.parametrize("shape", ["QWEN3_5_SLICE", "NEMOTRON_SLICE"])
def test_router_replay_lowers_the_mismatch(tmp_path, shape):
    job = (*write_job(tmp_path, shape), *SMALL, "grpo.max_num_steps=4")
    errors = []
    for experiment, enabled in enumerate((True, False), 1):
        no_reference = "loss_fn.reference_policy_kl_penalty=0"
        grpo(*job, no_reference, f"policy.router_replay.enabled={enabled}")
        errors.append([it["train/gen_kl_error"] for it in metrics(tmp_path, experiment).values()])
        print(f"replay {enabled}: gen_kl_error {errors[-1]}")
    assert max(errors[0]) < min(errors[1]) / 2


def test_reward_rises_in_conversations(config_file, tmp_path):
    grpo(config_file, *ON_A_GPU, *write_environment(tmp_path), "grpo.max_num_steps=24")
    log = metrics(tmp_path).values()
    rewards = [it["train/env/twice/reward"] for it in log if "train/env/twice/reward" in it]
    errors = [it["train/token_mult_prob_error"] for it in log]
    print(f"reward {rewards[0]:.2f} to {fmean(rewards[-6:]):.2f}; largest error {max(errors):.4f}")
    assert rewards[0] < 0.5 and fmean(rewards[-6:]) > 0.65 and max(errors) < 1.05
    assert not any(it["train/reward_errors"] for it in log)


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_vllm_sees_the_images_that_the_trainer_does(tmp_path, family):
    # vLLM's kernel needs keys and values of one width.
    changes = {"linear_key_head_dim": 32} if family == "qwen3_5" else {}
    job = test_image_prompts.write_job(tmp_path, family, **changes)
    grpo(*job, *ON_A_GPU, "policy.freeze_vision_tower=false", "grpo.max_num_steps=40")
    log = list(metrics(tmp_path).values())
    reward = fmean(it["train/reward"] for it in log[-5:])
    errors = [it["train/token_mult_prob_error"] for it in log]
    print(f"reward {reward:.2f}; errors from {errors[0]:.4f} up to {max(errors):.4f}")
    assert reward > 0.5 and max(errors) < 1.03
    assert errors[0] < 1.01, "Gemma3 gives 1.02 if an image's tokens do not see each other"


def test_a_gemma3_that_is_given_no_images_generates_with_flash_attention(tmp_path):
    config = tiny.write_config(tmp_path, tiny.save_model(tmp_path / "model", "gemma3"))
    done = grpo(config, *ON_A_GPU, env={"VLLM_LOGGING_LEVEL": "INFO"})
    assert "Using FLASH_ATTN attention backend" in done.stdout + done.stderr
    assert all(it["train/token_mult_prob_error"] < 1.01 for it in metrics(tmp_path).values())


def test_the_doctor_names_a_tensor_of_vllms(tmp_path):
    config = tiny.write_config(tmp_path, tiny.save_model(tmp_path / "model", "qwen3_moe"))
    sleeping = "policy.generation.colocated.always_sleep=true"
    words = ("doctor", "--config", config, *ON_A_GPU, sleeping)
    done = run(*WITH_MISMATCH, "swapped", *words, cwd=tmp_path, status=1)
    assert re.search(r"Cause: weights\n.* 1 of.*\n.*\.1\..*qkv_proj", done.stdout)
