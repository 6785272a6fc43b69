"""These tests run router replay, GSPO, conversations, images and the doctor with real vLLM."""

import re
from statistics import fmean

import pytest

from fixtures import gpu_shapes, tiny
from tests.functional.command import metrics
from tests.functional.jobs import write_image_prompts, write_two_turn_environment
from tests.functional.launching import IN_PROCESS, doctor, grpo
from tests.gpu.jobs import write_job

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
    "policy.generation.vllm_cfg.gpu_memory_utilization=0.2",
    "policy.generation.vllm_kwargs={kv_cache_memory_bytes: 3000000000, max_num_seqs: 64}",
    "policy.optimizer.kwargs.lr=3e-5",
    "loss_fn.reference_policy_kl_penalty=0",
)
REPLAY = "policy.router_replay.enabled=true"


def assert_replay_halves_the_mismatch(folder, *job):
    errors = []
    for experiment, enabled in enumerate((True, False), 1):
        grpo(*job, "grpo.max_num_steps=4", f"policy.router_replay.enabled={enabled}")
        log = metrics(folder, experiment)
        errors.append([line["train/gen_kl_error"] for line in log.values()])
        print(f"replay {enabled}: gen_kl_error {errors[-1]}")
    assert max(errors[0]) < min(errors[1]) / 2


@pytest.mark.parametrize("shape", ["QWEN3_5_SLICE", "NEMOTRON_SLICE"])
def test_router_replay_lowers_the_mismatch(tmp_path, shape):
    assert_replay_halves_the_mismatch(tmp_path, *write_job(tmp_path, shape), *SMALL)


@pytest.mark.parametrize("shape", ["SMALL_TOP_2_MOE", "NEMOTRON_SLICE"])
def test_the_generators_experts_fit_every_turn(tmp_path, shape):
    """A later turn finds its start in the prefix cache, or has its recurrence computed again."""
    job = (*write_job(tmp_path, shape), *SMALL, *write_two_turn_environment(tmp_path))
    longer = "policy={max_total_sequence_length: 256, generation: {max_new_tokens: 48}}"
    assert_replay_halves_the_mismatch(tmp_path, *job, longer)
    assert all(line["train/avg_turns_per_sample"] > 1 for line in metrics(tmp_path).values())


@pytest.mark.parametrize(
    ("shape", "settings"),
    [("GEMMA3_1B", ()), ("QWEN3_5_SLICE", (REPLAY,))],
    ids=["GEMMA3_1B", "QWEN3_5_SLICE"],
)
def test_gspo_clips_nothing_while_the_weights_stand_still(tmp_path, shape, settings):
    grpo(
        *(*write_job(tmp_path, shape), *SMALL, *settings),
        "loss_fn={sequence_level_importance_ratios: true, token_level_loss: false}",
        "loss_fn={ratio_clip_min: 3.0e-4, ratio_clip_max: 4.0e-4}",
        "policy={train_global_batch_size: 16, optimizer: {kwargs: {lr: 0}}}",
        "policy={max_total_sequence_length: 1024, generation: {max_new_tokens: 896}}",
    )
    rates = [line["train/probs_ratio_clamped_rate"] for line in metrics(tmp_path).values()]
    print(f"clipped at a rate of 0: {rates}")
    assert max(rates) == 0


def test_a_run_in_one_process_learns_on_a_gpu(config_file, tmp_path):
    on_a_gpu = ("cluster.device=cuda", "policy.precision=bfloat16")
    grpo(config_file, IN_PROCESS, *on_a_gpu, "grpo.max_num_steps=20")
    log = list(metrics(tmp_path).values())
    assert log[0]["train/reward"] < 0.4 and fmean(line["train/reward"] for line in log[-3:]) > 0.8
    assert max(line["train/token_mult_prob_error"] for line in log) < 1.05


def test_reward_rises_in_conversations(config_file, tmp_path):
    grpo(config_file, *ON_A_GPU, *write_two_turn_environment(tmp_path), "grpo.max_num_steps=24")
    log = metrics(tmp_path).values()
    rewards = [line["train/env/twice/reward"] for line in log if "train/env/twice/reward" in line]
    errors = [line["train/token_mult_prob_error"] for line in log]
    print(f"reward {rewards[0]:.2f} to {fmean(rewards[-6:]):.2f}; largest error {max(errors):.4f}")
    assert rewards[0] < 0.5 and fmean(rewards[-6:]) > 0.65 and max(errors) < 1.05
    assert not any(line["train/reward_errors"] for line in log)


@pytest.mark.parametrize("family", tiny.IMAGE_MARKS)
def test_vllm_sees_the_images_that_the_trainer_does(tmp_path, family):
    # vLLM's kernel needs keys and values of one width.
    changes = {"linear_key_head_dim": 32} if family in tiny.WITH_DELTA_RULE else {}
    if "_vl" in family:
        changes = gpu_shapes.changes_of(family)
    job = write_image_prompts(tmp_path, family, **changes)
    steps, replay = (80, [REPLAY]) if family in tiny.WITH_EXPERTS else (40, [])
    settings = ("policy.freeze_vision_tower=false", f"grpo.max_num_steps={steps}")
    grpo(*job, *ON_A_GPU, *replay, *settings)
    log = list(metrics(tmp_path).values())
    reward = fmean(line["train/reward"] for line in log[-5:])
    errors = [line["train/token_mult_prob_error"] for line in log]
    print(f"reward {reward:.2f}; errors from {errors[0]:.4f} up to {max(errors):.4f}")
    assert reward > 0.5 and max(errors) < 1.03
    assert errors[0] < 1.01, "Gemma3 gives 1.02 if an image's tokens do not see each other"


def test_a_gemma3_that_is_given_no_images_generates_with_flash_attention(tmp_path):
    config = tiny.write_config(tmp_path, tiny.save_model(tmp_path / "model", "gemma3"))
    done = grpo(config, *ON_A_GPU, env={"VLLM_LOGGING_LEVEL": "INFO"})
    assert re.search(r"attention +\| +\d+ \| FLASH_ATTN ", done.stdout + done.stderr)
    assert all(line["train/token_mult_prob_error"] < 1.01 for line in metrics(tmp_path).values())


def test_the_doctor_names_a_tensor_of_vllms(tmp_path):
    config = tiny.write_config(tmp_path, tiny.save_model(tmp_path / "model", "qwen3_moe"))
    sleeping = "policy.generation.colocated.always_sleep=true"
    done = doctor(config, *ON_A_GPU, sleeping, mismatch="swapped", status=1)
    assert re.search(r"Cause: weights\n.* 1 of.*\n.*\.1\..*qkv_proj", done.stdout)


def test_the_doctor_tells_a_mild_filter_from_rounding(tmp_path):
    job = (*write_job(tmp_path, "GEMMA3_1B"), *SMALL)
    assert "Cause: rounding" in doctor(*job).stdout
    done = doctor(*job, mismatch="nucleus", status=1)
    assert "nearer to temperature=1 top_p=0.95 top_k=null" in done.stdout
