"""Under EP the host waits in every block, so the next block's all-gathers must begin before it."""

from collections import Counter
from unittest.mock import patch

import pytest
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
