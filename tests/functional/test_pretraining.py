"""Runs from random weights, through the real command."""

import json
import math
import random
import shutil

import pytest
import torch
import yaml
from safetensors.torch import load_file

from fixtures import tiny
from nemo_rl.cli import main
from nemo_rl.hf.model_config import ModelConfig
from nemo_rl.hf.random_init import RandomInitCheckpoint
from tests.functional.command import NEMO_RL, grpo, metrics, run

BATCH, LENGTH, STEPS = 4, 32, 8


def save_config(folder, family):
    tiny.model_config(family).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


def write_config(folder, family):
    draw = random.Random(0)
    rows = [
        {"text": ("abcdefg" * 20)[draw.randrange(7) : draw.randrange(8, 99)]} for _ in range(40)
    ]
    path = tiny.write_rows(folder / "text.jsonl", rows)
    config = {
        "sft": {"max_num_steps": STEPS, "val_period": STEPS},
        "policy": {
            "model_name": str(save_config(folder / "model", family)),
            "init": "random",
            "train_global_batch_size": BATCH,
            "max_total_sequence_length": LENGTH,
            "precision": "float32",
            "router_aux_loss_coef": 0.01 * (family in tiny.WITH_EXPERTS),
            "optimizer": {"kwargs": {"lr": 3e-3}},
        },
        "data": {"train": {"data_path": str(path), "split_validation_size": 0.1}},
        "checkpointing": {"save_period": 3, "keep_top_k": None},
        "cluster": {"device": "cpu"},
    }
    (folder / "sft.yaml").write_text(yaml.safe_dump(config))
    return folder / "sft.yaml"


def sft(folder, *overrides):
    return run(*NEMO_RL, "sft", "--config", folder / "sft.yaml", *overrides, cwd=folder)


@pytest.fixture(
    scope="module",
    params=[
        "qwen3_5_moe",
        *(pytest.param(it, marks=pytest.mark.slow) for it in ("nemotron_h", "gemma3")),
    ],
)
def finished(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    write_config(folder, request.param)
    sft(folder)
    return folder, request.param


def test_it_learns_from_full_samples(finished):
    folder, family = finished
    log = metrics(folder)
    assert log[0]["validation/val_loss"] == pytest.approx(math.log(tiny.VOCAB), rel=0.15)
    assert log[STEPS]["validation/val_loss"] < 0.6 * log[0]["validation/val_loss"]
    for step in range(1, STEPS + 1):
        assert log[step]["train/total_num_tokens"] == BATCH * LENGTH
        assert (log[step].get("train/expert_load/max_over_mean", 0) > 1) == (family != "gemma3")


@pytest.mark.parametrize(
    "layout",
    [
        [],
        pytest.param(
            ["cluster.gpus_per_node=2", "policy.dtensor_cfg.context_parallel_size=2"],
            marks=pytest.mark.slow,
        ),
    ],
    ids=["same", "cp2"],
)
def test_it_resumes_in_the_middle_of_a_document(finished, tmp_path, layout):
    folder, step = finished[0], "results/sft/step_6"
    assert json.loads((folder / step / "training_info.json").read_text())["tokens_carried"] > 0
    shutil.copytree(folder / step, tmp_path / step)
    shutil.copy(folder / "sft.yaml", tmp_path)
    sft(tmp_path, *layout)
    resumed, unbroken = metrics(tmp_path), metrics(folder)
    assert list(resumed) == [7, 8]
    for step, line in resumed.items():
        learning = {name: it for name, it in line.items() if name.startswith(("train/", "valid"))}
        expected = {name: unbroken[step][name] for name in learning}
        assert learning == (pytest.approx(expected, rel=1e-3) if layout else expected)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("sft.seed=1", "began from other random weights, those of sft.seed=42"),
        ("policy.hf_config_overrides.tie_word_embeddings={}", "began from other random weights"),
        ("policy.init=pretrained", "was trained with policy.init=random"),
    ],
)
def test_another_model_is_not_resumed(finished, tmp_path, monkeypatch, capsys, change, cause):
    folder, family = finished
    monkeypatch.chdir(folder)
    model = f"policy.model_name={tiny.save_model(tmp_path, family)}"
    words = [change.format(family != "gemma3"), *[model] * ("pretrained" in change)]
    assert main(["sft", "--config", "sft.yaml", *words]) == 2
    assert cause in capsys.readouterr().err


def test_the_export_needs_only_the_checkpoint_and_has_learnt(finished, tmp_path):
    folder = finished[0]
    shutil.copytree(folder / f"results/sft/step_{STEPS}", tmp_path / "moved")
    assert main(["export", str(tmp_path / "moved"), str(tmp_path / "export")]) == 0
    source = RandomInitCheckpoint.draw(folder / "model", ModelConfig.read(folder / "model", {}), 42)
    exported = load_file(tmp_path / "export/model.safetensors")
    assert all(torch.equal(exported[name], source.get_tensor(name)) for name in source.towers)
    ids = torch.tensor([tiny.tokenizer().encode("abcdefg" * 4)])
    loss = tiny.stock_model(tmp_path / "export")(ids, labels=ids, use_cache=False).loss
    assert loss < 0.6 * math.log(tiny.VOCAB)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "backend"), [("nemotron_h", "transformers"), ("gemma3", "vllm")]
)
def test_grpo_syncs_the_new_weights_and_keeps_them_as_its_reference(tmp_path, family, backend):
    config = tiny.write_config(tmp_path, save_config(tmp_path / "model", family))
    grpo(config, "policy.init=random", f"policy.generation.backend={backend}")
    log = metrics(tmp_path)
    assert all(line["train/token_mult_prob_error"] < 1.0001 for line in log.values())
    assert log[1]["train/kl_penalty"] < 1e-8 and log[2]["train/kl_penalty"] > 1e-4
