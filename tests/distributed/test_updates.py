"""What an optimizer step does, and when it is not taken."""

import math
from functools import partial

import pytest
import torch
import torch.distributed as dist

from fixtures import tiny
from nemo_rl.batch.microbatches import split_forward_only
from nemo_rl.config.grpo_sections import LossConfig
from nemo_rl.errors import RunStopped
from nemo_rl.losses.grpo import GRPOLoss
from nemo_rl.parallel.shards import local
from nemo_rl.policy.memory import CpuOffload
from nemo_rl.sampling import Sampling
from tests.distributed.cases import axes, case
from tests.distributed.ranks import (
    WITH_MOMENTUM,
    make_trainer,
    own_micro_batches,
    run_on_ranks,
    update,
    whole_state,
)
from tests.oracle import assert_near, hf_gradients, random_batch, weighted_likelihood

BATCH = random_batch(4, 4)


def _hundred_small_steps(folder):
    adam = {"name": "torch.optim.Adam", "kwargs": {"lr": 1e-6}}
    trainer = make_trainer(folder, precision="bfloat16", optimizer=adam, max_grad_norm=None)
    weight = trainer.policy.model.model.norm.weight
    local(weight).fill_(1)
    for _ in range(100):
        weight.grad = torch.ones_like(weight)
        trainer.policy.apply_gradients(1)
    return local(weight)


def test_small_updates_are_not_rounded_away_under_bfloat16(model_folder):
    for weight in run_on_ranks(2, _hundred_small_steps, model_folder):
        assert weight.tolist() == pytest.approx([0.9999] * len(weight), abs=2e-6)


def _one_sgd_step(folder, limit):
    sgd = {"name": "torch.optim.SGD", "kwargs": {"lr": 1.0}}
    trainer = make_trainer(folder, optimizer=sgd, max_grad_norm=limit)
    before = whole_state(trainer)
    norm = update(trainer, BATCH).grad_norm
    return norm, {name: before[name] - after for name, after in whole_state(trainer).items()}


@pytest.mark.parametrize("limit", [None, 0.5, 1000.0])
def test_the_step_is_the_clipped_gradient_and_the_norm_is_from_before(model_folder, limit):
    _, gradients = hf_gradients(model_folder, BATCH)
    expected_norm = torch.nn.utils.get_total_norm(gradients.values()).item()
    assert 0.5 < expected_norm < 1000
    norm, moved = run_on_ranks(2, _one_sgd_step, model_folder, limit)[0]
    assert norm == pytest.approx(expected_norm, rel=1e-5)
    scale = 0.5 / expected_norm if limit == 0.5 else 1
    assert_near(moved, {name: scale * gradient for name, gradient in gradients.items()}, 1e-3)


def _spoiled(block, value, logprobs, batch):
    """One gradient in the middle of the model, on one rank."""
    if dist.get_rank() == 1:
        hook = block.post_attention_layernorm.gathered.register_hook(
            lambda gradient: hook.remove() or gradient * value
        )
    return weighted_likelihood(logprobs, batch)


def _bad_updates(folder, value):
    trainer = make_trainer(folder)
    block = trainer.policy.model.blocks[1]
    block.post_attention_layernorm.register_forward_hook(
        lambda norm, *_: vars(norm).update(gathered=norm.weight)
    )
    bad = partial(_spoiled, block, value)
    update(trainer, BATCH)
    before = whole_state(trainer)
    applied = [update(trainer, BATCH, bad).applied for _ in range(2)]
    torch.testing.assert_close(whole_state(trainer), before, rtol=0, atol=0)
    applied.append(update(trainer, BATCH).applied)
    applied += [update(trainer, BATCH, bad).applied for _ in range(2)]
    with pytest.raises(RunStopped) as stop:
        update(trainer, BATCH, bad)
    return applied, str(stop.value)


@pytest.mark.parametrize("value", [math.nan, case(math.inf)])
def test_a_bad_gradient_on_one_rank_is_skipped_by_all_and_three_stop_the_run(model_folder, value):
    for applied, message in run_on_ranks(2, _bad_updates, model_folder, value):
        assert applied == [False, False, True, False, False]
        assert (
            "the first bad parameter is model.layers.1.post_attention_layernorm.weight" in message
        )


def _weightless(logprobs, batch):
    loss = weighted_likelihood(logprobs, batch)
    return loss._replace(total=0 * loss.total, weight=0 * loss.weight)


