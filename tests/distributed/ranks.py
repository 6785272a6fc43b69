"""These helpers run a function on several ranks, and compare the gradients that they compute."""

import math
import multiprocessing
import os
import zlib
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from nemo_rl import emulation
from nemo_rl.batch.microbatches import plan_for
from nemo_rl.cluster.local_ranks import run_in_processes, run_on_ranks
from nemo_rl.config.policy import PolicyConfig
from nemo_rl.hf.model_config import ModelConfig
from nemo_rl.hf.pretrained import HfCheckpoint
from nemo_rl.kernels import attention, compiling, grouped, selection
from nemo_rl.policy.trainer import Trainer
from nemo_rl.sampling import Sampling
from tests import flash_on_cpu
from tests.cards import lacks_cards
from tests.oracle import (
    assert_near,
    batch_of,
    hf_gradients_and_norm,
    random_batch,
    weighted_likelihood,
)
from tests.peft_oracle import LORA

multiprocessing.set_forkserver_preload([__name__, "tests.distributed.warm"])

WITH_MOMENTUM = {"name": "torch.optim.SGD", "kwargs": {"lr": 0.1, "momentum": 0.9}}


def _join_on_a_gpu(store, rank, world_size):
    if lacks_cards(world_size):
        os.environ.update(emulation.variables(range(world_size), world_size))
    torch.cuda.set_device(emulation.choose_gpu(rank))
    # A rank may wait for minutes while another compiles.
    dist.init_process_group("cpu:gloo,cuda:nccl", store, timedelta(minutes=10), world_size, rank)


def run_on_gpus(world_size, function, *args):
    """Do as `run_on_ranks` does, on real or emulated GPUs. A rank's own is the device `cuda`."""
    return run_in_processes(world_size, "spawn", _join_on_a_gpu, function, args)


def as_on_a_gpu(backend="aot_eager_decomp_partition"):
    """Turn on a GPU's paths. The default `backend` partitions like inductor, with no codegen."""
    selection.has_fast_kernels = selection.compiles = attention.has_fast_kernels = lambda *_: True
    flash_on_cpu.install()
    grouped.has_fast_kernels = lambda _, dtype: dtype == torch.bfloat16
    compiling._BACKEND = backend


def open_checkpoint(folder):
    return HfCheckpoint.open(folder, ModelConfig.read(folder, {}))


def policy_config(folder, dtensor_cfg=(), backend=(), **settings):
    """A layout of the test matrices may name a dispatcher, which belongs in `backend`."""
    layout, backend = dict(dtensor_cfg), dict(backend)
    backend.setdefault("dispatcher", layout.pop("dispatcher", "auto"))
    return PolicyConfig(model_name=str(folder), dtensor_cfg=layout, backend=backend, **settings)


def make_trainer(folder, device="cpu", frozen_models=(), **settings):
    config = policy_config(folder, **{"precision": "float32", **settings})
    device = torch.empty(0, device=device).device  # This gives `cuda` the current GPU's index.
    return Trainer(config, open_checkpoint(folder), device, frozen_models)


def own_micro_batches(trainer, batch, budget=64):
    """Return this rank's micro-batches of `batch`, as the controller would plan them."""
    model = trainer.policy.model
    plan = plan_for(batch, model.mesh.data_size, budget, model.min_shared_prefix)
    return [batch.select(samples) for samples in plan[model.mesh.data_rank]]


def update(trainer, batch, objective=weighted_likelihood):
    return trainer.update(own_micro_batches(trainer, batch), Sampling(), objective)


def _all_gathered(spec, tensor, device):
    """Return the full tensor, without padding. This shares no code with the weight sync."""
    tensor = tensor.detach().to(device)
    tensor = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
    if spec.axis.size > spec.copies.size:
        shards = spec.axis.all_gather(tensor[None])[:: spec.copies.size]
        tensor = shards.movedim(0, spec.dim).flatten(spec.dim, spec.dim + 1)
    return tensor[tuple(map(slice, spec.shape))]


def full_tensors(trainer, tensors):
    """All-gather named tensors. A name is a weight's, alone or before a slash. Scalars pass.

    A weight that two pipeline stages hold must be the same on both.
    """
    specs = trainer.policy.model.shard_specs
    of_stage = {
        name: (
            _all_gathered(specs[name.split("/")[0]], tensor, trainer.device)
            if tensor.ndim
            else tensor
        )
        .cpu()
        .clone()
        for name, tensor in tensors
    }
    whole = {}
    for gathered in trainer.policy.model.mesh.pp.gather_objects(of_stage):
        for name, tensor in gathered.items():
            assert whole.setdefault(name, tensor) is tensor or torch.equal(whole[name], tensor)
    return whole


def whole_state(trainer):
    """Return the full weights, stored buffers and optimizer state, by name."""
    moments = [
        (f"{name}/{key}", value)
        for name, weight in trainer.policy.model.named_parameters()
        for key, value in trainer.policy.optimizer.state.get(weight, {}).items()
    ]
    return full_tensors(trainer, [*trainer.policy.model.state_dict().items(), *moments])


