"""FSDP2 and HSDP, and the sum of gradients over the ranks that FSDP does not cover."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FSDPModule,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
)
from torch.distributed.tensor import DTensor, Shard
from torch.utils.weak import WeakIdKeyDictionary

from nemo_rl.parallel.collectives import Axis
from nemo_rl.parallel.mesh import Mesh
from nemo_rl.parallel.shards import ShardSpec, ShardSpecs
from nemo_rl.parallel.single_rank import stays_gathered


def shard(unit: nn.Module, split: Axis, pieces: ShardSpecs, mesh: Mesh) -> ShardSpecs:
    """Shard the parameters of `unit` that no inner unit has, whose pieces are cut over `split`.

    Returns the pieces of all of them. One that was not cut is a copy on each rank of `split`.
    """
    own = {
        (module, name): pieces.get((module, name))
        or ShardSpec(tuple(weight.shape), 0, split, split)
        for module in unit.modules()
        for name, weight in module.named_parameters(recurse=False)
        if not isinstance(weight, DTensor)
    }
    layout, holders = mesh.layout, mesh.fsdp_mesh(split)
    # Frozen weights need no cast, so keeping them gathered would only hold them twice.
    trained = all(getattr(*place).requires_grad for place in own)
    stays = trained and stays_gathered(layout, mesh.stage.size)
    fully_shard(
        unit,
        mesh=holders,
        reshard_after_forward=False if stays else None,
        shard_placement_fn=partial(_placement, holders),
        mp_policy=MixedPrecisionPolicy(
            getattr(torch, layout.precision), torch.float32, cast_forward_inputs=False
        ),
        offload_policy=(
            CPUOffloadPolicy(pin_memory=mesh.device_type == "cuda")
            if layout.cpu_offload
            else OffloadPolicy()
        ),
    )
    assert isinstance(unit, FSDPModule)
    if holders.size() > 1:  # On one rank, this would cost a pass over the gradients.
        # torch 2.11 needs both for a plain sum on gloo.
        unit.set_gradient_divide_factor(1)
        unit.set_force_sum_reduction_for_comms(True)
    if copied := [(*place, it.copies) for place, it in own.items() if it.copies.size > 1]:
        unit.register_forward_pre_hook(partial(_sum_over_copies, copied, WeakIdKeyDictionary()))
    return own


def fsdp_params(unit: nn.Module) -> list[Any]:
    """FSDP's record of each weight that `unit` itself gathers, in the order of its buffer.

    torch 2.11 has no public way to reach these.
    """
    state: Any = unit._get_fsdp_state() if isinstance(unit, FSDPModule) else None
    return state._fsdp_param_group.fsdp_params if state and state._fsdp_param_group else []


def reshard(model: nn.Module, *_: object) -> None:
    """Put the master weights back in their modules. Only a backward pass does so by itself.

    Weights left gathered would hide the gradients, and miss the next optimizer step.
    """
    for unit in model.modules():
        if isinstance(unit, FSDPModule):
            unit.reshard()


def reshard_around_passes(model: nn.Module) -> None:
    """Before each, in case the last got no backward pass, and after any that cannot get one."""
    model.register_forward_pre_hook(reshard, prepend=True)
    model.register_forward_hook(lambda it, *_: None if torch.is_grad_enabled() else reshard(it))


def _placement(holders: DeviceMesh, weight: nn.Parameter) -> Shard:
    """FSDP pads the first dimension, which would multiply the size of a few experts."""
    shards = holders.shape[-1]
    few_experts = weight.ndim == 3 and len(weight) % shards and weight.shape[1] % shards == 0
    return Shard(1 if few_experts else 0)


def _sum_over_copies(
    copied: Sequence[tuple[nn.Module, str, Axis]], hooked: WeakIdKeyDictionary, *_: object
) -> None:
    """Each copy saw only its own heads or tokens. Its hook goes on the weight as FSDP gathers it,
    which first exists in a forward pass."""
    for module, name, copies in copied:
        weight: Tensor = getattr(module, name)
        if weight.requires_grad and weight not in hooked:
            hooked[weight] = weight.register_hook(partial(_summed, copies))


def _summed(copies: Axis, grad: Tensor) -> Tensor:
    return copies.all_reduce(grad.float()).to(grad.dtype)
