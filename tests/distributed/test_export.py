"""An export, and a run that starts from a step folder, have the model that was trained."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from fixtures import tiny
from nemo_rl import api
from nemo_rl.cli import main
from tests.distributed.cases import case
from tests.distributed.ranks import run_on_ranks
from tests.distributed.sft_steps import PROBE, train
from tests.oracle import hf_logprobs

EXACT = {"rtol": 0, "atol": 0}
BFLOAT16 = "policy.precision=bfloat16"
LORA = "policy.dtensor_cfg.lora_cfg.enabled=true"


def export(step, target, *options, status=0):
    assert main(["export", str(step), str(target), *map(str, options)]) == status
    return target


def stored(folder):
    files = folder.glob("*.safetensors")
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def dtypes(folder):
    """Those of the tensors, and the one that config.json states."""
    stated = json.loads((folder / "config.json").read_text())["dtype"]
    return {str(tensor.dtype).removeprefix("torch.") for tensor in stored(folder).values()}, stated


@pytest.mark.parametrize(
    ("start", "overrides", "expected"),
    [
        (torch.bfloat16, (), "float32"),
        (torch.bfloat16, (BFLOAT16,), "bfloat16"),
        (torch.float16, (BFLOAT16,), "bfloat16"),
        (torch.float32, (BFLOAT16,), "float32"),
        (torch.bfloat16, (BFLOAT16, LORA), "float32"),
    ],
)
def test_the_dtype_is_the_narrowest_that_keeps_what_was_trained(
    tmp_path, capsys, start, overrides, expected
):
    model = tiny.save_model(tmp_path / "model", dtype=start)
    run = train(tmp_path / "run", model, "checkpointing.save_consolidated=true", *overrides)
    capsys.readouterr()
    folder = export(tmp_path / "run/step_2", tmp_path / "out")
    assert f"in {expected}" in capsys.readouterr().out
    for written in (folder, tmp_path / "run/step_2/policy/consolidated"):
        assert dtypes(written) == ({expected}, expected)
    if LORA not in overrides:
        rounded = {name: weight.to(getattr(torch, expected)) for name, weight in run.last.items()}
        torch.testing.assert_close(stored(folder), rounded, **EXACT)


@pytest.mark.parametrize("overrides", [(), (LORA, "policy.optimizer.kwargs.lr=1e-4")])
def test_an_update_below_the_resolution_of_bfloat16_reaches_transformers(tmp_path, overrides):
    model = tiny.save_model(tmp_path / "model", dtype=torch.bfloat16)
    trained = train(tmp_path / "run", model, *overrides).logprobs
    update = (trained - hf_logprobs(tiny.hf_model(model), PROBE)).norm()

    def error(*options):
        folder = export(tmp_path / "run/step_2", tmp_path / f"out{len(options)}", *options)
        return (hf_logprobs(tiny.hf_model(folder, "auto"), PROBE) - trained).norm()

    assert error() < 0.01 * update
    assert error("--dtype", "bfloat16") > 0.1 * update


def test_a_narrower_dtype_spares_sensitive_weights_and_covers_the_tower(tmp_path):
    model = tiny.save_model(tmp_path / "model", "qwen3_5")
    train(tmp_path / "run", model)
    folder = export(tmp_path / "run/step_2", tmp_path / "out", "--dtype", "float16")
    wide = {name for name, tensor in stored(folder).items() if tensor.dtype != torch.float16}
    mixer = "model.language_model.layers.0.linear_attn"
    assert wide == {f"{mixer}.A_log", f"{mixer}.dt_bias", f"{mixer}.norm.weight"}
    assert tiny.hf_model(folder, "auto").lm_head.weight.dtype == torch.float16


def _save_from_a_script(model_folder, target, precision, dtype):
    model, weights = api.open_model(str(model_folder))
    api.parallelize(model, api.Layout(precision=precision), torch.device("cpu"))
    weights.load_into(model)
    api.save_model(model, weights, target, dtype)


@pytest.mark.parametrize(
    ("precision", "dtype", "expected"),
    [("float32", None, "float32"), ("bfloat16", None, "bfloat16"), ("float32", *["float16"] * 2)],
)
def test_save_model_follows_the_same_rule(tmp_path, precision, dtype, expected):
    model = tiny.save_model(tmp_path / "model", dtype=torch.bfloat16)
    run_on_ranks(2, _save_from_a_script, model, tmp_path / "out", precision, dtype)
    assert dtypes(tmp_path / "out") == ({expected}, expected)
    assert {path.name for path in tmp_path.iterdir()} == {"model", "out"}


@pytest.mark.parametrize(("family", "overrides"), [("llama", (LORA,)), ("gemma3", ())])
def test_an_export_can_be_told_where_the_starting_model_is_now(tmp_path, capsys, family, overrides):
    """The Gemma3 run needs it for its vision tower."""
    model, step = tiny.save_model(tmp_path / "model", family), tmp_path / "run/step_2"
    train(tmp_path / "run", model, *overrides)
    expected = stored(export(step, tmp_path / "before"))
    moved = model.rename(tmp_path / "moved")
    other = tiny.save_model(model, family, seed=1)
    export(step, tmp_path / "out", status=2)
    assert "--base-model" in capsys.readouterr().err
    export(step, tmp_path / "out", "--base-model", other, status=2)
    assert "is not the model that" in capsys.readouterr().err
    folder = export(step, tmp_path / "out", "--base-model", moved)
    torch.testing.assert_close(stored(folder), expected, **EXACT)


@pytest.mark.parametrize(
    ("family", "first", "second"),
    [
        case("nemotron_h", (BFLOAT16,), ()),
        ("gemma3", (LORA,), ()),
        case("qwen3_moe", (), (LORA,)),
        case("qwen3_vl_moe", (), (LORA,)),
        case("qwen3_vl_moe", (LORA,), ()),
        case("qwen3_5", ("policy.freeze_vision_tower=false",), ()),
        case("qwen3_5", (), ("policy.freeze_vision_tower=false",)),
        case("qwen3_5", ("policy.init=random",), (LORA,)),
    ],
)
def test_a_run_starts_from_a_step_folders_float32_weights(tmp_path, family, first, second):
    """It is the same run as one from a float32 export, and so is its own export."""
    model = tiny.save_model(tmp_path / "model", family, torch.bfloat16, shard_size="100KB")
    train(tmp_path / "first", model, *first)
    exported = export(tmp_path / "first/step_2", tmp_path / "exported", "--dtype", "float32")
    direct = train(tmp_path / "direct", tmp_path / "first/step_2", *second)
    indirect = train(tmp_path / "indirect", exported, *second)
    assert any(
        not torch.equal(weight, weight.bfloat16().float()) for weight in direct.first.values()
    )
    torch.testing.assert_close(direct.first, indirect.first, **EXACT)
    torch.testing.assert_close(direct.first_sent, indirect.first_sent, check_dtype=False, **EXACT)
    exports = [
        stored(export(tmp_path / name / "step_2", tmp_path / name / "out"))
        for name in ("direct", "indirect")
    ]
    torch.testing.assert_close(*exports, check_dtype=False, **EXACT)


def test_a_run_from_a_step_folder_exports_after_that_step_is_pruned(tmp_path):
    model = tiny.save_model(tmp_path / "model", "gemma3")
    train(tmp_path / "first", model)
    train(tmp_path / "second", tmp_path / "first/step_2")
    shutil.rmtree(tmp_path / "first")
    assert (
        stored(export(tmp_path / "second/step_2", tmp_path / "out")).keys() == stored(model).keys()
    )


def test_adapters_on_a_step_folder_need_a_base_that_peft_can_load(saved, tmp_path, capsys):
    train(tmp_path / "run", saved, LORA)
    export(tmp_path / "run/step_2", tmp_path / "out", "--adapter", status=2)
    assert "export that checkpoint first" in capsys.readouterr().err
    export(tmp_path / "run/step_2", tmp_path / "out", "--adapter", "--base-model", "mine")
    config = json.loads((tmp_path / "out/adapter_config.json").read_text())
    assert config["base_model_name_or_path"] == "mine"


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5", case("qwen2_5_vl")])
def test_a_step_folder_shows_images_as_its_starting_model_does(tmp_path, capsys, family):
    model = tiny.save_model(tmp_path / "model", family, images=True)
    train(tmp_path / "run", model)
    rows = tiny.write_rows(tmp_path / "images.jsonl", tiny.image_rows(tmp_path, 3))
    command = ["preview", "--config", f"{tmp_path}/run/sft.yaml", f"data.train.data_path={rows}"]
    previews = []
    for name in (model, tmp_path / "run/step_2"):
        capsys.readouterr()
        assert main([*command, f"policy.model_name={name}"]) == 0
        previews.append(capsys.readouterr().out)
    assert previews[0] == previews[1] and tiny.IMAGE_MARKS[family][1] in previews[0]


@pytest.fixture(scope="module")
def saved(tmp_path_factory, model_folder):
    folder = tmp_path_factory.mktemp("run")
    train(folder, model_folder)
    return folder / "step_2"


def damage(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


@pytest.mark.parametrize("harm", [damage, lambda file: file.unlink()], ids=["changed", "deleted"])
def test_no_damaged_file_is_exported(saved, tmp_path, capsys, harm):
    files = [path.relative_to(saved) for path in saved.rglob("*") if path.is_file()]
    files = [file for file in files if "optimizer" not in file.parts and file.name != "config.yaml"]
    assert len(files) > 8
    for number, file in enumerate(files):
        step = shutil.copytree(saved, tmp_path / str(number))
        harm(step / file)
        export(step, tmp_path / "out", status=2)
        assert str(step) in capsys.readouterr().err and not (tmp_path / "out").exists()


@pytest.mark.parametrize("part", ["weights", "optimizer"])
def test_a_damaged_shard_is_not_resumed_from(saved, tmp_path, model_folder, capsys, part):
    shutil.copytree(saved, tmp_path / "step_2")
    damage(tmp_path / "step_2/policy" / part / "__0_0.distcp")
    train(tmp_path, model_folder, "sft.max_num_steps=3", status=2)
    assert f"{part}, which may be damaged: __0_0.distcp" in capsys.readouterr().err
