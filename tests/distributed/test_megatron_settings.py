"""The trainer honors the settings that NeMo RL's recipes are translated to."""

import pytest
import torch

from fixtures import tiny
from tests.distributed.cases import axes
from tests.distributed.ranks import (
    full_tensors,
    lora_trainer,
    make_trainer,
    run_on_ranks,
    trained_parameters,
    update,
)
from tests.oracle import random_batch

pytestmark = pytest.mark.slow


def _one_update(folder, layout, settings):
    """Return the weights before and after a plain step with a rate of 1, and its gradient norm."""
    optimizer = {"name": "torch.optim.SGD", "kwargs": {"lr": 1.0, "weight_decay": 0.5}}
    optimizer["decay_norms_and_biases"] = False
    trainer = make_trainer(
        folder, dtensor_cfg=layout, optimizer=optimizer, max_grad_norm=None, **settings
    )
    before = full_tensors(trainer, trained_parameters(trainer).items())
    norm = update(trainer, random_batch(4, 3, longest=20)).grad_norm
    return before, full_tensors(trainer, trained_parameters(trainer).items()), norm


@pytest.mark.parametrize(("ranks", "layout"), [(1, {}), (2, axes(tp=2, ep=2))])
def test_frozen_routers_stay_and_only_matrices_decay(tmp_path, ranks, layout):
    folder = tiny.save_model(tmp_path / "model", "qwen3_moe")
    settings = {"freeze_moe_router": True}
    before, after, norm = run_on_ranks(ranks, _one_update, folder, layout, settings)[0]
    routers = {name for name in before if name.endswith("mlp.gate.weight")}
    assert routers and routers == {name for name in before if before[name].equal(after[name])}
    # What is left of the step, once the matrices' decay is taken out, is the reported gradient.
    gradients = [
        before[name] * (0.5 if before[name].ndim > 1 else 1) - after[name]
        for name in before.keys() - routers
    ]
    assert torch.cat([it.flatten() for it in gradients]).norm() == pytest.approx(norm, rel=1e-4)


def _xavier_adapters(folder):
    trainer = lora_trainer(folder, lora={"lora_A_init": "xavier"})
    return full_tensors(trainer, trained_parameters(trainer).items())


def test_xavier_adapters_have_xaviers_variance(model_folder):
    weights = run_on_ranks(1, _xavier_adapters, model_folder)[0]
    downs = [weight for name, weight in weights.items() if name.endswith(".down")]
    scaled = torch.cat([down.flatten() * (sum(down.shape) / 2) ** 0.5 for down in downs])
    assert scaled.std() == pytest.approx(1, abs=0.05) and scaled.abs().max() > 2.5
