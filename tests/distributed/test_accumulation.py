"""An update that comes in several calls equals the one that comes in a single call."""

from functools import partial

import pytest
import torch

from fixtures import tiny
from nemo_rl.config.grpo_sections import LossConfig
from nemo_rl.errors import RunStopped
from nemo_rl.losses.grpo import GRPOLoss
from nemo_rl.sampling import Sampling
from tests.distributed.cases import EVERYTHING, axes, case
from tests.distributed.ranks import (
    WITH_MOMENTUM,
    lora_trainer,
    make_trainer,
    own_micro_batches,
    randomize_adapters,
    run_on_ranks,
    spoil,
    whole_state,
)
from tests.oracle import assert_near, random_batch, weighted_likelihood, with_random_experts

BATCH = random_batch(4, 4, longest=30)
# The second has too few samples for all ranks, and the last gets no backward pass.
PIECES = [range(8, 14), [2], [0, 1, 3, 4, 5, 6, 7], [14, 15]]
FORWARD_ONLY = torch.arange(16) >= 14


def _two_updates(build, in_pieces, token_level):
    trainer = build()
    trainer.count_expert_load()
    if trainer.policy.lora:
        randomize_adapters(trainer)
    loss_fn = GRPOLoss(LossConfig(token_level_loss=token_level))
    batch = BATCH.with_columns("sample", excluded=FORWARD_ONLY)
    batch = batch.with_columns("target", reference_logprobs=batch["generation_logprobs"])
    if trainer.config.router_replay.enabled:
        batch = with_random_experts(batch, trainer.policy.model.routed_layers)
    *with_grad, forward_only = (own_micro_batches(trainer, batch.select(it)) for it in PIECES)
    before, updates = whole_state(trainer), []
    for _ in range(2):
        if not in_pieces:
            whole = own_micro_batches(trainer, batch.select(range(14)))
            updates.append(trainer.update(whole, Sampling(), loss_fn, forward_only))
            continue
        for micro_batches in with_grad:
            unrouted = [it.without("routed_experts") for it in micro_batches]
            trainer.logprobs(unrouted, Sampling(), model="reference")
            trainer.add_to_update(micro_batches, Sampling(), loss_fn)
        trainer.add_to_update([], Sampling(), loss_fn, forward_only)
        updates.append(trainer.finish_update())
    after = whole_state(trainer)
    moved = {name: tensor - before.get(name, 0) for name, tensor in after.items()}
    return updates, {name: change for name, change in moved.items() if change.any()}


def _both_ways(build, token_level):
    return [_two_updates(build, in_pieces, token_level) for in_pieces in (False, True)]


def trainer_with(folder, layout, lora=False, **settings):
    settings |= {"optimizer": WITH_MOMENTUM, "max_grad_norm": 0.1}
    if lora:
        return lora_trainer(folder, layout, **settings)
    return make_trainer(folder, frozen_models=["reference"], dtensor_cfg=layout, **settings)


REPLAY, AUX_LOSS = {"router_replay": {"enabled": True}}, {"router_aux_loss_coef": 0.1}


@pytest.mark.parametrize(
    ("family", "ranks", "layout", "settings", "token_level"),
    [
        case("llama", 2, axes(pp=2), {}, True, quick=True, id="tied pp2"),
        case("llama", 1, axes(), {}, False, id="one rank"),
        case("gemma3_text", 4, axes(replicas=2, cpu_offload=True), {}, False, id="hsdp offloaded"),
        case("qwen3_5_moe", 4, EVERYTHING, REPLAY, True, id="every axis replayed"),
        case("qwen3_moe", 2, axes(ep=2, dispatcher="fused"), AUX_LOSS, False, id="aux loss"),
        case("nemotron_h", 4, axes(pp=2, virtual=2, ep=2), AUX_LOSS, True, id="pp2 aux loss"),
        case("llama", 2, axes(), {"lora": True}, True, id="lora"),
    ],
)
def test_the_pieces_change_only_rounding(tmp_path, family, ranks, layout, settings, token_level):
    build = partial(trainer_with, tiny.save_model(tmp_path, family), layout, **settings)
    for whole, pieces in run_on_ranks(ranks, _both_ways, build, token_level):
        for expected, update in zip(whole[0], pieces[0], strict=True):
            assert update.applied and update.grad_norm > 0.1, "the gradient must be clipped"
            numbers = (expected.loss, expected.grad_norm)
            assert (update.loss, update.grad_norm) == pytest.approx(numbers, rel=1e-5)
            assert update.sums == pytest.approx(expected.sums, rel=1e-5)
        momenta = [
            {name: it for name, it in moved.items() if "/" in name} for _, moved in (pieces, whole)
        ]
        assert_near(*momenta, 1e-4)
        torch.testing.assert_close(pieces[1], whole[1], rtol=1e-3, atol=1e-6)


def _spoiled_in_the_first_call(folder):
    trainer = make_trainer(folder)
    before = whole_state(trainer)
    with trainer.policy.model.blocks[0].mlp.register_forward_hook(partial(spoil, "forward")):
        trainer.add_to_update([BATCH], Sampling(), weighted_likelihood)
    trainer.add_to_update([BATCH], Sampling(), weighted_likelihood)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("nemo_rl.policy.runner.MAX_NON_FINITE_UPDATES", 1)
        with pytest.raises(RunStopped, match=r"is model\.layers\.0, in the forward pass"):
            trainer.finish_update()
    return before, whole_state(trainer)


def test_a_nan_in_an_early_call_is_traced_and_changes_no_weight(model_folder):
    ((before, after),) = run_on_ranks(1, _spoiled_in_the_first_call, model_folder)
    torch.testing.assert_close(after, before, rtol=0, atol=0)
