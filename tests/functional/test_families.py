"""These tests launch GRPO for each model family, with every parallel axis on."""

import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from fixtures import tiny
from nemo_rl.cli import main
from tests.functional.command import NEMO_RL, metrics, run
from tests.functional.launching import grpo, slow
from tests.functional.watching import Watch, can_watch, require_a_watch

STEPS = 10
GLM_MTP = "model.layers.2.eh_proj.weight"  # Its MTP head lies after its blocks.
EVERY_AXIS = (
    "policy.dtensor_cfg={tensor_parallel_size: 2, sequence_parallel: true}",
    "policy.dtensor_cfg.context_parallel_size=2",
    "cluster.gpus_per_node=5",
    "policy.generation.colocated={enabled: false, resources: {gpus_per_node: 1}}",
)
VLLM_FAMILIES = (
    "nemotron_h",
    "gemma3",
    "gemma3_text",
    "qwen3_5",
    "glm4_moe",
    "glm4",
    "minimax_m2",
    "mistral",
    "mixtral",
    "qwen2_5_vl",
    "qwen3_vl",
    "qwen3_vl_moe",
    "gpt_oss",
    "gemma2",
    "gemma4",
    "gemma4_text",
    "deepseek_v3",
    "glm4_moe_lite",
    "qwen3_moe",
    "qwen3_next",
    "qwen3_5_text",
    "qwen3_5_moe_text",
)
TRANSFORMERS_FAMILIES = ("gemma3", "qwen3_5_moe", "qwen3_next", "qwen3_vl", "nemotron_h")
CASES = [
    pytest.param(("qwen3_5_moe", "vllm"), id="qwen3_5_moe-vllm"),
    *(slow((name, "vllm"), id=f"{name}-vllm") for name in VLLM_FAMILIES),
    *(slow((name, "transformers"), id=f"{name}-transformers") for name in TRANSFORMERS_FAMILIES),
]


def is_rounded(family, backend):
    """On a CPU, vLLM runs Gated DeltaNet only in bfloat16."""
    return backend == "vllm" and family in tiny.WITH_DELTA_RULE


@pytest.fixture(scope="module", params=CASES)
def finished(request, tmp_path_factory):
    family, backend = request.param
    folder = tmp_path_factory.mktemp("run")
    overrides = [f"grpo.max_num_steps={STEPS}", f"policy.generation.backend={backend}"]
    overrides += ["policy.optimizer.kwargs.lr=1e-2", "policy.train_micro_batch_size=16"]
    if family in tiny.WITH_EXPERTS:
        overrides.append("policy.dtensor_cfg.expert_parallel_size=2")
    if is_rounded(family, backend):
        overrides.append("policy.generation.vllm_cfg.precision=bfloat16")
    if family == "gemma3":
        overrides.append("policy.hf_config_overrides.text_config.sliding_window=2")
    model = tiny.save_model(folder / "model", family)
    if family in ("glm4_moe", "deepseek_v3"):
        file = model / "model.safetensors"
        save_file(load_file(file) | {GLM_MTP: torch.randn(64, 128)}, file, {"format": "pt"})
    command = (*Watch(folder, model).words, *NEMO_RL) if can_watch() else NEMO_RL
    done = grpo(tiny.write_config(folder, model), *EVERY_AXIS, *overrides, command=command)
    assert main(["export", str(folder / f"results/step_{STEPS}"), str(folder / "export")]) == 0
    return family, backend, folder, done


def test_reward_rises_and_each_sync_gives_the_trainers_logprobs(finished):
    """Every expert differs, so one that is synced into another's slot would show."""
    family, backend, folder, done = finished
    log = metrics(folder)
    assert log[1]["train/reward"] < 0.3 and log[STEPS]["train/reward"] > 0.6
    limit = 1.02 if is_rounded(family, backend) else 1.0001
    assert max(line["train/token_mult_prob_error"] for line in log.values()) < limit
    assert log[STEPS]["train/kl_penalty"] > 0.1, "the reference stayed behind"
    assert "Kernels: attention: torch reference" in done.stderr


def test_no_process_contacts_another_machine(finished):
    require_a_watch()
    _, _, folder, _ = finished
    watch = Watch(folder, folder / "model")
    assert watch.destinations() and watch.outside() == set()


def test_the_export_has_the_sources_tensors_and_its_towers_unchanged(finished):
    _, _, folder, _ = finished
    source = load_file(folder / "model/model.safetensors")
    export = load_file(folder / "export/model.safetensors")
    assert {name: (tensor.shape, tensor.dtype) for name, tensor in export.items()} == {
        name: (tensor.shape, tensor.dtype) for name, tensor in source.items()
    }
    assert {name for name, tensor in export.items() if torch.equal(tensor, source[name])} == {
        name
        for name in source
        if tiny.is_tower(name) or name.endswith(("correction_bias", "layer_scalar", GLM_MTP))
    }


@pytest.mark.slow
def test_vllm_loads_the_export_and_agrees_with_transformers(finished):
    family, backend, folder, _ = finished
    if backend != "vllm" or family in ("qwen3_5_text", "qwen3_5_moe_text"):
        pytest.skip("covered by another case" if backend != "vllm" else "vLLM has no such class")
    tokens = list(range(4, 40))
    dtype = "bfloat16" if is_rounded(family, backend) else "float32"
    arguments = (folder / "export", dtype, folder / "logprobs.pt", *tokens)
    run(sys.executable, "-m", "tests.functional.plain_vllm", *arguments, cwd=folder)
    logits = tiny.hf_model(folder / "export")(torch.tensor([tokens]), use_cache=False).logits
    expected = logits[0, :-1].log_softmax(-1)[range(len(tokens) - 1), tokens[1:]]
    gaps = (torch.load(folder / "logprobs.pt") - expected).abs()
    assert gaps.mean() < (0.05 if dtype == "bfloat16" else 1e-4)
