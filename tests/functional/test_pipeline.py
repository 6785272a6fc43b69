"""These tests launch whole runs with pipeline stages."""

import pytest

from fixtures import tiny
from tests.functional.command import metrics
from tests.functional.jobs import write_sft_config
from tests.functional.launching import IN_PROCESS, grpo, sft
from tests.functional.outputs import assert_each_token_has_both_logprobs

pytestmark = pytest.mark.slow

STEPS = 10
TWO_STAGES = "policy.dtensor_cfg.pipeline_parallel_size=2"


def test_an_sft_curve_on_two_stages_matches_that_on_one(tmp_path):
    """The staged run saves half-way, and resumes. Its model's embedding is tied."""
    model, logs = tiny.save_model(tmp_path / "model", "gemma3_text"), []
    for name, layout in (("one", [IN_PROCESS]), ("two", [TWO_STAGES, "cluster.gpus_per_node=2"])):
        (folder := tmp_path / name).mkdir()
        for steps in (9, 18):
            sft(write_sft_config(folder, model), *layout, f"sft.max_num_steps={steps}")
        logs.append(metrics(folder, 1) | metrics(folder, 2))
    expected, staged = logs
    assert (
        staged.keys() == expected.keys() and staged[18]["train/loss"] < staged[1]["train/loss"] / 2
    )
    for step, line in expected.items():
        for name in line.keys() & {"train/loss", "train/grad_norm", "validation/val_loss"}:
            assert staged[step][name] == pytest.approx(line[name], rel=1e-3)


@pytest.mark.parametrize("backend", ["transformers", "vllm"])
def test_grpo_learns_with_stages_context_and_expert_parallelism(tmp_path, backend):
    grpo(
        tiny.write_config(tmp_path, tiny.save_model(tmp_path / "model", "nemotron_h")),
        TWO_STAGES,
        "policy.dtensor_cfg={context_parallel_size: 2, expert_parallel_size: 2}",
        "cluster.gpus_per_node=5",
        "policy.generation.colocated={enabled: false, resources: {gpus_per_node: 1}}",
        f"policy.generation.backend={backend}",
        "policy={optimizer: {kwargs: {lr: 1e-2}}, train_micro_batch_size: 4}",
        f"grpo.max_num_steps={STEPS}",
    )
    log = metrics(tmp_path)
    assert log[1]["train/reward"] < 0.3 and log[STEPS]["train/reward"] > 0.6
    assert max(line["train/token_mult_prob_error"] for line in log.values()) < 1.0001
    assert log[STEPS]["train/kl_penalty"] > 0.1, "the reference stayed behind"
    assert_each_token_has_both_logprobs(tmp_path, STEPS)
