"""These tests train models from random weights."""

import json
import math
import shutil

import pytest
import torch
from safetensors.torch import load_file

from fixtures import tiny
from nemo_rl.cli import main
from nemo_rl.hf.model_config import ModelConfig
from nemo_rl.hf.random_init import RandomInitCheckpoint
from tests.functional.command import metrics
from tests.functional.jobs import (
    PRETRAINING_BATCH,
    PRETRAINING_LENGTH,
    PRETRAINING_STEPS,
    save_without_weights,
    write_pretraining_config,
)
from tests.functional.launching import (
    IN_PROCESS,
    TWO_WORKERS,
    grpo,
    in_process_and_on_ray,
    sft,
    slow,
)
from tests.functional.outputs import assert_same_state


@pytest.fixture(scope="module", params=["qwen3_5_moe", slow("nemotron_h"), slow("gemma3")])
def finished(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    sft(write_pretraining_config(folder, request.param), IN_PROCESS)
    return folder, request.param


def test_it_learns_from_full_samples(finished):
    folder, family = finished
    log = metrics(folder)
    assert log[0]["validation/val_loss"] == pytest.approx(math.log(tiny.VOCAB), rel=0.15)
    assert log[PRETRAINING_STEPS]["validation/val_loss"] < 0.6 * log[0]["validation/val_loss"]
    for step in range(1, PRETRAINING_STEPS + 1):
        assert log[step]["train/total_num_tokens"] == PRETRAINING_BATCH * PRETRAINING_LENGTH
        assert (log[step].get("train/expert_load/max_over_mean", 0) > 1) == (family != "gemma3")


@in_process_and_on_ray(TWO_WORKERS, "policy.dtensor_cfg.context_parallel_size=2")
def test_it_resumes_in_the_middle_of_a_document(finished, tmp_path, layout):
    folder, step = finished[0], "results/sft/step_6"
    assert json.loads((folder / step / "training_info.json").read_text())["tokens_carried"] > 0
    shutil.copytree(folder / step, tmp_path / step)
    shutil.copy(folder / "sft.yaml", tmp_path)
    sft(tmp_path / "sft.yaml", *layout)
    resumed, unbroken = metrics(tmp_path), metrics(folder)
    assert list(resumed) == [7, 8]
    for step, line in resumed.items():
        learning = {name: line[name] for name in line if name.startswith(("train/", "valid"))}
        expected = {name: unbroken[step][name] for name in learning}
        assert learning == (expected if IN_PROCESS in layout else pytest.approx(expected, rel=1e-3))


@pytest.mark.slow
def test_new_routers_learn_their_bias_across_a_resume_and_export_it(tmp_path):
    config, steps = write_pretraining_config(tmp_path, "nemotron_h"), "sft.max_num_steps=4"
    sft(config, IN_PROCESS, steps, "checkpointing.checkpoint_dir=unbroken")
    sft(config, IN_PROCESS, "sft.max_num_steps=2")
    sft(config, IN_PROCESS, steps)
    assert_same_state(tmp_path / "results/sft/step_4", tmp_path / "unbroken/step_4")
    assert main(["export", str(tmp_path / "results/sft/step_4"), str(tmp_path / "export")]) == 0
    exported = load_file(tmp_path / "export/model.safetensors")
    bias = exported["backbone.layers.1.mixer.gate.e_score_correction_bias"]
    assert bias.abs().max() == pytest.approx(4 * 0.001)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("sft.seed=1", "began from other random weights, those of sft.seed=42"),
        ("policy.hf_config_overrides.{}", "began from other random weights"),
        ("policy.init=pretrained", "was trained with policy.init=random"),
    ],
)
def test_another_model_is_not_resumed(finished, tmp_path, monkeypatch, capsys, change, cause):
    folder, family = finished
    monkeypatch.chdir(folder)
    other = f"tie_word_embeddings={family != 'gemma3'}"
    words = [change.format("use_conv_bias=false" if family == "nemotron_h" else other)]
    if "pretrained" in change:
        words.append(f"policy.model_name={tiny.save_model(tmp_path, family)}")
    assert main(["sft", "--config", "sft.yaml", *words]) == 2
    assert cause in capsys.readouterr().err


def test_the_export_needs_only_the_checkpoint_and_has_learnt(finished, tmp_path):
    folder = finished[0]
    shutil.copytree(folder / f"results/sft/step_{PRETRAINING_STEPS}", tmp_path / "moved")
    assert main(["export", str(tmp_path / "moved"), str(tmp_path / "export")]) == 0
    source = RandomInitCheckpoint.draw(folder / "model", ModelConfig.read(folder / "model", {}), 42)
    exported = load_file(tmp_path / "export/model.safetensors")
    assert all(torch.equal(exported[name], source.get_tensor(name)) for name in source.towers)
    ids = torch.tensor([tiny.tokenizer().encode("abcdefg" * 4)])
    loss = tiny.hf_model(tmp_path / "export")(ids, labels=ids, use_cache=False).loss
    assert loss < 0.6 * math.log(tiny.VOCAB)


@pytest.mark.parametrize(
    ("family", "setting"),
    [("nemotron_h", IN_PROCESS), slow("gemma3", "policy.generation.backend=vllm")],
    ids=["nemotron_h-transformers", "gemma3-vllm"],
)
def test_grpo_syncs_the_new_weights_and_keeps_them_as_its_reference(tmp_path, family, setting):
    config = tiny.write_config(tmp_path, save_without_weights(tmp_path / "model", family))
    grpo(config, "policy.init=random", setting)
    log = metrics(tmp_path)
    assert all(line["train/token_mult_prob_error"] < 1.0001 for line in log.values())
    assert log[1]["train/kl_penalty"] < 1e-8 and log[2]["train/kl_penalty"] > 1e-4
