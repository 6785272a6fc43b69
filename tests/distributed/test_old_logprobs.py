"""Unchanged weights give a ratio of exactly 1, in a step's later updates too."""

from types import SimpleNamespace

import pytest
import torch

from fixtures import tiny
from nemo_rl.policy import model_group, worker_group
from nemo_rl.sampling import Sampling
from tests.distributed.cases import axes, case
from tests.distributed.ranks import (
    WITH_MOMENTUM,
    as_on_a_gpu,
    make_trainer,
    own_micro_batches,
    run_on_ranks,
    update,
    whole_state,
)
from tests.oracle import random_batch, weighted_likelihood


def policy_around(trainer):
    """The controller's `Policy`, calling one trainer in this process."""
    worker = SimpleNamespace(call=lambda method, *args: method(trainer, *args))
    cluster = SimpleNamespace(spawn=lambda *_: worker, nodes=[SimpleNamespace(gpu_ids=[])])
    policy = worker_group.Policy(cluster, trainer.config, [(0, 0)])
    policy.budgets, policy._min_shared_prefix = SimpleNamespace(train=90, logprob=400), 1
    policy._models = list(trainer.runners)
    model_group.results = list
    return policy


def _gaps_in_an_update(folder):
    as_on_a_gpu()
    policy, gaps = policy_around(make_trainer(folder, precision="bfloat16")), []

    class Recording:
        def __call__(self, logprobs, micro_batch):
            gaps.append(logprobs.sampled.detach() - micro_batch["old_logprobs"])
            return weighted_likelihood(logprobs, micro_batch)

        def zero_gradient(self, batch):
            return torch.arange(len(batch)) % 3 == 0

    batch = random_batch(4, 4, longest=30)
    old = policy.old_logprobs(batch, Sampling(0.7), Recording()).sampled
    with_old = batch.with_columns("target", old_logprobs=old)
    policy._start_update(with_old, Sampling(0.7), Recording())()
    return torch.cat(gaps), policy.logprobs(batch, Sampling(0.7)).sampled - old


@pytest.mark.slow
def test_old_logprobs_are_those_of_the_update_bit_for_bit(tmp_path):
    folder = tiny.save_model(tmp_path, "gemma3_text", num_hidden_layers=2)
    ((gaps, gaps_without_gradients),) = run_on_ranks(1, _gaps_in_an_update, folder)
    assert len(gaps) == len(gaps_without_gradients) and not gaps.any()
    assert gaps_without_gradients.any()


def _ask_for_a_misspelled_model(folder):
    policy = policy_around(make_trainer(folder, frozen_models=["reference"]))
    policy._workers[0].call = lambda *_: pytest.fail("a worker was called")
    with pytest.raises(
        ValueError, match="no model named 'refrence'; choose from policy, reference"
    ):
        policy.logprobs(random_batch(2, 2), Sampling(), model="refrence")


def test_the_controller_refuses_an_unknown_model_before_it_calls_a_worker(model_folder):
    run_on_ranks(1, _ask_for_a_misspelled_model, model_folder)


def _two_updates(folder, settings, takes_old_logprobs):
    trainer = make_trainer(folder, dtensor_cfg=settings, optimizer=WITH_MOMENTUM)
    for seed in (0, 1):
        batch = random_batch(4, 2, seed)
        if takes_old_logprobs:
            trainer.old_logprobs(own_micro_batches(trainer, batch, 24), Sampling())
        update(trainer, batch)
    return whole_state(trainer)


def _with_and_without(folder, settings):
    return [_two_updates(folder, settings, takes) for takes in (True, False)]


@pytest.mark.parametrize(
    ("ranks", "settings"), [(1, axes()), case(2, axes(ep=2, activation_checkpointing=True))]
)
def test_a_pass_that_gets_no_backward_pass_leaves_no_trace(tmp_path, ranks, settings):
    folder = tiny.save_model(tmp_path, "qwen3_moe")
    with_old, without = run_on_ranks(ranks, _with_and_without, folder, settings)[0]
    torch.testing.assert_close(with_old, without, rtol=0, atol=0)