def loss_and_gradients(trainer, batch, budget, sampling=None, loss_fn=weighted_likelihood):
    """Return the loss, each parameter's gradient, and the norm that the trainer reports."""
    micro_batches = own_micro_batches(trainer, batch, budget)
    sums = trainer.policy.accumulate_gradients(micro_batches, sampling or Sampling(), loss_fn)
    gradients = (
        (name, weight.grad / sums["weight"])
        for name, weight in trainer.policy.model.named_parameters()
    )
    gradients = full_tensors(trainer, gradients)
    return sums["total"] / sums["weight"], gradients, trainer.policy.apply_gradients(sums["weight"])


def gradients_under(folder, batch, budget, settings, first, chunk_size):
    if first:
        first()
    trainer = make_trainer(folder, dtensor_cfg=settings, logprob_chunk_size=chunk_size)
    return loss_and_gradients(trainer, batch, budget)


def assert_equal_to_hf(
    folder, batch, ranks, budget, settings, first=None, chunk_size=7, oracle=None
):
    """Compare the loss, the norm and every gradient with Hugging Face's, on every rank.

    Each rank calls `first` first. `oracle` is the result of `hf_gradients_and_norm`, if it is
    known.
    """
    expected_loss, expected, expected_norm = oracle or hf_gradients_and_norm(folder, batch)
    zeros = [name for name, gradient in expected.items() if gradient.norm() < 1e-9 * expected_norm]
    expected = {name: gradient for name, gradient in expected.items() if name not in zeros}
    outcomes = run_on_ranks(
        ranks, gradients_under, folder, batch, budget, settings, first, chunk_size
    )
    for loss, gradients, norm in outcomes:
        assert loss == pytest.approx(expected_loss, rel=1e-5)
        # Some are exactly zero, such as that of a decay when no sample has a second input.
        assert all(gradients.pop(name).norm() < 1e-7 * expected_norm for name in zeros)
        assert_near(gradients, expected, 1e-4)
        assert norm == pytest.approx(expected_norm, rel=1e-5)


def spoil(phase, module, inputs, output):
    """As a forward hook, make one row of the output, or of its gradient, not finite."""
    if phase == "forward":
        return output.index_fill(0, torch.tensor(0), math.nan)
    output.register_hook(lambda grad: grad.index_fill(0, torch.tensor(0), math.inf))


def lora_trainer(
    folder, layout=None, lora=None, seed=0, images=False, dtype="float32", device="cpu", **settings
):
    layout = (layout or {}) | {"lora_cfg": LORA | (lora or {})}
    model = ModelConfig.read(folder, {}).with_tower(frozen=True, has_images=images)
    if not model.dimensions.experts:
        layout["expert_parallel_size"] = 1
    config = policy_config(folder, layout, **settings)
    source = HfCheckpoint.open(folder, model.with_lora(config.dtensor_cfg.lora_cfg, seed))
    # A run may not use float32 with every kernel, which their stand-ins here can.
    config = config.model_copy(update={"precision": dtype})
    return Trainer(
        config, source, torch.empty(0, device=device).device, frozen_models=["reference"]
    )


def trained_parameters(trainer):
    return {
        name: weight
        for name, weight in trainer.policy.model.named_parameters()
        if weight.requires_grad
    }


def randomize_adapters(trainer, size=0.1):
    """Fill each `up`, since `down` has no gradient while it is zero. Return all adapters."""
    for name, held in trainer.policy.model.local_shards().items():
        if name.endswith(".up"):
            random = torch.Generator().manual_seed(zlib.crc32(name.encode()))
            values = size * torch.randn(held.full_shape, generator=random)
            if overlap := held.overlap((0,) * values.ndim, held.full_shape):
                overlap[0].copy_(values[overlap[1]])
    return full_tensors(trainer, trained_parameters(trainer).items())


def gradients_with_dropout(folder, settings, lora, device="cpu"):
    trainer = lora_trainer(folder, settings, lora, device=device)
    randomize_adapters(trainer)
    # The rows are of one size, so that one row's masks would fit another.
    micro_batches = own_micro_batches(trainer, batch_of([(5, 20)] * 5), 24)
    trainer.policy.accumulate_gradients(micro_batches, Sampling(), weighted_likelihood)
    return full_tensors(
        trainer, [(name, it.grad) for name, it in trained_parameters(trainer).items()]
    )


def take_steps(trainer, seeds, resume_from=None, save_to=None):
    """Take a step on each seed's batch. A resume takes the first seed for the steps done so far."""
    if resume_from:
        trainer.resume(resume_from / "policy", seeds[0])
    for seed in seeds:
        update(trainer, random_batch(4, 2, seed))
        trainer.finish_step()
    if save_to:
        trainer.save(save_to / "policy", with_optimizer=True)
