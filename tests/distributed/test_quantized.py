"""Under any layout, a run from a quantized model is the run from its dequantized copy."""

import json

import pytest
import torch
from safetensors.torch import save_file

from fixtures import drafted, quantized, tiny
from nemo_rl.cli import main
from tests.distributed.cases import axes, case
from tests.distributed.ranks import make_trainer, run_on_ranks, whole_state
from tests.distributed.sft_steps import train

EXACT = {"rtol": 0, "atol": 0}
LORA = "policy.dtensor_cfg.lora_cfg.enabled=true"


def _loaded(folders, layout):
    return [whole_state(make_trainer(folder, dtensor_cfg=layout)) for folder in folders]


@pytest.mark.parametrize(
    ("format_name", "family", "ranks", "layout"),
    [
        case("block-fp8", "qwen3_moe", 4, axes(tp=2, ep=2)),
        case("compressed-fp8-blocks", "llama", 6, axes(tp=2)),
        case("block-fp8-ue8m0", "deepseek_v3", 2, axes(tp=2, ep=2)),
        case("block-fp8", "minimax_m2", 2, axes(ep=2)),
        case("block-fp8", "qwen3_vl_moe", 4, axes(ep=2)),
        case("compressed-fp8-rows", "glm4_moe", 2, axes(ep=2)),
        case("modelopt-mixed", "nemotron_h", 4, axes(pp=2, ep=2)),
    ],
)
def test_each_rank_dequantizes_its_own_shards(tmp_path, format_name, family, ranks, layout):
    folders = quantized.save_model(tmp_path / "model", format_name, family)
    for from_release, from_copy in run_on_ranks(ranks, _loaded, folders, layout):
        torch.testing.assert_close(from_release, from_copy, **EXACT)


@pytest.mark.parametrize(
    ("format_name", "overrides", "dtype"),
    [
        case("block-fp8", ("policy.precision=bfloat16",), "bfloat16"),
        case("modelopt-nvfp4", (LORA,), "float32"),
    ],
)
def test_a_resumed_run_exports_what_the_copy_would(tmp_path, format_name, overrides, dtype):
    """The tower and the MTP head are quantized too, and the export takes them from the release."""
    release = drafted.save_model(tmp_path / "model", "qwen3_5", torch.bfloat16)
    exports = []
    for model in (release, quantized.quantize(release, format_name)):
        run, target = tmp_path / f"run-{model.name}", tmp_path / f"export-{model.name}"
        if model is release:
            train(run, model, *overrides, "sft.max_num_steps=1")
        train(run, model, *overrides)
        assert main(["export", str(run / "step_2"), str(target)]) == 0
        config = json.loads((target / "config.json").read_text())
        assert config["dtype"] == dtype and not [*target.glob("*quant*")]
        exports.append((config, quantized.read_tensors(target)))
    assert exports[0][0] == exports[1][0]
    torch.testing.assert_close(exports[0][1], exports[1][1], **EXACT)


@pytest.mark.slow
def test_deepseeks_mtp_block_is_exported_dequantized(tmp_path):
    """The trainer never loads that block, which lies after the model's own."""
    release = tiny.save_model(tmp_path / "model", "deepseek_v3", torch.bfloat16)
    name = "model.layers.2.eh_proj.weight"
    block = {name: torch.randn(64, 128).bfloat16()}
    save_file(quantized.read_tensors(release) | block, release / "model.safetensors")
    expected = quantized.read_tensors(quantized.quantize(release, "block-fp8"))
    assert f"{name}_scale_inv" in quantized.read_tensors(release)
    train(tmp_path / "run", release, "policy.precision=bfloat16")
    assert main(["export", str(tmp_path / "run/step_2"), str(tmp_path / "export")]) == 0
    exported = quantized.read_tensors(tmp_path / "export")
    assert exported.keys() == expected.keys() and torch.equal(exported[name], expected[name])