def _update_with_nothing_valid(folder):
    trainer = make_trainer(folder)
    before = whole_state(trainer)
    outcome = update(trainer, BATCH, _weightless)
    torch.testing.assert_close(whole_state(trainer), before, rtol=0, atol=0)
    return outcome.applied, outcome.loss


def test_an_update_with_no_valid_token_changes_nothing(model_folder):
    assert run_on_ranks(1, _update_with_nothing_valid, model_folder) == [(False, 0.0)]


def _two_updates(folder, interrupt):
    trainer = make_trainer(folder, frozen_models=["reference"])
    reference = trainer.logprobs([BATCH], Sampling(), model="reference").sampled
    update(trainer, BATCH)
    if interrupt:
        trainer.logprobs([BATCH], Sampling())
        offload = CpuOffload()
        offload.offload(trainer.policy.model.parameters())
        assert not any(
            local(weight).untyped_storage().nbytes() for weight in trainer.policy.model.parameters()
        )
        offload.restore()
    update(trainer, BATCH)
    assert torch.equal(trainer.logprobs([BATCH], Sampling(), model="reference").sampled, reference)
    return whole_state(trainer)


def test_a_logprob_pass_and_a_stay_in_host_memory_change_nothing(tmp_path):
    folder = tiny.save_model(tmp_path, "qwen3")
    plain, interrupted = (
        run_on_ranks(2, _two_updates, folder, interrupt)[0] for interrupt in (False, True)
    )
    torch.testing.assert_close(interrupted, plain, rtol=0, atol=0)


def _norm_of_stated_gradients(folder):
    trainer = make_trainer(folder, dtensor_cfg=axes(tp=2, ep=2))
    for weight in trainer.policy.model.parameters():
        weight.grad = torch.zeros_like(weight)
    gradients = {
        name: local(weight.grad) for name, weight in trainer.policy.model.named_parameters()
    }
    gradients["model.layers.1.mlp.experts.down_proj"][0, 0, 0] = 3 + dist.get_rank()
    gradients["model.norm.weight"][0] = 12
    return trainer.policy.apply_gradients(1)


def test_the_norm_counts_every_expert_and_each_copy_once(tmp_path):
    folder = tiny.save_model(tmp_path, "qwen3_moe")
    assert run_on_ranks(2, _norm_of_stated_gradients, folder) == [13, 13]


def _norm_of_a_large_gradient(folder):
    trainer = make_trainer(folder)
    table = trainer.policy.model.vocabulary_tables[0].weight
    table.grad = torch.full_like(table, 0.1)
    return trainer.policy.apply_gradients(1)


def test_the_norm_of_a_large_shard_is_exact(tmp_path):
    folder = tiny.save_model(tmp_path, vocab_size=2**18)
    assert run_on_ranks(1, _norm_of_a_large_gradient, folder) == [pytest.approx(409.6, rel=1e-6)]


def _two_grpo_updates(folder, zeros, skipping):
    trainer = make_trainer(folder, dtensor_cfg=axes(tp=2, sp=True, ep=2), optimizer=WITH_MOMENTUM)
    loss, updates = GRPOLoss(LossConfig(reference_policy_kl_penalty=0)), []
    for zeroed in (8, zeros):
        batch = random_batch(4, 4, longest=60)
        kept = batch.for_each_target(torch.arange(16) >= zeroed)
        batch = batch.with_columns("target", advantages=batch["advantages"] * kept)
        with_grad, skipped = split_forward_only(batch, loss.zero_gradient(batch) & skipping)
        with_grad = batch.select(with_grad)
        forward_only = own_micro_batches(trainer, batch.select(skipped), 999) if skipped else []
        updates.append(
            trainer.update(
                own_micro_batches(trainer, with_grad, 999), Sampling(top_p=0.9), loss, forward_only
            )
        )
    return updates, whole_state(trainer)


@pytest.mark.parametrize("zeros", [case(5, id="some", quick=True), case(16, id="all")])
def test_leaving_out_the_backward_pass_of_zero_advantages_changes_only_the_work(tmp_path, zeros):
    folder = tiny.save_model(tmp_path, "qwen3_moe")
    plain, quick = (
        run_on_ranks(4, _two_grpo_updates, folder, zeros, skipping)[0] for skipping in (False, True)
    )
    assert_near(quick[1], plain[1], 1e-5)
    for before, after in zip(plain[0], quick[0], strict=True):
        assert (after.loss, after.grad_norm) == pytest.approx((before.loss, before.grad_norm), 1e-5)
        assert after.sums == pytest.approx(before.sums, rel=1e-5)
    assert sum(step.flops for step in quick[0]) < 0.9 * sum(step.flops for step in plain[0])
