"""Pipeline stages give the results of one stage, with every feature that has state of its own.

The matrices of gradients, replay, LoRA, images and the auxiliary loss have stages too.
"""

import math
from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from fixtures import tiny
from nemo_rl.errors import RunStopped, UserError
from nemo_rl.sampling import Sampling
from tests.distributed.cases import DEEP, SAVING, axes, case
from tests.distributed.ranks import (
    as_on_a_gpu,
    assert_equal_to_hf,
    full_tensors,
    gradients_with_dropout,
    loss_and_gradients,
    make_trainer,
    own_micro_batches,
    run_on_ranks,
    spoil,
    update,
    whole_state,
)
from tests.distributed.syncing import synced_weights
from tests.oracle import assert_near, hf_logprobs, random_batch, weighted_likelihood

BATCH = random_batch(4, 3, longest=40)
LAYOUTS = {
    "pp3": (3, axes(pp=3)),
    "pp2 interleaved": (2, axes(pp=2, virtual=3, activation_checkpointing=True)),
    "pp3 interleaved fsdp2 ep2 saving": (6, axes(pp=3, virtual=2, ep=2, **SAVING)),
    "pp2 interleaved tp2 ep2 without sp": (4, axes(pp=2, virtual=2, tp=2, ep=2)),
    "pp2 hsdp2 cp2": (8, axes(pp=2, replicas=2, cp=2)),
}


def deep_model(folder, family):
    return tiny.save_model(folder, family, **DEEP[family])


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        case(family, layout, quick=(family, layout) == ("gemma3_text", "pp2 interleaved"))
        for family in DEEP
        for layout in LAYOUTS
    ],
)
def test_no_schedule_changes_a_gradient(tmp_path, family, layout):
    """The micro-batches differ in length. Llama and Gemma3 tie their embeddings."""
    ranks, settings = LAYOUTS[layout]
    if family not in tiny.WITH_EXPERTS:
        settings = settings | {"expert_parallel_size": 1}
    assert_equal_to_hf(deep_model(tmp_path, family), BATCH, ranks, 90, settings)


@pytest.mark.slow
@pytest.mark.parametrize("budget", [10**6, 250])
def test_nor_do_fewer_micro_batches_than_stages(tmp_path, budget):
    assert_equal_to_hf(deep_model(tmp_path, "llama"), BATCH, 3, budget, axes(pp=3, virtual=2))


@pytest.mark.slow
def test_nor_do_compiled_blocks(tmp_path):
    settings = axes(pp=2, virtual=2, activation_checkpointing=True)
    assert_equal_to_hf(deep_model(tmp_path, "qwen3_5_moe"), BATCH, 2, 160, settings, as_on_a_gpu)


def _in_bfloat16(folders, settings):
    trainers = (make_trainer(it, dtensor_cfg=settings, precision="bfloat16") for it in folders)
    return [loss_and_gradients(trainer, BATCH, 160)[1] for trainer in trainers]


@pytest.mark.slow
def test_nor_do_messages_in_bfloat16(tmp_path):
    folders = [deep_model(tmp_path / family, family) for family in ("qwen3_5_moe", "nemotron_h")]
    (expected,) = run_on_ranks(1, _in_bfloat16, folders, axes())
    staged, _ = run_on_ranks(2, _in_bfloat16, folders, axes(pp=2, virtual=2))
    for of_stages, of_one in zip(staged, expected, strict=True):
        assert_near(of_stages, of_one, 1e-5)


def _links_in_each_batch(folder, settings):
    with patch.object(dist, "batch_isend_irecv", wraps=dist.batch_isend_irecv) as started:
        make_trainer(folder, dtensor_cfg=settings).warm_up(64)
    batches = (call.args[0] for call in started.call_args_list)
    return [{(it.op.__name__, it.group_peer) for it in batch} for batch in batches]


@pytest.mark.slow
def test_every_link_is_first_used_in_a_batch_that_waits_for_no_pass(tmp_path):
    """NCCL starts no transfer of a batch until it has connected all the batch's new links."""
    by_stage = run_on_ranks(3, _links_in_each_batch, deep_model(tmp_path, "llama"), axes(pp=3))
    for stage, (first, *later) in enumerate(by_stage):
        assert first == {(way, peer) for way in ("isend", "irecv") for peer in {0, 1, 2} - {stage}}
        assert later and all(links <= first for links in later)


@pytest.mark.slow
@pytest.mark.parametrize("excluded", [[], ["layers.0.*", "layers.1.*"]], ids=["all", "later"])
def test_a_recomputed_block_drops_out_what_its_own_micro_batch_did(tmp_path, excluded):
    folder, lora = deep_model(tmp_path, "llama"), {"dropout": 0.5, "exclude_modules": excluded}
    (expected,) = run_on_ranks(1, gradients_with_dropout, folder, axes(), lora)
    (undropped,) = run_on_ranks(1, gradients_with_dropout, folder, axes(), lora | {"dropout": 0})
    assert not any(torch.allclose(expected[name], undropped[name]) for name in expected)
    settings = axes(pp=2, virtual=2, activation_checkpointing=True)
    assert_near(run_on_ranks(2, gradients_with_dropout, folder, settings, lora)[0], expected, 1e-5)


