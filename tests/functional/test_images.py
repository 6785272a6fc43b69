"""These tests run SFT on rows with images, and compare each step with transformers."""

import pytest
import torch
from safetensors.torch import load_file

from fixtures import tiny
from nemo_rl.cli import main
from tests.functional.command import metrics
from tests.functional.jobs import IMAGE_OPTIMIZER, write_image_sft_config
from tests.functional.launching import IN_PROCESS, TWO_WORKERS, sft, slow
from tests.image_batches import batch_of_rows
from tests.oracle import assert_near, assert_step_follows, hf_inputs, hf_logprobs


def is_tower_as_it_was(model, export):
    before, after = (load_file(folder / "model.safetensors") for folder in (model, export))
    assert before.keys() == after.keys()
    return all(torch.equal(before[name], after[name]) for name in before if tiny.is_tower(name))


@pytest.mark.parametrize(
    ("family", "frozen", "resumes"),
    [
        ("qwen3_5_moe", False, False),
        slow("qwen3_5_moe", True, True),
        slow("gemma3", False, True),
    ],
)
def test_a_run_and_its_export_follow_transformers(tmp_path, capsys, family, frozen, resumes):
    folder, data = tiny.save_model(tmp_path / "model", family, images=True), tmp_path / "data"
    rows = tiny.image_rows(data, 8)
    config = write_image_sft_config(tmp_path, folder, rows, frozen)
    if resumes:
        first = (TWO_WORKERS, "policy.dtensor_cfg.context_parallel_size=2")
        sft(config, *first, "sft.max_num_steps=2")
    sft(config, IN_PROCESS)
    log = metrics(tmp_path, 1) | metrics(tmp_path, 2 if resumes else 1)

    model, batch = tiny.hf_model(folder), batch_of_rows(folder, data, rows)
    inputs = hf_inputs(folder, data, rows)
    for weight in tiny.tower_tensors(model.named_parameters()).values():
        weight.requires_grad_(not frozen)
    optimizer = torch.optim.AdamW(model.parameters(), **IMAGE_OPTIMIZER)
    for step in range(1, 5):
        loss = -hf_logprobs(model, batch, inputs).mean()
        assert_step_follows(log[step], loss, model, optimizer)

    export = tmp_path / "export"
    assert main(["export", str(tmp_path / "results/sft/step_4"), str(export)]) == 0
    assert is_tower_as_it_was(folder, export) == frozen
    exported = tiny.hf_model(export)
    assert_near(exported.state_dict(), model.state_dict(), 1e-3)
    loss = -hf_logprobs(exported, batch, hf_inputs(export, data, rows)).mean()
    assert log[4]["validation/val_loss"] == pytest.approx(loss.item(), rel=1e-4)

    text_only = write_image_sft_config(tmp_path, folder, rows[3::4], frozen=True)
    saved = f"checkpointing.checkpoint_dir={tmp_path}/results/sft"
    assert main(["sft", "--config", str(text_only), saved]) == 2
    assert "only one has a vision tower" in capsys.readouterr().err
