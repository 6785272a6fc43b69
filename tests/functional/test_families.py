"""GRPO through the real command, for each family, with every axis on."""

import sys

import pytest
import torch
from safetensors.torch import load_file

from fixtures import tiny
from nemo_rl.cli import main
from tests.functional.command import grpo, metrics, run

STEPS = 10
EVERY_AXIS = (
    "policy.dtensor_cfg={tensor_parallel_size: 2, sequence_parallel: true}",
    "policy.dtensor_cfg.context_parallel_size=2",
    "cluster.gpus_per_node=5",
    "policy.generation.colocated={enabled: false, resources: {gpus_per_node: 1}}",
)


def case(family, backend, slow=True):
    return pytest.param(
        (family, backend), id=f"{family}-{backend}", marks=[pytest.mark.slow] * slow
    )


CASES = [
    case("qwen3_5_moe", "vllm", slow=False),
    case("nemotron_h", "vllm"),
    *(case(family, "vllm") for family in ("gemma3", "gemma3_text", "qwen3_5", "qwen3_moe")),
    *(case(family, "vllm") for family in ("qwen3_5_text", "qwen3_5_moe_text")),
    *(case(family, "transformers") for family in ("gemma3", "qwen3_5_moe", "nemotron_h")),
]


def is_rounded(family, backend):
    """On a CPU, vLLM runs Qwen3.5 only in bfloat16."""
    return backend == "vllm" and family.startswith("qwen3_5")


@pytest.fixture(scope="module", params=CASES)
def finished(request, tmp_path_factory):
    family, backend = request.param
    folder = tmp_path_factory.mktemp("run")
    overrides = [f"grpo.max_num_steps={STEPS}", f"policy.generation.backend={backend}"]
    overrides += ["policy.optimizer.kwargs.lr=1e-2", "policy.train_micro_batch_size=16"]
    overrides += ["policy.dtensor_cfg.expert_parallel_size=2"] * (family in tiny.WITH_EXPERTS)
    overrides += ["policy.generation.vllm_cfg.precision=bfloat16"] * is_rounded(family, backend)
    overrides += ["policy.hf_config_overrides.text_config.sliding_window=2"] * (family == "gemma3")
    model = tiny.save_model(folder / "model", family)
    done = grpo(tiny.write_config(folder, model), *EVERY_AXIS, *overrides)
    assert main(["export", str(folder / f"results/step_{STEPS}"), str(folder / "export")]) == 0
    return family, backend, folder, done


def test_reward_rises_and_each_sync_gives_the_trainers_logprobs(finished):
    """S4: every expert differs, so one in another's slot would show."""
    family, backend, folder, done = finished
    log = metrics(folder)
    assert log[1]["train/reward"] < 0.3 and log[STEPS]["train/reward"] > 0.6
    limit = 1.02 if is_rounded(family, backend) else 1.0001
    assert max(line["train/token_mult_prob_error"] for line in log.values()) < limit
    assert log[STEPS]["train/kl_penalty"] > 0.1, "the reference stayed behind"
    assert "Kernels: attention: torch reference" in done.stderr


def test_the_export_has_the_sources_tensors_and_its_towers_unchanged(finished):
    source, export = (
        load_file(finished[2] / it / "model.safetensors") for it in ("model", "export")
    )
    assert {name: (it.shape, it.dtype) for name, it in export.items()} == {
        name: (it.shape, it.dtype) for name, it in source.items()
    }
    assert {name for name, it in export.items() if torch.equal(it, source[name])} == {
        name for name in source if tiny.is_tower(name) or name.endswith("correction_bias")
    }


@pytest.mark.slow
def test_vllm_loads_the_export_and_agrees_with_stock_transformers(finished):
    """C4."""
    family, backend, folder, _ = finished
    if backend != "vllm" or family in ("qwen3_5_text", "qwen3_5_moe_text"):
        pytest.skip("covered by another case" if backend != "vllm" else "vLLM has no such class")
    tokens = list(range(4, 40))
    dtype = "bfloat16" if is_rounded(family, backend) else "float32"
    arguments = (folder / "export", dtype, folder / "logprobs.pt", *tokens)
    run(sys.executable, "-m", "tests.functional.plain_vllm", *arguments, cwd=folder)
    logits = tiny.stock_model(folder / "export")(torch.tensor([tokens]), use_cache=False).logits
    expected = logits[0, :-1].log_softmax(-1)[range(len(tokens) - 1), tokens[1:]]
    gaps = (torch.load(folder / "logprobs.pt") - expected).abs()
    assert gaps.mean() < (0.05 if dtype == "bfloat16" else 1e-4)
