"""Supervised runs on rows with images, through the real command."""

import pytest
import torch
import yaml
from safetensors.torch import load_file

from fixtures import tiny
from nemo_rl.cli import main
from tests.functional.command import NEMO_RL, metrics, run
from tests.image_batches import batch_of_rows
from tests.oracle import assert_near, assert_step_follows, hf_inputs, stock_logprobs

# A smaller eps would blow up the rounding in a zero gradient.
OPTIMIZER = {"lr": 3e-3, "eps": 1e-4}


def write_config(folder, model, rows, frozen):
    path = str(tiny.write_rows(folder / "data/train.jsonl", rows))
    config = {
        "sft": {"max_num_steps": 4, "max_num_epochs": 9, "val_period": 2},
        "policy": {
            "model_name": str(model),
            "freeze_vision_tower": frozen,
            "train_global_batch_size": len(rows),
            "max_total_sequence_length": 64,
            "precision": "float32",
            "optimizer": {"kwargs": OPTIMIZER},
        },
        "data": {"add_eos": False, "train": {"data_path": path}, "validation": {"data_path": path}},
        "cluster": {"device": "cpu"},
    }
    (folder / "sft.yaml").write_text(yaml.safe_dump(config))
    return str(folder / "sft.yaml")


def is_tower_as_it_was(model, export):
    before, after = (load_file(it / "model.safetensors") for it in (model, export))
    assert before.keys() == after.keys()
    return all(torch.equal(it, after[name]) for name, it in before.items() if tiny.is_tower(name))


@pytest.mark.parametrize(
    ("family", "frozen", "resumes"),
    [
        ("qwen3_5_moe", False, False),
        pytest.param("qwen3_5_moe", True, True, marks=pytest.mark.slow),
        pytest.param("gemma3", False, True, marks=pytest.mark.slow),
    ],
)
def test_a_run_and_its_export_follow_stock_transformers(tmp_path, capsys, family, frozen, resumes):
    folder, data = tiny.save_model(tmp_path / "model", family, images=True), tmp_path / "data"
    rows = tiny.image_rows(data, 8)
    config = write_config(tmp_path, folder, rows, frozen)
    if resumes:
        first = ("cluster.gpus_per_node=2", "policy.dtensor_cfg.context_parallel_size=2")
        run(*NEMO_RL, "sft", "--config", config, *first, "sft.max_num_steps=2", cwd=tmp_path)
    run(*NEMO_RL, "sft", "--config", config, cwd=tmp_path)
    log = metrics(tmp_path, 1) | metrics(tmp_path, 1 + resumes)

    model, batch = tiny.stock_model(folder), batch_of_rows(folder, data, rows)
    inputs = hf_inputs(folder, data, rows)
    for weight in tiny.tower_tensors(model.named_parameters()).values():
        weight.requires_grad_(not frozen)
    optimizer = torch.optim.AdamW(model.parameters(), **OPTIMIZER)
    for step in range(1, 5):
        loss = -stock_logprobs(model, batch, inputs).mean()
        assert_step_follows(log[step], loss, model, optimizer)

    export = tmp_path / "export"
    assert main(["export", str(tmp_path / "results/sft/step_4"), str(export)]) == 0
    assert is_tower_as_it_was(folder, export) == frozen
    exported = tiny.stock_model(export)
    assert_near(exported.state_dict(), model.state_dict(), 1e-3)
    loss = -stock_logprobs(exported, batch, hf_inputs(export, data, rows)).mean()
    assert log[4]["validation/val_loss"] == pytest.approx(loss.item(), rel=1e-4)

    text_only = write_config(tmp_path, folder, rows[3::4], frozen=True)
    saved = f"checkpointing.checkpoint_dir={tmp_path}/results/sft"
    assert main(["sft", "--config", text_only, saved]) == 2
    assert "only one has a vision tower" in capsys.readouterr().err
