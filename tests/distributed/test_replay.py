"""Replayed experts give the gradients of stock transformers when its routers are forced alike."""

import json

import pytest
import torch

from fixtures import tiny
from nemo_rl.sampling import Sampling
from tests.distributed.cases import axes, case
from tests.distributed.ranks import (
    as_on_a_gpu,
    loss_and_gradients,
    make_trainer,
    run_on_ranks,
    update,
)
from tests.oracle import (
    agent_batch,
    assert_near,
    force_stock_routers,
    hf_gradients,
    random_batch,
    with_experts_by_token,
    with_random_experts,
)

ROUTERS = {
    "qwen3_moe": 1,
    "qwen3_5_moe": 2,
    "nemotron_h": 2,
    "glm4_moe": 1,
    "minimax_m2": 2,
    "mixtral": 2,
    "gpt_oss": 2,
    "deepseek_v3": 1,
    "gemma4": 2,
}
LAYOUTS = {
    "one": (1, axes()),
    "fsdp2 cp2 ep4 saving": (4, axes(cp=2, ep=4, activation_checkpointing=True)),
    "tp2 ep2": (2, axes(tp=2, ep=2)),
    "tp2 sp cp2 ep2": (4, axes(tp=2, sp=True, cp=2, ep=2)),
    "pp2 ep2 saving": (4, axes(pp=2, ep=2, activation_checkpointing=True)),
    "pp2 ep2 fused": (4, axes(pp=2, ep=2, dispatcher="fused")),
    "pp2 ep2 fused saving": (
        4,
        axes(pp=2, ep=2, dispatcher="fused", activation_checkpointing=True),
    ),
}
QUICK = {("qwen3_moe", "fsdp2 cp2 ep4 saving"), ("nemotron_h", "one")}


def replayed(folder, batch, settings):
    trainer = make_trainer(folder, dtensor_cfg=settings, router_replay={"enabled": True})
    return loss_and_gradients(trainer, batch, 48)


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        case(family, layout, quick=(family, layout) in QUICK)
        for family in ROUTERS
        for layout in LAYOUTS
    ],
)
def test_gradients_follow_the_given_experts(tmp_path, monkeypatch, family, layout):
    folder, (ranks, settings) = tiny.save_model(tmp_path, family), LAYOUTS[layout]
    batch = with_random_experts(random_batch(3, 3), ROUTERS[family])
    unforced, _ = hf_gradients(folder, batch)
    force_stock_routers(monkeypatch, batch)
    expected_loss, expected = hf_gradients(folder, batch)
    assert expected_loss != pytest.approx(unforced, rel=1e-4)
    for loss, gradients, _ in run_on_ranks(ranks, replayed, folder, batch, settings):
        assert loss == pytest.approx(expected_loss, rel=1e-5)
        assert_near(gradients, expected, 1e-4)


def replayed_in_one_row(folder, batch, settings):
    trainer = make_trainer(folder, dtensor_cfg=settings, router_replay={"enabled": True})
    return len(trainer.policy.pack(batch).tokens), loss_and_gradients(trainer, batch, 4096)[1]


@pytest.mark.parametrize("family", [case("qwen3_moe"), case("qwen3_5_moe", quick=True)])
def test_a_prefix_is_shared_only_as_far_as_its_experts_agree(tmp_path, monkeypatch, family):
    folder = tiny.save_model(tmp_path, family)
    batch = with_experts_by_token(agent_batch(2), ROUTERS[family])
    force_stock_routers(monkeypatch, batch)
    expected = hf_gradients(folder, batch)[1]
    length, gradients = run_on_ranks(2, replayed_in_one_row, folder, batch, axes(cp=2))[0]
    assert length < 0.7 * len(batch.tokens)
    assert_near(gradients, expected, 1e-4)


def collectives_in_two_updates(folder, batch):
    """Return each collective's group and operation, as the flight recorder has them."""
    as_on_a_gpu()
    layout = axes(cp=2, ep=2, activation_checkpointing=True)
    trainer = make_trainer(
        folder, precision="bfloat16", dtensor_cfg=layout, router_replay={"enabled": True}
    )
    assert all(update(trainer, batch).applied for _ in range(2))
    entries = json.loads(torch._C._distributed_c10d._dump_fr_trace_json())["entries"]
    return [(entry["process_group"], entry["profiling_name"]) for entry in entries]


@pytest.mark.slow
def test_compiled_and_recomputed_blocks_issue_their_collectives_in_one_order(tmp_path):
    """NCCL hangs if two ranks do not. Each rank compiles for itself, and for other lengths."""
    folder = tiny.save_model(tmp_path, "qwen3_5_moe")
    batch = with_random_experts(random_batch(3, 3), ROUTERS["qwen3_5_moe"])
    first, second = run_on_ranks(2, collectives_in_two_updates, folder, batch)
    assert first == second and "gloo:all_to_all" in {operation for _, operation in first}


def with_and_without(folder, batch):
    plain, replaying = make_trainer(folder), make_trainer(folder, router_replay={"enabled": True})
    bare = batch.without("routed_experts")
    passes = [(plain, bare), (replaying, batch), (replaying, bare)]
    return [trainer.logprobs([micro_batch], Sampling()).sampled for trainer, micro_batch in passes]


def test_a_batch_with_no_experts_is_routed_as_ever(tmp_path):
    batch = with_random_experts(random_batch(2, 2), ROUTERS["qwen3_moe"])
    folder = tiny.save_model(tmp_path, "qwen3_moe")
    ((plain, forced, after),) = run_on_ranks(1, with_and_without, folder, batch)
    assert (forced - plain).abs().max() > 1e-3
    torch.testing.assert_close(after, plain)
