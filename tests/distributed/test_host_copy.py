"""A checkpoint that is written during training holds the state at the moment of its copy."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.distributed as dist

from fixtures import tiny
from nemo_rl.checkpoint import host_copy, shard_writer
from tests.distributed.cases import axes, case
from tests.distributed.ranks import full_tensors, make_trainer, run_on_ranks, update
from tests.functional.outputs import assert_same_state
from tests.oracle import random_batch

FILE_BYTES = 20_000
ADAM = "torch.optim.AdamW"


class KeepsRowSums(torch.optim.Adam):
    """Like a factored optimizer, this has sharded state that is not shaped like its parameter."""

    def step(self):
        super().step()
        for parameter, state in self.state.items():
            if parameter.ndim == 2:
                state["row_sums"] = parameter.grad.sum(1)


def _train_while_saving(model, folder, settings):
    """Save one state in both ways. One update precedes the write, and another runs beside it."""
    host_copy._LARGE_BYTES = 2000  # A tiny model then has buffers of both kinds.
    trainer = make_trainer(model, **settings)
    trainer.copy_to_host(with_optimizer=True)  # The optimizer has no state yet.
    for seed in range(2):
        update(trainer, random_batch(4, 2, seed))
        trainer.copy_to_host(with_optimizer=True)
    trainer.save(folder / "blocking/policy", with_optimizer=True)

    shard_writer.FILE_BYTES = FILE_BYTES
    update(trainer, random_batch(4, 2, 2))
    # Rank 0 begins to save before this update and the others after it, so the two threads'
    # collectives come in different orders on different ranks.
    save = partial(trainer.save_host_copy, folder / "background/policy")
    with ThreadPoolExecutor(1) as background:
        saving = background.submit(save) if dist.get_rank() == 0 else None
        update(trainer, random_batch(4, 2, 3))
        (saving or background.submit(save)).result()

    resumed = make_trainer(model, **settings)
    resumed.resume(folder / "background/policy", 2)
    for seed in (2, 3):
        update(resumed, random_batch(4, 2, seed))
    return [
        full_tensors(each, each.policy.model.state_dict().items()) for each in (resumed, trainer)
    ]


@pytest.mark.parametrize(
    ("family", "ranks", "layout", "optimizer"),
    [
        case("llama", 2, axes(), ADAM, quick=True),
        case("llama", 2, axes(), f"{__name__}.KeepsRowSums"),
        case("qwen3_5_moe", 2, axes(tp=2, ep=2), ADAM),
        case("llama", 4, {"dp_replicate_size": 2, "cpu_offload": True}, ADAM),
    ],
)
def test_later_updates_do_not_leak_into_a_checkpoint(tmp_path, family, ranks, layout, optimizer):
    model = tiny.save_model(tmp_path / "model", family)
    settings = {
        "dtensor_cfg": layout,
        "optimizer": {"name": optimizer, "kwargs": {"lr": 1e-2}},
    }
    resumed, unbroken = run_on_ranks(ranks, _train_while_saving, model, tmp_path, settings)[0]
    assert_same_state(tmp_path / "background", tmp_path / "blocking")
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)
    assert len([*tmp_path.glob("blocking/policy/optimizer/*.distcp")]) == ranks
    assert len([*tmp_path.glob("background/policy/optimizer/*.distcp")]) > ranks
