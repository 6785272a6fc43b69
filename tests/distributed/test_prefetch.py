"""FSDP's all-gathers begin before they are needed, under EP and in a pipeline too."""

from collections import Counter
from unittest.mock import patch

import pytest
import torch
from torch.distributed.fsdp._fully_shard import _fsdp_param_group

from fixtures import tiny
from nemo_rl.parallel import parallelize
from tests.distributed.cases import axes, case
from tests.distributed.ranks import make_trainer, run_on_ranks, update
from tests.oracle import random_batch


def events_in_an_update(folder, settings):
    """List each all-gather, by the number of its block, and each start of a block's computation."""
    trainer, events = make_trainer(folder, dtensor_cfg=settings), []
    block_of = {}
    for number, block in enumerate(trainer.policy.model.blocks):
        block_of.update(dict.fromkeys(block.modules(), number))
        block.register_forward_pre_hook(lambda block, _: events.append(("run", block_of[block])))
    all_gather = _fsdp_param_group.foreach_all_gather

    def recorded(weights, *arguments):
        events.append(("gather", block_of.get(weights[0]._module_info.module)))
        return all_gather(weights, *arguments)

    with patch.object(_fsdp_param_group, "foreach_all_gather", recorded):
        update(trainer, random_batch(2, 1, longest=20))
    return events


def with_and_without_prefetch(folder, settings):
    with patch.object(parallelize, "prefetch_next_block"):
        without = events_in_an_update(folder, settings)
    return events_in_an_update(folder, settings), without


@pytest.mark.parametrize(
    ("family", "ranks", "settings"),
    [
        case("qwen3_moe", 2, axes(ep=2, activation_checkpointing=True), quick=True),
        case("nemotron_h", 4, axes(tp=2, sp=True, ep=2)),
    ],
)
def test_the_next_block_is_gathered_early_and_no_more_often(tmp_path, family, ranks, settings):
    folder = tiny.save_model(tmp_path, family)
    events, without = run_on_ranks(ranks, with_and_without_prefetch, folder, settings)[0]
    assert Counter(events) == Counter(without)

    def gathers_of_block_1(events, before):
        return events[: events.index(("run", before))].count(("gather", 1))

    assert gathers_of_block_1(without, before=0) == 0
    # Each unit is gathered once for the forward pass, and once for the backward pass.
    assert gathers_of_block_1(events, before=0) == events.count(("gather", 1)) / 2 > 0


def late_and_all_gathers(folder, settings):
    """Count the all-gathers that begin only with their own unit's backward pass, and all of them.

    The third count is that of the parts' backward passes.
    """
    trainer, counts = make_trainer(folder, dtensor_cfg=settings), Counter()
    group = _fsdp_param_group.FSDPParamGroup
    all_gather, pre_backward = _fsdp_param_group.foreach_all_gather, group.pre_backward
    in_blocks = {module for block in trainer.policy.model.blocks for module in block.modules()}

    def counted_gather(*arguments):
        counts["all"] += 1
        return all_gather(*arguments)

    def counted_pre_backward(unit, *arguments):
        is_ready = unit.is_unsharded or unit._all_gather_result is not None
        counts["late"] += unit.modules[0] in in_blocks and not is_ready
        pre_backward(unit, *arguments)

    with (
        patch.object(_fsdp_param_group, "foreach_all_gather", counted_gather),
        patch.object(group, "pre_backward", counted_pre_backward),
        patch.object(torch.autograd, "backward", wraps=torch.autograd.backward) as backward,
    ):
        update(trainer, random_batch(12, 1, longest=30))
    return counts["late"], counts["all"], backward.call_count


def with_and_without_backward_prefetch(folder, settings):
    with patch.object(parallelize, "prefetch_in_backward"):
        without = late_and_all_gathers(folder, settings)
    return late_and_all_gathers(folder, settings), without


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings"),
    [("llama", {}), ("qwen3_moe", {"ep": 2, "activation_checkpointing": True})],
)
def test_only_a_parts_last_block_is_gathered_late_for_its_backward_pass(tmp_path, family, settings):
    folder = tiny.save_model(tmp_path, family, num_hidden_layers=8)
    layout = axes(pp=2, virtual=2, **settings)
    for outcome in run_on_ranks(4, with_and_without_backward_prefetch, folder, layout):
        (late, gathers, passes), (late_without, gathers_without, _) = outcome
        assert late <= passes and late < late_without
        assert gathers <= gathers_without
