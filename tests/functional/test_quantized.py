"""The commands and both engines treat a quantized model as its dequantized copy."""

import pytest
import torch

from fixtures import drafted, quantized, tiny
from tests.functional.command import metrics, read_lines
from tests.functional.jobs import write_distillation_config
from tests.functional.launching import IN_PROCESS, cli, distillation, doctor, grpo
from tests.functional.rig import VLLM

pytestmark = pytest.mark.slow

MTP = (
    "policy.generation.vllm_kwargs.speculative_config={method: mtp, num_speculative_tokens: 2}",
    "policy.generation.vllm_cfg.env_vars={TRITON_INTERPRET: '1'}",
    "grpo.num_prompts_per_step=1",
    "policy.train_global_batch_size=4",
)


@pytest.mark.parametrize(
    ("format_name", "family", "overrides"),
    [
        pytest.param("compressed-nvfp4", "qwen3_moe", (IN_PROCESS,), id="transformers"),
        pytest.param("block-fp8", "qwen3_moe", (VLLM,), id="vllm"),
        pytest.param("modelopt-mixed", "nemotron_h", (VLLM, *MTP), id="vllm-mtp"),
    ],
)
def test_the_engine_and_the_reference_agree_with_the_policy(
    tmp_path, format_name, family, overrides
):
    model = drafted.save_model(tmp_path / "model", family, torch.bfloat16)
    quantized.quantize(model, format_name)
    grpo(tiny.write_config(tmp_path, model), *overrides)
    log = metrics(tmp_path)
    assert all(log[step]["train/token_mult_prob_error"] < 1.0001 for step in (1, 2))
    assert log[1]["train/kl_penalty"] < 1e-8


def test_vllm_follows_a_gpt_oss_that_was_released_in_mxfp4(tmp_path):
    model, _ = quantized.save_gpt_oss(tmp_path / "model")
    grpo(tiny.write_config(tmp_path, model), VLLM)
    assert all(metrics(tmp_path)[step]["train/token_mult_prob_error"] < 1.0001 for step in (1, 2))


def test_eval_samples_as_from_the_copy_and_doctor_finds_no_fault(tmp_path):
    replies = []
    for model in quantized.save_model(tmp_path / "model", "modelopt-nvfp4"):
        config, out = tiny.write_config(tmp_path, model), tmp_path / f"eval-{model.name}"
        settings = (f"eval.save_path={out}", "data.train.split_validation_size=0.5", IN_PROCESS)
        cli("eval", "--config", config, *settings, cwd=tmp_path)
        replies.append({it["row"]: it["response"] for it in read_lines(out / "samples.jsonl")})
    assert replies[0] == replies[1] and len(set(replies[0].values())) > 1
    done = doctor(tiny.write_config(tmp_path, tmp_path / "model"), IN_PROCESS)
    assert "Cause: rounding" in done.stdout


def test_a_quantized_teacher_has_nothing_to_teach_its_copy(tmp_path):
    teacher, student = quantized.save_model(tmp_path / "model", "block-fp8")
    distillation(write_distillation_config(tmp_path, student, teacher), IN_PROCESS)
    assert abs(metrics(tmp_path)[1]["train/loss"]) < 1e-6
