"""A quantized model reads as the copy that its format's own library would dequantize."""

import json
import random

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, FineGrainedFP8Config, Mxfp4Config
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from fixtures import quantized, tiny
from nemo_rl.checkpoint.classifier import load_classifier
from nemo_rl.errors import UserError
from nemo_rl.hf.model_config import ModelConfig
from nemo_rl.hf.pretrained import HfCheckpoint
from nemo_rl.hf.weight_files import WeightFiles

EXACT = {"rtol": 0, "atol": 0}
LLAMA = {"model_type": "llama", "num_hidden_layers": 2}
GEMMA3 = {"model_type": "gemma3", "text_config": {"num_hidden_layers": 1}}
FP8 = {"quant_method": "fp8"}
UP = "model.layers.1.mlp.up_proj"


def open_model(folder):
    return HfCheckpoint.open(folder, ModelConfig.read(folder, {}))


def assert_slices_match(files, expected, **tolerance):
    draws = random.Random(0)
    with files.sliceable(expected) as tensors:
        for name, full_tensor in expected.items():
            for _ in range(4):
                ends = (sorted(draws.sample(range(size + 1), 2)) for size in full_tensor.shape)
                index = tuple(slice(*pair) for pair in ends)
                torch.testing.assert_close(tensors[name][index], full_tensor[index], **tolerance)


@pytest.mark.parametrize(
    "format_name",
    [
        pytest.param(name, marks=() if name == "block-fp8" else pytest.mark.slow)
        for name in quantized.FORMATS
    ],
)
def test_every_slice_is_what_the_formats_library_reads(tmp_path, format_name):
    folder, copy = quantized.save_model(tmp_path / "model", format_name, dtype=torch.float32)
    files, expected = open_model(folder).files, quantized.read_tensors(copy)
    assert len(files.quantized) == 14
    # compressed-tensors rounds its NVFP4 results to bfloat16.
    tolerance = EXACT | ({"rtol": 2**-8} if format_name == "compressed-nvfp4" else {})
    torch.testing.assert_close(files.read(files.tensors), expected, **tolerance)
    assert_slices_match(files, expected, **tolerance)
    assert ModelConfig.read(folder, {}).raw == ModelConfig.read(copy, {}).raw


@pytest.mark.slow
def test_a_block_fp8_folder_reads_as_transformers_loads_it(tmp_path):
    folder, _ = quantized.save_model(tmp_path / "model", "block-fp8", "qwen3_moe")
    settings = FineGrainedFP8Config(dequantize=True)
    model = AutoModelForCausalLM.from_pretrained(folder, quantization_config=settings)
    opened = open_model(folder)
    for name, weight in model.state_dict().items():
        assert torch.equal(opened.read_whole(name), weight.float()), name


def test_the_experts_of_gpt_oss_read_as_transformers_unpacks_them(tmp_path):
    draws = torch.Generator().manual_seed(0)
    blocks = torch.randint(256, (4, 24, 3, 16), generator=draws, dtype=torch.uint8)
    scales = torch.randint(115, 130, (4, 24, 3), generator=draws, dtype=torch.uint8)
    name = "model.layers.0.mlp.experts.gate_up_proj"
    quantized.write_tensors(tmp_path, {f"{name}_blocks": blocks}, {f"{name}_scales": scales})
    config = {"quantization_config": {"quant_method": "mxfp4"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    files, expected = WeightFiles.open(tmp_path), {name: convert_moe_packed_tensors(blocks, scales)}
    torch.testing.assert_close(files.read(files.tensors), expected, **EXACT)
    assert_slices_match(files, expected, **EXACT)


@pytest.mark.slow
def test_an_mxfp4_gpt_oss_reads_as_transformers_loads_it(tmp_path):
    folder, copy = quantized.save_gpt_oss(tmp_path / "model")
    model = AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=Mxfp4Config(dequantize=True)
    )
    opened = open_model(folder)
    assert len(opened.files.quantized) == 4 and opened.fingerprint == open_model(copy).fingerprint
    for name, weight in model.state_dict().items():
        assert torch.equal(opened.read_whole(name), weight.float()), name


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"weight_scale_inv": None}, "float8_e4m3fn tensor .*up_proj.weight fits no"),
        ({"weight": torch.ones(96, 64)}, "float32 tensor .*up_proj.weight_scale_inv fits no"),
        ({"weight_zero_point": torch.ones(1)}, "weight_zero_point fits no"),
        ({"pre_quant_scale": torch.ones(64)}, "no place for its tensor .*pre_quant_scale"),
        ({"weight_scale_inv": torch.ones(2, 6)}, r"shape \[2, 6\], which does not fit"),
    ],
)
def test_a_weight_that_would_be_read_wrongly_is_refused(tmp_path, changes, cause):
    folder, _ = quantized.save_model(tmp_path / "model", "block-fp8")
    tensors = quantized.read_tensors(folder) | {f"{UP}.{end}": it for end, it in changes.items()}
    quantized.write_tensors(folder, {name: it for name, it in tensors.items() if it is not None})
    with pytest.raises(UserError, match=cause):
        open_model(folder)


