"""`parallelize`: from a model on the meta device to its shards on this rank."""

from collections.abc import Sequence

import torch
from torch import nn
from torch.distributed._composable import checkpoint
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FSDPModule,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
)

from nemo_rl.parallel.layout import Layout, Mesh


class Parallelizable(nn.Module):
    """What `parallelize` needs to know of a model."""

    blocks: Sequence[nn.Module]
    """The units that are checkpointed and gathered one at a time."""


def parallelize(model: Parallelizable, layout: Layout, device: torch.device) -> Mesh:
    """Shard `model` in place, and give it uninitialised memory for the caller to load.

    Its parameters become DTensors. Their gradients are summed over ranks in float32, never
    averaged, so that no layout changes them.
    """
    mesh = Mesh.build(layout, device)
    if layout.activation_checkpointing:
        for block in model.blocks:
            checkpoint(block, preserve_rng_state=False)
    for unit in (*model.blocks, model):
        _shard(unit, layout, mesh)
    _allocate(model, layout, device)
    return mesh


def _shard(unit: nn.Module, layout: Layout, mesh: Mesh) -> None:
    fully_shard(
        unit,
        mesh=mesh.weights,
        mp_policy=MixedPrecisionPolicy(
            param_dtype=layout.compute_dtype, reduce_dtype=torch.float32, cast_forward_inputs=False
        ),
        offload_policy=(
            CPUOffloadPolicy(pin_memory=mesh.device.type == "cuda")
            if layout.cpu_offload
            else OffloadPolicy()
        ),
    )
    assert isinstance(unit, FSDPModule)
    # torch 2.11 needs both for a plain sum on gloo.
    unit.set_gradient_divide_factor(1)
    unit.set_force_sum_reduction_for_comms(True)


def _allocate(model: nn.Module, layout: Layout, device: torch.device) -> None:
    """Buffers, such as rotary tables, are in no checkpoint and must keep their values."""
    buffers = dict(model.named_buffers(remove_duplicate=False))
    model.to_empty(device="cpu" if layout.cpu_offload else device)
    for name, buffer in buffers.items():
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, buffer.to(device))
