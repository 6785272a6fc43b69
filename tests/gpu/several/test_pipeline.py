"""This test trains with pipeline stages, CP and EP on four GPUs, and with vLLM on a fifth."""

import pytest

from fixtures import gpu_shapes, tiny
from tests.functional.command import metrics
from tests.functional.launching import grpo
from tests.gpu.several.setups import EAGER, EAGER_TRAINER, grpo_on

STEPS = 10
LAYOUT = "{pipeline_parallel_size: 2, context_parallel_size: 2, expert_parallel_size: 2}"


@pytest.mark.slow
@pytest.mark.parametrize("dispatcher", ["all_to_all", "fused"])
def test_grpo_learns_with_stages_context_and_expert_parallelism(tmp_path, dispatcher):
    grpo(
        tiny.write_config(tmp_path, gpu_shapes.save_model(tmp_path / "model", "qwen3_moe")),
        *(*grpo_on(5), EAGER, EAGER_TRAINER),
        f"policy.dtensor_cfg={LAYOUT}",
        f"policy.backend.dispatcher={dispatcher}",
        "policy.generation.colocated={enabled: false, resources: {gpus_per_node: 1}}",
        "policy.optimizer.kwargs.lr=1e-2",
        f"grpo.max_num_steps={STEPS}",
        "checkpointing.enabled=false",
    )
    log = metrics(tmp_path)
    rewards, errors = (
        [line[f"train/{name}"] for line in log.values()]
        for name in ("reward", "token_mult_prob_error")
    )
    print(rewards, errors, sep="\n")
    assert rewards[0] < 0.4 and rewards[-1] > 0.6 and max(errors) < 1.05
    assert log[STEPS]["train/kl_penalty"] > 0.1, "the reference stayed behind"
