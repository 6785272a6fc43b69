"""On NCCL too, the passes of a pipeline interleave without using each other's state."""

import pytest
import torch

from fixtures import gpu_shapes, tiny
from tests.distributed.cases import DEEP, axes
from tests.distributed.ranks import gradients_with_dropout, loss_and_gradients, make_trainer
from tests.gpu.several.setups import DEVICE, on_ranks
from tests.gpu.support import assert_near, assert_same_outcome
from tests.oracle import (
    force_stock_routers,
    hf_gradients_and_norm,
    random_batch,
    with_random_experts,
)

pytestmark = pytest.mark.slow

BATCH = random_batch(4, 3, longest=40)
INTERLEAVED = axes(pp=2, virtual=2, activation_checkpointing=True)
ROUTERS = {"qwen3_5_moe": 6, "nemotron_h": 2}


def _outcomes(folder, batch, layouts):
    replay = {"enabled": "routed_experts" in batch}
    trainers = (
        make_trainer(folder, DEVICE, dtensor_cfg=it, router_replay=replay) for it in layouts
    )
    return [loss_and_gradients(trainer, batch, 90) for trainer in trainers]


@pytest.mark.parametrize("family", DEEP)
def test_interleaving_changes_no_gradient_and_replays_each_micro_batchs_own_experts(
    tmp_path, monkeypatch, family
):
    folder = gpu_shapes.save_model(tmp_path, family, **DEEP[family])
    batch, layouts = BATCH, [INTERLEAVED]
    if family in ROUTERS:
        batch = with_random_experts(BATCH, ROUTERS[family])
        force_stock_routers(monkeypatch, batch)
        with_ep = INTERLEAVED | {"expert_parallel_size": 2}
        layouts = [with_ep, with_ep | {"dispatcher": "fused"}]
    expected = hf_gradients_and_norm(folder, batch)
    for of_rank in on_ranks(4, _outcomes, folder, batch, layouts):
        for outcome in of_rank:
            assert_same_outcome(outcome, expected)


def _with_dropouts(folder, layout, dropouts):
    return [gradients_with_dropout(folder, layout, {"dropout": it}, DEVICE) for it in dropouts]


def test_a_recomputed_block_drops_out_what_its_own_micro_batch_did(tmp_path):
    folder = tiny.save_model(tmp_path, "llama", **DEEP["llama"])
    ((expected, undropped),) = on_ranks(1, _with_dropouts, folder, axes(), [0.5, 0])
    assert not any(torch.allclose(expected[name], undropped[name]) for name in expected)
    for (gradients,) in on_ranks(2, _with_dropouts, folder, INTERLEAVED, [0.5]):
        assert_near(gradients, expected, 1e-5)