def test_other_scales_make_another_model(tmp_path):
    folder, copy = quantized.save_model(tmp_path / "model", "block-fp8")
    assert open_model(folder).fingerprint == open_model(copy).fingerprint
    tensors = quantized.read_tensors(folder)
    tensors[f"{UP}.weight_scale_inv"] *= 2
    quantized.write_tensors(folder, tensors)
    assert open_model(folder).fingerprint != open_model(copy).fingerprint


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.uint8])
def test_quantized_weights_are_refused_if_no_config_says_how(tmp_path, dtype):
    tensors = quantized.read_tensors(tiny.save_model(tmp_path))
    quantized.write_tensors(tmp_path, tensors | {f"{UP}.weight": tensors[f"{UP}.weight"].to(dtype)})
    with pytest.raises(UserError, match=f"is quantized, as {UP}.weight is"):
        open_model(tmp_path)


@pytest.mark.slow
def test_a_quantized_reward_model_is_given_its_scales(tmp_path):
    folder = tiny.save_model(tmp_path / "model", num_labels=1)
    config = json.loads((folder / "config.json").read_text())
    config["architectures"] = ["LlamaForSequenceClassification"]
    (folder / "config.json").write_text(json.dumps(config))
    tensors = quantized.read_tensors(folder) | {"score.weight": torch.randn(1, 64)}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    copy = quantized.quantize(folder, "modelopt-fp8")
    weights = (load_classifier(it, torch.float32).state_dict() for it in (folder, copy))
    torch.testing.assert_close(*weights, **EXACT)


def compressed(weights, **more):
    groups = {"group_0": {"weights": weights}}
    return {"quant_method": "compressed-tensors", "config_groups": groups, **more}


@pytest.mark.parametrize(
    ("description", "method"),
    [
        *(({"quant_method": it}, it) for it in ("gptq", "awq", "bitsandbytes", "gguf")),
        ({"bits": 4}, "a method that it does not name"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "ModelOpt's NVFP4_AWQ"),
        (
            {
                "quant_algo": "MIXED_PRECISION",
                "quantized_layers": {"a": {"quant_algo": "W4A8_AWQ"}},
            },
            "ModelOpt's W4A8_AWQ",
        ),
        (compressed({"type": "int", "num_bits": 4}), "compressed-tensors' int4"),
        (compressed({"type": "float"}, transform_config={"a": 1}), "compressed-tensors' rotations"),
    ],
)
def test_another_method_is_refused_by_name(description, method):
    with pytest.raises(UserError, match=f"quantized with {method} .its config has text_config.q"):
        ModelConfig.of(GEMMA3 | {"text_config": {"quantization_config": description}}, {}, "model")


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("quantize_config.json", {"bits": 4}, "with gptq .it holds quantize_config.json"),
        ("quant_config.json", {"w_bit": 4}, "with awq .it holds quant_config.json"),
        ("hf_quant_config.json", {"quantization": {"quant_algo": "INT4_AWQ"}}, "s INT4_AWQ"),
        ("hf_quant_config.json", {"quantization": {"a": 1}}, "cannot read how .*quant_algo"),
        ("config.json", LLAMA | {"quantization": {"bits": 4}}, "with mlx"),
        ("config.json", LLAMA | {"torch_dtype": "float8_e4m3fn"}, "torch_dtype=float8_e4m3fn"),
    ],
)
def test_a_folder_is_refused_for_what_its_files_say(tmp_path, file, content, cause):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    (tmp_path / file).write_text(json.dumps(content))
    with pytest.raises(UserError, match=cause):
        ModelConfig.read(tmp_path, {})


@pytest.mark.parametrize("overrides", [{}, {"quantization_config": None}])
def test_the_runs_config_describes_no_quantization(overrides):
    config = ModelConfig.of(LLAMA | {"quantization_config": FP8}, overrides, "model")
    assert config.is_quantized and config.changes == {}
    assert config.raw == LLAMA | overrides


def test_a_quantized_dtype_becomes_bfloat16():
    in_file = LLAMA | {"quantization_config": FP8, "dtype": "float8_e4m3fn"}
    assert ModelConfig.of(in_file, {}, "model").parsed.dtype == torch.bfloat16


def test_a_null_quantization_config_describes_unquantized_weights():
    assert not ModelConfig.of(LLAMA | {"quantization_config": None}, {}, "model").is_quantized
