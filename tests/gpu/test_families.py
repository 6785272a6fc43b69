"""A small model of each family learns on a GPU, with vLLM."""

from statistics import fmean

import pytest

from fixtures import gpu_shapes, tiny
from tests.functional.command import metrics
from tests.functional.launching import grpo

STEPS = 16


@pytest.mark.slow
@pytest.mark.parametrize(
    "family",
    [
        "qwen3_next",
        "glm4_moe",
        "glm4",
        "minimax_m2",
        "mistral",
        "mixtral",
        "qwen2_5_vl",
        "qwen3_vl",
        "qwen3_vl_moe",
        "gpt_oss",
        "deepseek_v3",
        "glm4_moe_lite",
        "gemma4",
        "gemma2",
    ],
)
def test_a_small_model_learns_and_vllm_follows_it(tmp_path, family):
    has_experts = family in tiny.WITH_EXPERTS
    done = grpo(
        tiny.write_config(tmp_path, gpu_shapes.save_model(tmp_path / "model", family)),
        "cluster.device=cuda",
        f"grpo.max_num_steps={STEPS}",
        "policy={precision: bfloat16, generation: {backend: vllm}}",
        "policy.generation.vllm_cfg.enforce_eager=true",
        "policy.optimizer.kwargs.lr=1e-2",
        f"policy.router_replay.enabled={has_experts}",
    )
    log = list(metrics(tmp_path).values())
    first, last = log[0]["train/reward"], fmean(line["train/reward"] for line in log[-3:])
    error = max(line["train/token_mult_prob_error"] for line in log)
    print(f"reward {first:.2f} to {last:.2f}; largest error {error:.4f}")
    assert first < 0.4 and last > 0.6 and error < 1.05
    assert "torch reference" not in done.stderr
