"""The fused dispatcher on CPU ranks. The matrices of gradients, replay and LoRA have it too."""

from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from fixtures import tiny
from nemo_rl.errors import UserError
from nemo_rl.parallel.dispatch import exchange
from nemo_rl.parallel.dispatch.exchange import Exchange, Transfer
from nemo_rl.parallel.dispatch.fused import FusedDispatcher
from nemo_rl.parallel.layout import Layout, check_layout
from nemo_rl.parallel.mesh import Mesh
from nemo_rl.policy.memory import token_budgets
from tests.dispatching import HOSTS, check_every_routing
from tests.distributed.cases import axes, case
from tests.distributed.ranks import (
    assert_equal_to_hf,
    loss_and_gradients,
    make_trainer,
    policy_config,
    run_on_ranks,
    update,
)
from tests.oracle import batch_of, random_batch

FUSED = axes(ep=2, dispatcher="fused")


@pytest.mark.parametrize(
    ("hosts", "node_size"),
    [case("one node", 4), case("two nodes", 2, quick=True), case("uneven nodes", 1)],
)
def test_no_routing_loses_a_token_or_a_gradient(hosts, node_size):
    assert run_on_ranks(4, check_every_routing, "cpu", [HOSTS[hosts]]) == [[node_size]] * 4


@pytest.mark.slow
def test_a_rank_with_no_sample_still_serves_its_experts(tmp_path):
    assert_equal_to_hf(tiny.save_model(tmp_path, "qwen3_moe"), batch_of([(5, 15)]), 2, 40, FUSED)


@pytest.mark.slow
def test_experts_may_be_narrower_than_the_model(tmp_path):
    folder = tiny.save_model(tmp_path, "nemotron_h", moe_latent_size=16)
    assert_equal_to_hf(folder, random_batch(2, 2), 2, 160, FUSED)


@pytest.mark.parametrize(("dispatcher", "logprob"), [("all_to_all", 4096), ("fused", 1024)])
def test_a_pass_with_no_gradient_is_no_larger_than_the_planned_one(dispatcher, logprob):
    packing = {"enabled": True, "train_mb_tokens": 1024, "logprob_mb_tokens": 4096}
    config = policy_config("-", axes(ep=2, dispatcher=dispatcher), sequence_packing=packing)
    assert token_budgets(config, None) == (1024, logprob)


def _sms_of_each_kernel(folder):
    trainer = make_trainer(folder, dtensor_cfg=FUSED, backend={"dispatcher_num_sms": 7})
    with (
        patch.object(exchange, "spread", wraps=exchange.spread) as spread,
        patch.object(exchange, "collect", wraps=exchange.collect) as collect,
    ):
        update(trainer, random_batch(2, 2))
    return [{call.args[-1] for call in kernel.call_args_list} for kernel in (spread, collect)]


@pytest.mark.slow
def test_the_kernels_that_move_tokens_get_the_configured_sms(tmp_path):
    folder = tiny.save_model(tmp_path, "qwen3_moe")
    assert run_on_ranks(2, _sms_of_each_kernel, folder) == [[{7}, {7}]] * 2


def test_a_misspelled_dispatcher_is_refused():
    with pytest.raises(UserError, match="dispatcher=fuse must be"):
        check_layout(Layout(dispatcher="fuse"), 1)


def _in_a_group_for_gpus_only():
    mesh = Mesh.build(Layout(), "cpu", dist.group.WORLD)
    mesh = replace(mesh, ep=replace(mesh.ep, group=dist.new_group(backend="cuda:gloo")))
    with pytest.raises(UserError, match="cpu:gloo,cuda:nccl"):
        FusedDispatcher(mesh, [], torch.device("cpu"))


def test_a_process_group_with_no_backend_for_cpus_is_refused():
    run_on_ranks(1, _in_a_group_for_gpus_only)


def _gradients_in_mxfp8(folder):
    fp8 = {"enabled": True, "recipe": "mxfp8", "emulate": True}
    return [
        loss_and_gradients(
            make_trainer(folder, dtensor_cfg=layout, precision="bfloat16", **more),
            random_batch(2, 2),
            160,
        )[1]
        for layout, more in ((FUSED, {"fp8_cfg": fp8}), (axes(ep=2), {"fp8_cfg": fp8}), (FUSED, {}))
    ]


@pytest.mark.slow
def test_experts_keep_their_fp8_kernel(tmp_path):
    folder = tiny.save_model(tmp_path, "qwen3_moe", num_experts_per_tok=8)
    outcomes = run_on_ranks(2, _gradients_in_mxfp8, folder)[0]
    fused, all_to_all, unrounded = (it["model.layers.1.mlp.experts.down_proj"] for it in outcomes)
    assert (fused - all_to_all).norm() < 0.5 * (fused - unrounded).norm()


def _events_in_an_update(folder):
    trainer, events = make_trainer(folder, dtensor_cfg=FUSED), []

    def noting(name, function):
        return lambda *args, **kwargs: events.append(name) or function(*args, **kwargs)

    for path, module in trainer.policy.model.named_modules():
        if path.endswith(("shared_expert", "shared_experts")):
            module.forward = noting("shared", module.forward)
    with (
        patch.object(Exchange, "dispatch", noting("dispatch", Exchange.dispatch)),
        patch.object(Exchange, "combine", noting("combine", Exchange.combine)),
        patch.object(Transfer, "__del__", lambda _: None),
        patch.object(Transfer, "wait", noting("wait", Transfer.wait)),
        patch.object(F, "grouped_mm", noting("matmul", F.grouped_mm)),
    ):
        update(trainer, random_batch(2, 1, longest=20))
    return " ".join(events)


@pytest.mark.parametrize("family", [case("qwen3_5_moe"), case("nemotron_h")])
def test_tokens_travel_during_the_shared_expert_and_the_weights_gradients(tmp_path, family):
    events = run_on_ranks(2, _events_in_an_update, tiny.save_model(tmp_path, family))[0]
    assert events.count("dispatch shared wait") == 2 == events.count("combine matmul matmul wait")