def _train(folder, settings, resume_from, seeds, save_to):
    optimizer = {"kwargs": {"lr": 1e-3, "eps": 1e-5}}
    trainer = make_trainer(folder, dtensor_cfg=settings, optimizer=optimizer)
    trainer.warm_up(64)
    if resume_from:
        trainer.resume(resume_from, seeds[0])
    for seed in seeds:
        update(trainer, random_batch(4, 2, seed))
    trainer.copy_to_host(with_optimizer=True)
    trainer.save_host_copy(save_to)
    return whole_state(trainer), synced_weights(trainer)


@pytest.mark.parametrize("family", [case("llama"), case("nemotron_h")])
def test_a_checkpoint_resumes_under_any_other_number_of_stages(tmp_path, family):
    """NemotronV3's stages have different layers, and so need different process groups."""
    folder = deep_model(tmp_path / "model", family)
    ((unbroken, sent),) = run_on_ranks(
        1, _train, folder, axes(), None, [0, 1, 2, 3], tmp_path / "all"
    )
    layouts = [(6, axes(pp=3, tp=2)), (1, axes()), (2, axes(pp=2, virtual=2)), (4, axes(pp=4))]
    for step, (ranks, settings) in enumerate(layouts):
        earlier = tmp_path / str(step - 1) if step else None
        outcomes = run_on_ranks(
            ranks, _train, folder, settings, earlier, [step], tmp_path / str(step)
        )
    for state, synced in outcomes:
        assert_near(state, unbroken, 1e-4)
        assert_near(synced, sent, 1e-4)


def _passes_of_every_kind(folder, settings):
    trainer = make_trainer(folder, dtensor_cfg=settings, frozen_models=["reference"])
    trainer.count_expert_load()
    micro_batches = own_micro_batches(trainer, BATCH, 90)
    trained, forward_only = micro_batches[:3], micro_batches[3:]
    logprobs = [trainer.logprobs(micro_batches, Sampling(), name) for name in trainer.runners]
    logprobs.append(trainer.old_logprobs(trained, Sampling(), forward_only))
    outcome = trainer.update(trained, Sampling(), weighted_likelihood, forward_only)
    return logprobs, outcome, micro_batches


@pytest.mark.slow
def test_passes_with_no_gradient_and_the_metrics_are_those_of_one_stage(tmp_path):
    folder = deep_model(tmp_path, "nemotron_h")
    ((_, expected, micro_batches),) = run_on_ranks(1, _passes_of_every_kind, folder, axes())
    stock = torch.cat([hf_logprobs(tiny.hf_model(folder), it).detach() for it in micro_batches])
    *earlier, (logprobs, _, _) = outcomes = run_on_ranks(
        4, _passes_of_every_kind, folder, axes(pp=4)
    )
    assert len(micro_batches) > 3 and [it[0] for it in earlier] == [[None] * 3] * 3
    for of_model in logprobs:
        torch.testing.assert_close(of_model.sampled, stock, rtol=0, atol=1e-4)
    for _, outcome, _ in outcomes:
        assert outcome.sums == expected.sums and "expert_load/max_over_mean" in outcome.sums
        numbers = (outcome.loss, outcome.grad_norm, outcome.flops)
        assert numbers == pytest.approx((expected.loss, expected.grad_norm, expected.flops))


def _accumulated_twice(folder):
    trainer = make_trainer(folder, dtensor_cfg=axes(pp=2))
    gradients = []
    for _ in range(2):
        trainer.policy.accumulate_gradients([BATCH], Sampling(), weighted_likelihood)
        named = trainer.policy.model.named_parameters()
        gradients.append(full_tensors(trainer, [(name, weight.grad) for name, weight in named]))
    with pytest.raises(UserError, match="one stage of a pipeline"):
        trainer.policy.model(trainer.policy.pack(BATCH))
    return gradients


@pytest.mark.slow
def test_a_tied_embeddings_earlier_gradient_is_not_added_twice(model_folder):
    once, twice = run_on_ranks(2, _accumulated_twice, model_folder)[0]
    assert_near(twice, {name: 2 * gradient for name, gradient in once.items()}, 1e-6)


def _with_a_bad_block(folder, phase):
    trainer = make_trainer(folder, dtensor_cfg=axes(pp=3))
    if mlp := getattr(trainer.policy.model.model.layers[3], "mlp", None):
        mlp.register_forward_hook(partial(spoil, phase))
    assert not any(math.isfinite(update(trainer, BATCH).grad_norm) for _ in range(2))
    with pytest.raises(RunStopped) as stopped:
        update(trainer, BATCH)
    return str(stopped.value)


@pytest.mark.slow
@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_every_stage_skips_a_bad_update_and_names_its_layer(tmp_path, phase):
    (message,) = set(run_on_ranks(3, _with_a_bad_block, deep_model(tmp_path, "llama"), phase))
    assert f"is model.layers.3, in the {phase} pass" in message
