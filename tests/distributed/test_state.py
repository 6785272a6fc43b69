"""Weights in from a Hugging Face folder, through a checkpoint, and out again."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file

from fixtures import tiny
from nemo_rl.checkpoint.description import describe_base_model
from nemo_rl.checkpoint.export import export
from nemo_rl.checkpoint.store import TrainingInfo, write_training_info
from tests.distributed.cases import axes, case
from tests.distributed.ranks import (
    make_trainer,
    open_checkpoint,
    run_on_ranks,
    take_steps,
    whole_state,
)
from tests.distributed.syncing import as_stored, synced_weights
from tests.oracle import assert_near, hf_logprobs, random_batch

EXACT = {"rtol": 0, "atol": 0}


def stored(folder):
    return {
        name: tensor
        for file in folder.glob("*.safetensors")
        for name, tensor in load_file(file).items()
    }


def for_family(family, **sizes):
    return axes(**sizes, ep=2 if family in tiny.WITH_EXPERTS else 1)


def _loaded(folder, settings):
    trainer = make_trainer(folder, dtensor_cfg=settings)
    return whole_state(trainer), dict(trainer.policy.model.named_buffers()), synced_weights(trainer)


@pytest.mark.parametrize(
    ("family", "legacy"),
    [
        case(family, True, quick=family in ("gemma3", "qwen3_5_moe", "nemotron_h"))
        for family in tiny.FAMILIES
    ]
    + [
        case(family, False, quick=family == "qwen3_5_moe")
        for family in (
            "gemma3",
            "qwen3_5_text",
            "qwen3_5_moe",
            "nemotron_h",
            "qwen2_5_vl",
            "qwen3_vl_moe",
        )
    ],
)
def test_every_tensor_that_is_loaded_or_sent_equals_the_file(tmp_path, family, legacy):
    """The model is in several bfloat16 files, under the hub's names and transformers' own."""
    folder = tiny.save_model(tmp_path / "model", family, torch.bfloat16, 0, "40KB", legacy)
    hf_model = tiny.hf_model(folder)
    expected = tiny.text_tensors(hf_model.state_dict().items())
    if hf_model.config.tie_word_embeddings:
        del expected["lm_head.weight"]
    # What vLLM reads: Qwen3.5's experts are fused there, and all else is named as on the hub.
    fused = family.startswith("qwen3_5_moe")
    as_sent = tiny.save_model(tmp_path / "sent", family, torch.bfloat16, legacy=not fused)
    as_sent = {name: tensor.float() for name, tensor in stored(as_sent).items()}
    as_sent = tiny.as_sent(family, as_sent)
    if family in ("qwen3_5_text", "qwen3_5_moe_text"):
        as_sent = {
            re.sub("^model", "model.language_model", n): tensor for n, tensor in as_sent.items()
        }
    assert bool(open_checkpoint(folder).towers) == (family in (*tiny.IMAGE_MARKS, "gemma4"))
    as_sent = {name: tensor for name, tensor in as_sent.items() if not tiny.is_tower(name)}

    for weights, buffers, sent in run_on_ranks(2, _loaded, folder, for_family(family, tp=2)):
        torch.testing.assert_close(weights, expected, **EXACT)
        torch.testing.assert_close(buffers, tiny.text_tensors(hf_model.named_buffers()), **EXACT)
        torch.testing.assert_close(as_stored(sent, family), as_sent, **EXACT)


def _train(folder, settings, resume_from, seeds, save_to, precision="float32"):
    schedule = {"name": "torch.optim.lr_scheduler.ExponentialLR", "kwargs": {"gamma": 0.5}}
    trainer = make_trainer(
        folder,
        scheduler=schedule,
        optimizer={"kwargs": {"lr": 1e-3, "eps": 1e-5}},
        dtensor_cfg=settings,
        precision=precision,
    )
    take_steps(trainer, seeds, resume_from, save_to)
    table = trainer.policy.model.vocabulary_tables[0].weight
    return (
        whole_state(trainer),
        len(table) * trainer.policy.model.mesh.tp.size,
        synced_weights(trainer),
    )


@pytest.mark.parametrize(
    "family",
    ["nemotron_h", *(case(family) for family in ("gemma3", "qwen3_5_moe"))],
)
def test_a_checkpoint_resumes_under_another_layout_and_padding(tmp_path, family):
    folder = tiny.save_model(tmp_path / "model", family)
    first, second, third = for_family(family, tp=4, sp=True), axes(), for_family(family, cp=2)
    unbroken = run_on_ranks(1, _train, folder, axes(), None, [0, 1, 2, 3], None)[0][0]
    parts = [
        run_on_ranks(4, _train, folder, first, None, [0, 1], tmp_path / "a")[0],
        run_on_ranks(3, _train, folder, second, tmp_path / "a", [2], tmp_path / "b")[0],
        run_on_ranks(2, _train, folder, third, tmp_path / "b", [3], None)[0],
    ]
    assert [rows for _, rows, _ in parts] == [64, 72, 56]
    assert any(name.endswith("/exp_avg_sq") for name in unbroken)
    assert_near(parts[-1][0], unbroken, 1e-4)


def exported(folder, step):
    """The rest of a checkpoint, which the controller would write, and then its export."""
    describe_base_model(open_checkpoint(folder), step / "policy", "bfloat16")
    tiny.tokenizer().save_pretrained(step / "policy" / "tokenizer")
    place = {"step": 1, "epoch": 0, "prompts_drawn": 0, "tokens_that_fit": None, "metrics": {}}
    write_training_info(step, TrainingInfo(**place, model_fingerprint="", data_fingerprint=""))
    export(step, step / "export")
    return step / "export"


@pytest.mark.parametrize(
    ("family", "legacy"),
    [
        case("gemma3", True),
        ("qwen3_5_moe", True),
        case("qwen3_5_moe", False),
        case("nemotron_h", True),
    ],
)
def test_an_export_is_the_source_with_the_trained_values(tmp_path, family, legacy):
    """The source has tensors that are not trained, and several dtypes."""
    folder = tiny.save_model(tmp_path / "model", family, torch.bfloat16, legacy=legacy)
    source = stored(folder) | {"mtp.fc.weight": torch.randn(3, 5).half()}
    source |= {name: tensor.float() for name, tensor in source.items() if name.endswith("A_log")}
    save_file(source, folder / "model.safetensors", {"format": "pt"})
    (folder / "preprocessor_config.json").write_text("{}")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"auto_map": {"AutoModel": "a.B"}}))
    settings = for_family(family, tp=2)
    trained = run_on_ranks(2, _train, folder, settings, None, [0], tmp_path, "bfloat16")[0][0]

    result = exported(folder, tmp_path)
    written = stored(result)
    assert {name: (tensor.shape, tensor.dtype) for name, tensor in written.items()} == {
        name: (tensor.shape, tensor.dtype) for name, tensor in source.items()
    }
    for name in source:
        if tiny.is_tower(name) or name.startswith("mtp."):
            assert torch.equal(written[name], source[name])
    assert json.loads((result / "config.json").read_text()) == config
    assert (result / "preprocessor_config.json").exists()

    expected, batch = tiny.hf_model(folder), random_batch(2, 2)
    before = hf_logprobs(expected, batch)
    for name, weight in tiny.text_tensors(expected.named_parameters()).items():
        weight.data = trained[name] if name.endswith("A_log") else trained[name].bfloat16().float()
    after = hf_logprobs(tiny.hf_model(result), batch)
    assert torch.equal(after, hf_logprobs(expected, batch)) and not torch.allclose(after, before)


def test_a_float32_router_bias_is_never_rounded(tmp_path):
    """The forward pass, a sync and an export all keep it, under bfloat16 compute."""
    folder = tiny.save_model(tmp_path / "model", "nemotron_h", torch.bfloat16)
    name = "backbone.layers.1.mixer.gate.e_score_correction_bias"
    bias = torch.tensor([1.001, 1.002] * 4)
    save_file(stored(folder) | {name: bias}, folder / "model.safetensors", {"format": "pt"})
    outcome = run_on_ranks(2, _train, folder, axes(ep=2), None, [0], tmp_path, "bfloat16")
    loaded, _, sent = outcome[1]
    assert sent["backbone.norm_f.weight"].dtype == torch.bfloat16
    copies = (
        loaded[name.replace("backbone", "model")],
        sent[name],
        stored(exported(folder, tmp_path))[name],
    )
    torch.testing.assert_close(copies, (bias,) * 3, **EXACT)
