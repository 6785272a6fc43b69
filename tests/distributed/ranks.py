"""Running a function on several ranks, forked from one parent that has done the imports."""

import multiprocessing
import os
import socket
import tempfile
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from nemo_rl.checkpoint.model_config import ModelConfig
from nemo_rl.checkpoint.pretrained import Pretrained
from nemo_rl.config.policy import PolicyConfig
from nemo_rl.kernels.sampling import Sampling
from nemo_rl.parallel.shards import gathered
from nemo_rl.policy.group import plan_for
from nemo_rl.policy.trainer import Trainer
from tests.oracle import weighted_likelihood

multiprocessing.set_forkserver_preload([__name__, "transformers.models.llama.modeling_llama"])


def _rank(rank, world_size, folder, function, args):
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)
    dist.init_process_group(
        "gloo", (folder / "store").as_uri(), timedelta(seconds=120), world_size, rank
    )
    torch.save(function(*args), folder / f"{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


def run_on_ranks(world_size, function, *args):
    """Each rank's result."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        torch.multiprocessing.start_processes(
            _rank, (world_size, folder, function, args), world_size, start_method="forkserver"
        )
        return [torch.load(folder / f"{rank}.pt", weights_only=False) for rank in range(world_size)]


def make_trainer(folder, device="cpu", with_reference=False, **settings):
    config = PolicyConfig(**{"model_name": str(folder), "precision": "float32", **settings})
    source = Pretrained.open(folder, ModelConfig.read(folder, {}))
    return Trainer(config, source, torch.device(device), with_reference)


def my_share(batch, budget=64):
    plan = plan_for(batch, dist.get_world_size(), budget)
    return [batch.select(samples) for samples in plan[dist.get_rank()]]


def update(trainer, batch, objective=weighted_likelihood):
    return trainer.update(my_share(batch), Sampling(), objective)


def whole(trainer, tensors):
    return {name: gathered(it, it.dtype, trainer.device).cpu().clone() for name, it in tensors}


def whole_state(trainer):
    """Weights and optimizer state, by name."""
    weights = list(trainer.model.named_parameters())
    moments = [
        (f"{name}/{key}", value)
        for name, weight in weights
        for key, value in trainer.optimizer.state.get(weight, {}).items()
    ]
    return whole(trainer, weights + moments)


def loss_and_gradients(trainer, batch, budget):
    """The loss, each parameter's gradient, and the norm that the trainer reports."""
    sums = trainer.accumulate_gradients(my_share(batch, budget), Sampling(), weighted_likelihood)
    gradients = ((name, it.grad / sums["weight"]) for name, it in trainer.model.named_parameters())
    gradients = whole(trainer, gradients)
    return sums["total"] / sums["weight"], gradients, trainer.apply_gradients(sums["weight"])
