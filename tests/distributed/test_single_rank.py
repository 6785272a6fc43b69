"""A lone rank keeps its weights gathered and takes its gradients past FSDP. Two ranks do not."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fixtures import tiny
from nemo_rl.api import clip_grad_norm, parameter_groups
from nemo_rl.kernels import compiling, selection
from nemo_rl.parallel import single_rank
from nemo_rl.parallel.shards import local
from nemo_rl.sampling import Sampling
from tests.distributed.cases import case
from tests.distributed.ranks import (
    WITH_MOMENTUM,
    loss_and_gradients,
    make_trainer,
    own_micro_batches,
    run_on_ranks,
    update,
    whole_state,
)
from tests.oracle import assert_near, random_batch, weighted_likelihood


def _logprobs_between_updates(folder, scratch):
    """Each change of the weights comes straight after a pass that had no backward pass."""
    trainer = make_trainer(folder, optimizer=WITH_MOMENTUM)
    seen = []

    def look():
        seen.append(trainer.logprobs([random_batch(2, 2)], Sampling()).sampled)

    trainer.save(scratch, with_optimizer=False)
    look()
    for seed in (1, 2):
        micro_batches = own_micro_batches(trainer, random_batch(8, 4, seed=seed))
        assert len(micro_batches) > 1
        sums = trainer.policy.accumulate_gradients(micro_batches, Sampling(), weighted_likelihood)
        look()
        trainer.policy.apply_gradients(sums["weight"])
        trainer.policy.optimizer.zero_grad()
        look()
    trainer.resume(scratch, 0)
    look()
    return dict(enumerate(seen))


@pytest.mark.parametrize("family", ["llama", case("nemotron_h")])
def test_every_pass_sees_the_present_weights(tmp_path, family):
    folder = tiny.save_model(tmp_path / "model", family)
    alone, sharded = (
        run_on_ranks(ranks, _logprobs_between_updates, folder, tmp_path / str(ranks))[0]
        for ranks in (1, 2)
    )
    assert_near(alone, sharded, 1e-4)
    assert (alone[2] - alone[1]).abs().max() > 0.01
    assert torch.equal(alone[5], alone[0])


def _state_after_an_update(folder, warm):
    trainer = make_trainer(folder, optimizer=WITH_MOMENTUM, max_total_sequence_length=32)
    if warm:
        trainer.warm_up(64)
    update(trainer, random_batch(4, 4))
    return whole_state(trainer)


@pytest.mark.parametrize("ranks", [1, 2])
def test_warming_up_changes_nothing(tmp_path, ranks):
    folder = tiny.save_model(tmp_path, "qwen3_moe")
    cold, warm = (run_on_ranks(ranks, _state_after_an_update, folder, warms)[0] for warms in (0, 1))
    torch.testing.assert_close(warm, cold, rtol=0, atol=0)


def _gradients_widened_both_ways(folder):
    """Return the gradients of several micro-batches from each way, and how much was compiled."""
    trainers = [make_trainer(folder, precision="bfloat16") for _ in range(2)]
    plain = loss_and_gradients(trainers[0], random_batch(8, 4), 64)[1]
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph.forward

    single_rank._COMPILED_FROM, compiling._BACKEND = 2, backend
    selection.compiles = lambda _: True
    compiled = loss_and_gradients(trainers[1], random_batch(8, 4), 64)[1]
    return plain, compiled, sum("grad" in it.code and "logits" not in it.code for it in graphs)


def test_two_compiled_kernels_widen_and_add_gradients_of_every_shape(tmp_path):
    folder = tiny.save_model(tmp_path, "qwen3_moe")
    ((plain, compiled, graphs),) = run_on_ranks(1, _gradients_widened_both_ways, folder)
    torch.testing.assert_close(compiled, plain, rtol=0, atol=0)
    assert graphs == 2


class _Reads(TorchDispatchMode):
    """This lists the operations that read `master`, each with the dtype of its result."""

    def __init__(self, master):
        super().__init__()
        self.address, self.seen = local(master).data_ptr(), []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        if any(type(it) is torch.Tensor and it.data_ptr() == self.address for it in args):
            self.seen.append((operation, result.dtype))
        return result


def _casts_and_gradients(folder):
    """Run the same micro-batches in one call, and then each in a call of its own."""
    outcomes = []
    for together in (True, False):
        trainer = make_trainer(folder, precision="bfloat16")
        runner, batches = trainer.policy, own_micro_batches(trainer, random_batch(8, 4))
        runner.predict(batches[:1], Sampling())  # FSDP sets itself up in its first pass.
        with _Reads(runner.model.blocks[0].mlp.up_proj.weight) as reads:
            for given in [batches] if together else [[batch] for batch in batches]:
                runner.add_to_update(given, Sampling(), weighted_likelihood)
                runner.predict(given, Sampling())
        gradients = {name: local(it.grad) for name, it in runner.model.named_parameters()}
        outcomes.append(([(str(name), dtype) for name, dtype in reads.seen], gradients))
    return len(batches), *outcomes


def test_a_weight_is_cast_straight_into_its_buffer_and_once_for_all_micro_batches(tmp_path):
    folder = tiny.save_model(tmp_path, "llama")
    ((count, together, apart),) = run_on_ranks(1, _casts_and_gradients, folder)
    of_two_calls = [("aten.copy_.default", torch.bfloat16)] * 2
    assert count > 1 and together[0] == of_two_calls and apart[0] == count * of_two_calls
    torch.testing.assert_close(together[1], apart[1], rtol=0, atol=0)


def _a_script_of_ones_own(folder, looking):
    """With `looking`, it runs forward passes that have gradients on and get no backward pass."""
    model = make_trainer(folder).policy.model
    model.model.norm.requires_grad_(False)
    row, losses = model.pack(*random_batch(2, 2).samples()), []

    def loss():
        return -model(row).logprobs.unfiltered.mean()

    look = loss if looking else lambda: None
    look()
    optimizer = torch.optim.SGD(parameter_groups(model), lr=0.1)
    for step in range(4):
        losses.append(loss())
        losses[-1].backward()
        look()
        if step % 2:
            clip_grad_norm(model, 0.5)
        optimizer.step()
        if step < 2:
            optimizer.zero_grad()
        else:
            model.zero_grad()
    return torch.stack(losses).detach()


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_forward_pass_with_no_backward_pass_changes_nothing(model_folder, ranks):
    plain, looking = (
        run_on_ranks(ranks, _a_script_of_ones_own, model_folder, looks)[0]
        for looks in (False, True)
    )
    assert len(plain.unique()) == 4 and torch.equal(looking, plain)
