"""GRPO on prompts with images, through the real command."""

from statistics import fmean

import pytest
from transformers import AutoTokenizer

from fixtures import tiny
from tests.functional.command import grpo, metrics
from tests.functional.test_async import overlapping

STEPS = 40
REWARD = """def digits(prompt, response, answer):
    return response.count(answer[0]) / 4
"""


def write_job(folder, family, **changes):
    """Only a prompt's image tells which of three letters is right, so a blind policy gets 1/3."""
    model = tiny.save_model(folder / "model", family, images=True, **changes)
    if family == "gemma3":  # vLLM looks these up, as the real tokenizer has them.
        tokenizer = AutoTokenizer.from_pretrained(model)
        tokenizer.add_tokens(["\n" * count for count in (2, 3, 4)])
        tokenizer.save_pretrained(model)
    config = tiny.write_config(folder, model)
    (folder / "reward.py").write_text(REWARD)
    rows = tiny.image_rows(folder, 48)
    tiny.write_rows(folder / "train.jsonl", [it for i, it in enumerate(rows) if i % 4 < 3 or i < 4])
    return (
        config,
        "grpo={num_prompts_per_step: 6, num_generations_per_prompt: 16}",
        "loss_fn.reference_policy_kl_penalty=0",
        "policy={train_global_batch_size: 96, max_total_sequence_length: 64}",
        "policy={train_micro_batch_size: 48, optimizer: {kwargs: {lr: 1e-3}}}",
        "policy.generation.max_new_tokens=4",
    )


@pytest.mark.slow
@pytest.mark.parametrize(("family", "frozen"), [("gemma3", True), ("qwen3_5_moe", False)])
def test_the_policy_learns_what_only_the_images_tell(tmp_path, family, frozen):
    settings = (f"policy.freeze_vision_tower={frozen}", f"grpo.max_num_steps={STEPS}")
    grpo(*write_job(tmp_path, family), *settings)
    log = metrics(tmp_path)
    assert log[1]["train/reward"] < 0.1
    assert fmean(log[STEPS - it]["train/reward"] for it in range(5)) > 0.5
    assert all(line["train/token_mult_prob_error"] < 1.001 for line in log.values())


APART = (*overlapping(1, in_flight=True), "grpo.num_prompts_per_step=6")
REPLAYED = (
    "cluster.gpus_per_node=2",
    "policy.dtensor_cfg={context_parallel_size: 2, expert_parallel_size: 2}",
    "policy.router_replay.enabled=true",
)
VLLM = ("policy.generation={backend: vllm, vllm_cfg: {precision: bfloat16}}",)
VLLM_IN_FLOAT32 = ("policy.generation.backend=vllm",)


@pytest.mark.parametrize(
    ("family", "overrides", "error"),
    [
        pytest.param("qwen3_5_moe", REPLAYED, 1.001, id="cp2-ep2-replay"),
        pytest.param("gemma3", APART, 1.001, id="async", marks=pytest.mark.slow),
        pytest.param("qwen3_5", VLLM, 1.02, id="vllm", marks=pytest.mark.slow),
        pytest.param("gemma3", VLLM_IN_FLOAT32, 1.001, id="vllm-gemma3", marks=pytest.mark.slow),
    ],
)
def test_a_tower_that_trains_reaches_the_generator(tmp_path, family, overrides, error):
    fast = ("policy.optimizer.kwargs.lr=1e-2", "grpo.max_num_steps=3")
    grpo(*write_job(tmp_path, family), "policy.freeze_vision_tower=false", *fast, *overrides)
    assert all(line["train/token_mult_prob_error"] < error for line in metrics(tmp_path).values())
