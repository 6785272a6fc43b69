"""A router's bias follows the load that transformers counts, under every layout."""

import pytest
import torch

from fixtures import tiny
from tests.distributed.cases import EVERYTHING, axes, case
from tests.distributed.ranks import make_trainer, run_on_ranks, update, whole_state
from tests.oracle import random_batch

RATE = 0.02
BATCHES = [random_batch(3, 3, longest=40), random_batch(2, 2, longest=30)]
FROZEN = {"kwargs": {"lr": 0.0}}


def _biases(named):
    return {name: it.clone() for name, it in named.items() if name.endswith("correction_bias")}


def _expected(folder):
    """Return the biases after each of `BATCHES`, counting one sample at a time."""
    model, counts, history = tiny.hf_model(folder), {}, []

    def count(router, inputs, output):
        counts[router] = counts.get(router, 0) + output[2].flatten().bincount(minlength=8)

    for module in model.modules():
        if hasattr(module, "e_score_correction_bias"):
            module.register_forward_hook(count)
    for batch in BATCHES:
        counts.clear()
        for tokens in batch.samples()[0]:
            model(tokens[None, :-1].long(), use_cache=False)
        for router, load in counts.items():
            router.e_score_correction_bias += RATE * (load.float().mean() - load).sign()
        history.append(_biases(model.state_dict()))
    return history


def _trained(folder, layout):
    trainer = make_trainer(folder, dtensor_cfg=layout, optimizer=FROZEN)
    trainer.count_expert_load(RATE)
    history = []
    for batch in BATCHES:
        update(trainer, batch)
        history.append(_biases(whole_state(trainer)))
    return history


@pytest.mark.parametrize(
    ("family", "ranks", "layout"),
    [
        case("nemotron_h", 1, axes(), quick=True),
        case("nemotron_h", 4, EVERYTHING),
        case("nemotron_h", 4, axes(pp=2, ep=2, cpu_offload=True)),
        case("glm4_moe", 4, axes(tp=2, replicas=2)),
    ],
)
def test_no_layout_changes_the_bias_on_any_rank(tmp_path, family, ranks, layout):
    expected = _expected(tiny.save_model(tmp_path, family))
    for history in run_on_ranks(ranks, _trained, tmp_path, layout):
        torch.testing.assert_close(history, expected, rtol=0, atol=1e-7)


def _after_a_skipped_update(folder):
    trainer = make_trainer(folder)
    trainer.count_expert_load(RATE)
    before = _biases(whole_state(trainer))
    batch = random_batch(2, 2)
    batch["advantages"].fill_(torch.nan)
    assert not update(trainer, batch).applied
    return before, _biases(whole_state(trainer))


@pytest.mark.slow
def test_a_skipped_update_leaves_the_bias(tmp_path):
    (outcome,) = run_on_ranks(1, _after_a_skipped_update, tiny.save_model(tmp_path, "nemotron_h"))
    torch.testing.assert_close(*outcome, rtol=0, atol=0)
