"""These tests run GRPO on prompts with images."""

from statistics import fmean

import pytest

from tests.functional.command import metrics
from tests.functional.jobs import overlapping, write_image_prompts
from tests.functional.launching import IN_PROCESS, TWO_WORKERS, grpo, slow

STEPS = 40
APART = (*overlapping(1, in_flight=True), "grpo.num_prompts_per_step=6")
REPLAY = "policy.router_replay.enabled=true"
SPLIT = (TWO_WORKERS, "policy.dtensor_cfg={context_parallel_size: 2, expert_parallel_size: 2}")
VLLM = ("policy.generation={backend: vllm, vllm_cfg: {precision: bfloat16}}",)
VLLM_IN_FLOAT32 = ("policy.generation.backend=vllm",)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "frozen"), [("gemma3", True), ("qwen3_5_moe", False)])
def test_the_policy_learns_what_only_the_images_tell(tmp_path, family, frozen):
    settings = (f"policy.freeze_vision_tower={frozen}", f"grpo.max_num_steps={STEPS}")
    grpo(*write_image_prompts(tmp_path, family), *settings, IN_PROCESS)
    log = metrics(tmp_path)
    assert log[1]["train/reward"] < 0.1
    assert fmean(log[STEPS - back]["train/reward"] for back in range(5)) > 0.5
    assert all(line["train/token_mult_prob_error"] < 1.001 for line in log.values())


@pytest.mark.parametrize(
    ("family", "overrides", "error"),
    [
        pytest.param("qwen3_5_moe", (IN_PROCESS, REPLAY), 1.001, id="replay"),
        slow("qwen3_5_moe", (*SPLIT, REPLAY), 1.001, id="cp2-ep2-replay"),
        slow("gemma3", APART, 1.001, id="async"),
        slow("qwen3_5", VLLM, 1.02, id="vllm"),
        *(
            slow(family, overrides, 1.001, id=f"{backend}-{family}")
            for family in ("qwen3_vl", "qwen3_vl_moe", "qwen2_5_vl")
            for backend, overrides in {
                "transformers": [IN_PROCESS],
                "vllm": VLLM_IN_FLOAT32,
            }.items()
        ),
        slow("gemma3", VLLM_IN_FLOAT32, 1.001, id="vllm-gemma3"),
    ],
)
def test_a_tower_that_trains_reaches_the_generator(tmp_path, family, overrides, error):
    fast = ("policy.optimizer.kwargs.lr=1e-2", "grpo.max_num_steps=3")
    job = write_image_prompts(tmp_path, family)
    grpo(*job, "policy.freeze_vision_tower=false", *fast, *overrides)
    assert all(line["train/token_mult_prob_error"] < error for line in metrics(tmp_path).values())
