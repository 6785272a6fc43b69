"""Async TP on CPU ranks. The matrices of gradients, compiled blocks and LoRA have it too."""

from collections import Counter
from contextlib import ExitStack
from unittest.mock import patch

import pytest
import torch.distributed as dist
import torch.distributed._symmetric_memory as symmetric_memory
from pydantic import ValidationError

from fixtures import tiny
from nemo_rl.errors import UserError
from nemo_rl.parallel import fused_matmuls
from nemo_rl.parallel.collectives import Axis
from nemo_rl.parallel.layout import Layout, check_layout
from nemo_rl.policy.memory_estimate import RankParameterCounts, transient_bytes
from tests import fused_linears
from tests.distributed.cases import ASYNC_TP, axes
from tests.distributed.ranks import make_trainer, policy_config, run_on_ranks, update
from tests.oracle import batch_of

GATHER, SCATTER = "_fused_all_gather_matmul_fallback", "_fused_matmul_reduce_scatter_fallback"


def _spy(stack, owner, name):
    original = getattr(owner, name)
    return stack.enter_context(patch.object(owner, name, autospec=True, side_effect=original))


def _workspace_bytes_needed():
    """Return the most that each of torch's two operations would need on a GPU."""
    with ExitStack() as stack:
        gather, scatter = (_spy(stack, symmetric_memory, name) for name in (GATHER, SCATTER))
        fused_linears.check_rows_of_changing_length("cpu")
    shards = [call.args[0] for call in gather.call_args_list]
    products = [call.args[0] @ call.args[1] for call in scatter.call_args_list]
    chunk = max(product.nbytes for product in products) // dist.get_world_size()
    return max(shard.nbytes for shard in shards), 2 * chunk


def test_rows_of_any_length_give_the_same_gradients_within_the_workspace():
    assert run_on_ranks(2, _workspace_bytes_needed)[0] == (fused_linears.WORKSPACE_BYTES,) * 2


def _calls_in_an_update(folder):
    counts = []
    for layout in (axes(tp=2, sp=True), ASYNC_TP):
        trainer = make_trainer(folder, dtensor_cfg=layout)
        watched = {GATHER: symmetric_memory, SCATTER: symmetric_memory}
        watched |= {"_all_gather": Axis, "_reduce_scatter": Axis}
        with ExitStack() as stack:
            spies = {name: _spy(stack, owner, name) for name, owner in watched.items()}
            update(trainer, batch_of([(5, 15)]))
        counts.append(Counter({name: spy.call_count for name, spy in spies.items()}))
    return counts


@pytest.mark.slow
def test_every_collective_of_a_block_is_fused_in_both_passes(tmp_path):
    plain, fused = run_on_ranks(2, _calls_in_an_update, tiny.save_model(tmp_path, "llama"))[0]
    each = 2 * 2 * 2  # There are two blocks, two split modules in each, and two passes.
    assert fused - plain == {GATHER: each, SCATTER: each}
    assert plain - fused == {"_all_gather": each, "_reduce_scatter": each}


def _on_hosts(folder, hosts):
    with patch.object(fused_matmuls, "gethostname", lambda: hosts[dist.get_rank()]):
        make_trainer(folder, dtensor_cfg=ASYNC_TP)


def _on_even_and_uneven_nodes(folder):
    _on_hosts(folder, "aabb")
    with pytest.raises(UserError, match=r"async_tensor_parallel=true .* 2 to 3 are on a and b"):
        _on_hosts(folder, "aaab")


@pytest.mark.slow
def test_every_rank_refuses_a_tp_group_that_spans_nodes(model_folder):
    run_on_ranks(4, _on_even_and_uneven_nodes, model_folder)


def _planned_bytes(folder):
    trainers = (make_trainer(folder, dtensor_cfg=it) for it in (axes(tp=2, sp=True), ASYNC_TP))
    return [
        [sum(peak) for peak in transient_bytes(RankParameterCounts.of(model), config, 2, 64)]
        for model, config in ((it.policy.model, it.config) for it in trainers)
    ]


@pytest.mark.slow
def test_the_plan_counts_the_workspace_at_every_peak(model_folder):
    for plain, overlapped in zip(*run_on_ranks(2, _planned_bytes, model_folder)[0], strict=True):
        assert 1 <= (overlapped - plain) / fused_matmuls.WORKSPACE_BYTES < 1.01


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"fp8_cfg": {"enabled": True}}, "fp8_cfg.enabled=true"),
        ({"backend": {"linear": "te"}}, "backend.linear=te"),
        ({"cuda_graph_scope": ["attn", "moe_router"]}, "cuda_graph_scope=attn"),
    ],
)
def test_another_kernel_for_the_linear_layers_is_refused_by_name(settings, named):
    with pytest.raises(ValidationError, match=f"async_tensor_parallel=true .* with {named};"):
        policy_config("-", ASYNC_TP, **settings)
    assert not policy_config("-", ASYNC_TP | axes(tp=1), **settings).layout.overlaps_tp


def test_it_is_refused_without_sequence_parallelism():
    with pytest.raises(UserError, match="set sequence_parallel=true"):
        check_layout(Layout(tensor_parallel_size=2, async_tensor_parallel=True), 2)
