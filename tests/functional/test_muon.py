"""The commands train with Muon, and resume exactly."""

import json

import pytest
import torch

from fixtures import tiny
from tests.functional.command import metrics
from tests.functional.jobs import SFT_ROWS, hf_sft_loss, write_sft_config
from tests.functional.launching import IN_PROCESS, TWO_WORKERS, grpo, sft
from tests.muon_oracle import SETTINGS, Reference

MUON = "policy.optimizer.name=muon"


def losses_of_a_plain_loop(folder):
    model, losses = tiny.hf_model(folder), []
    weights = dict(model.named_parameters())
    reference = Reference({name: weight.detach() for name, weight in weights.items()})
    for rows in (SFT_ROWS[:8], SFT_ROWS[8:]) * 3:
        model.zero_grad()
        loss = hf_sft_loss(model, rows)
        loss.backward()
        losses.append(loss.item())
        torch.nn.utils.clip_grad_norm_(weights.values(), 1.0)
        for name, stepped in reference.step(
            {name: it.grad for name, it in weights.items()}
        ).items():
            weights[name].data = stepped
    return losses


def test_sft_follows_a_plain_loop_and_resumes_bit_for_bit(tmp_path, model_folder):
    config = write_sft_config(tmp_path, model_folder)
    job = config, IN_PROCESS, MUON, f"policy.optimizer.kwargs={json.dumps(SETTINGS)}"
    sft(*job, "checkpointing.enabled=false")
    sft(*job, "sft.max_num_steps=3")
    sft(*job)
    unbroken, resumed = metrics(tmp_path, 1), metrics(tmp_path, 3)
    losses = [unbroken[step]["train/loss"] for step in range(1, 7)]
    assert losses == pytest.approx(losses_of_a_plain_loop(model_folder), rel=1e-3)
    assert list(resumed) == [4, 5, 6]
    assert all(resumed[step]["train/loss"] == unbroken[step]["train/loss"] for step in resumed)


def test_a_schedule_that_names_a_rate_scales_adamws_as_it_does_muons(
    tmp_path, model_folder, monkeypatch
):
    """The floor is above `adamw_lr`, which must fall all the same, also after a resume."""
    rates, step = [], torch.optim.AdamW.step

    def recording(self):
        if self.param_groups[0]["eps"] == SETTINGS["eps"]:  # This is not the run's trial.
            rates.append(self.param_groups[0]["lr"])
        step(self)

    monkeypatch.setattr(torch.optim.AdamW, "step", recording)
    cosine = "{name: torch.optim.lr_scheduler.CosineAnnealingLR, kwargs: {T_max: 2, eta_min: 5e-3}}"
    settings = f"policy.optimizer.kwargs={json.dumps(SETTINGS)}", f"policy.scheduler=[{cosine}]"
    for steps in (2, 3):
        config = write_sft_config(tmp_path, model_folder)
        sft(config, IN_PROCESS, MUON, *settings, f"sft.max_num_steps={steps}")
    assert rates == pytest.approx([3e-3, 2.25e-3, 1.5e-3])
    assert metrics(tmp_path, 2)[3]["train/lr"] == pytest.approx(5e-3)


@pytest.mark.slow
def test_grpo_learns_under_tp(config_file, tmp_path):
    layout = TWO_WORKERS, "policy.dtensor_cfg.tensor_parallel_size=2"
    grpo(config_file, MUON, *layout, "grpo.max_num_steps=10", "policy.train_global_batch_size=8")
    log = metrics(tmp_path)
    assert log[1]["train/reward"] < 0.4 and log[10]["train/reward"] > 0.7
