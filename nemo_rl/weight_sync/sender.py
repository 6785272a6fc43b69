"""This is a policy worker's side of a sync: it reports the worker's shards, and sends them."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from nemo_rl.models.causal_lm import CausalLM
from nemo_rl.weight_sync.exchange import Exchange
from nemo_rl.weight_sync.groups import Rendezvous
from nemo_rl.weight_sync.handoff import Handoff
from nemo_rl.weight_sync.manifest import HeldShard, Holdings
from nemo_rl.weight_sync.plan import RankPlan, Ranks


def holdings_of(model: CausalLM, compute_dtype: torch.dtype) -> Holdings:
    """Describe this rank's shards. A weight is sent in the dtype that the forward pass uses.

    A buffer counts as frozen, and so is sent again only with trained weights beside it.
    """
    holdings = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        shard = model.shard_specs[name].local_shard(tensor)
        is_cast = isinstance(tensor, nn.Parameter) and name not in model.float32_weights
        dtype = compute_dtype if is_cast else tensor.dtype
        shape = tuple(shard.values.shape)
        holdings[name] = HeldShard(shard.offset, shape, dtype, tensor.requires_grad)
    return holdings


@dataclass(frozen=True)
class SenderConfig:
    """This tells one worker how to take part in a sync."""

    plan: RankPlan
    rendezvous: Rendezvous
    handoff: Ranks = ()
    """These are the worker and the engines' ranks on its device, or none if it has no engines."""


class Sender:
    """A sender gives the engines one worker's shards of `model`."""

    def __init__(self, config: SenderConfig, model: CausalLM, device: torch.device) -> None:
        self._device = device
        join = partial(_join, config.rendezvous)
        self.exchange = Exchange(config.plan, join, device, partial(_local_tensors, model))
        """An engine in the worker's own process takes its buckets straight from this."""
        self._handoff = None
        if config.handoff:
            self._handoff = Handoff(config.rendezvous, config.handoff, device)

    def send(self, with_frozen: bool) -> None:
        """Run one sync. All other workers and all engines must run it at the same time."""
        buckets = self.exchange.buckets(with_frozen)
        if self._handoff:
            self._handoff.lend(buckets)
        else:
            for _ in buckets:  # This runs the rounds, although no bucket is for this rank.
                pass
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)


def _join(rendezvous: Rendezvous, ranks: Ranks, device_type: str) -> Any:
    """Return a group of `ranks`. The workers' own is reused, as each NCCL group takes memory."""
    if ranks == tuple(range(dist.get_world_size())):
        return dist.group.WORLD
    return rendezvous.join(ranks, device_type)


def _local_tensors(model: CausalLM) -> dict[str, Tensor]:
    # Each public operation on a DTensor costs the host more than copying its values does.
    return {
        name: tensor._local_tensor if isinstance(tensor, DTensor) else tensor
        for name, tensor in model.state_dict(keep_vars=True).items()
    }
