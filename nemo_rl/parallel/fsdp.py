"""This module applies FSDP2 and HSDP, and sums the gradients of weights that TP replicates."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from typing import Any
from weakref import WeakSet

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
from nemo_rl.parallel.single_rank import cast_directly, stays_gathered

_STAYING_UNITS: WeakSet[nn.Module] = WeakSet()
"""These units keep their weights gathered from the forward to the backward pass."""
_KEPT_MODELS: WeakSet[nn.Module] = WeakSet()
"""These models are inside `keeping_gathered`."""


def shard(unit: nn.Module, split: Axis, specs: ShardSpecs, mesh: Mesh) -> ShardSpecs:
    """Make `unit` an FSDP unit: a module whose weights FSDP all-gathers together.

    Parameters of a submodule that is already a unit stay with that one. `split` is the TP or EP
    axis, or `ALONE`, and `specs` has the parameters that were sharded over it. Any other parameter
    is replicated on each rank of `split`, and its gradient is summed over those ranks. Return a
    spec for each of the unit's parameters, sharded or replicated.
    """
    unit_specs: ShardSpecs = {}
    for module in unit.modules():
        for name, weight in module.named_parameters(recurse=False):
            if not isinstance(weight, DTensor):
                replicated = ShardSpec(tuple(weight.shape), 0, axis=split, copies=split)
                unit_specs[module, name] = specs.get((module, name), replicated)
    layout = mesh.layout
    fsdp_mesh = mesh.fsdp_mesh(split)
    # Frozen weights need no cast, so keeping them gathered would only hold them twice.
    trained = all(getattr(module, name).requires_grad for module, name in unit_specs)
    stays = trained and stays_gathered(layout, mesh.stage.size)
    fully_shard(
        unit,
        mesh=fsdp_mesh,
        reshard_after_forward=False if stays else None,
        shard_placement_fn=partial(_placement, fsdp_mesh),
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
    if stays:
        _STAYING_UNITS.add(unit)
    if fsdp_mesh.shape[-1] == 1:
        cast_directly(fsdp_params(unit))
    if fsdp_mesh.size() > 1:  # On one rank, this would cost a pass over the gradients.
        # torch 2.14 needs both calls to sum gradients on gloo, and not average them.
        unit.set_gradient_divide_factor(1)
        unit.set_force_sum_reduction_for_comms(True)
    copied = [
        (module, name, spec.copies)
        for (module, name), spec in unit_specs.items()
        if spec.copies.size > 1
    ]
    if copied:
        unit.register_forward_pre_hook(partial(_sum_over_copies, copied, WeakIdKeyDictionary()))
    return unit_specs


def allow_view_outputs(units: Sequence[nn.Module]) -> None:
    """Silence the warning of torch 2.14 that one of these FSDP `units` returns a view.

    A view does harm only if it is changed in place. No declared family does that to the output of
    a layer or a vision tower, and each one's gradients are tested.
    """
    for name in {type(unit).__name__ for unit in units}:
        warnings.filterwarnings("ignore", rf"FSDP2-wrapped module \({name}\) returned a view")


def prefetch_next_block(blocks: Sequence[nn.Module]) -> None:
    """Make each block's forward pass begin the all-gathers of every unit in the next block.

    By default, FSDP overlaps an all-gather with earlier work only if the host runs ahead of the
    GPU. Under EP it cannot, since each block waits for its token counts.
    """
    for block, following in pairwise(blocks):
        assert isinstance(block, FSDPModule)
        block.set_modules_to_forward_prefetch(
            [unit for unit in following.modules() if isinstance(unit, FSDPModule)]
        )


def prefetch_in_backward(blocks: Sequence[nn.Module]) -> None:
    """Make the backward pass of each unit in `blocks` begin the all-gather of the unit before it.

    By default FSDP does the same, but from a record of the forward passes that it clears after each
    backward pass. In a pipeline, that record often lacks the part whose backward pass comes next.
    """
    units = [unit for block in blocks for unit in _units_innermost_first(block)]
    for earlier, unit in pairwise(units):
        unit.set_modules_to_backward_prefetch([earlier])


def _units_innermost_first(module: nn.Module) -> Iterator[FSDPModule]:
    for child in module.children():
        yield from _units_innermost_first(child)
    if isinstance(module, FSDPModule):
        yield module


def fsdp_params(unit: nn.Module) -> list[Any]:
    """Return FSDP's record of each weight that `unit` itself gathers, in its buffer's order.

    The list is empty for a module that is no FSDP unit. torch 2.14 has no public way to reach these
    records.
    """
    state: Any = unit._get_fsdp_state() if isinstance(unit, FSDPModule) else None
    return state._fsdp_param_group.fsdp_params if state and state._fsdp_param_group else []


def reshard(model: nn.Module) -> None:
    """Put the sharded master weights back in their modules, in place of the gathered ones.

    After a forward pass alone, FSDP may leave some units gathered. Their `parameters()` are then
    copies, which lack the gradients and which the optimizer does not update.
    """
    for unit in model.modules():
        if isinstance(unit, FSDPModule):
            unit.reshard()


def reshard_around_passes(model: nn.Module) -> None:
    """Reshard `model` before every forward pass, and after one that has gradients off.

    The previous forward pass may have had no backward pass, and so may have left units gathered.
    """
    model.register_forward_pre_hook(_reshard_unless_kept, prepend=True)
    model.register_forward_hook(_reshard_if_forward_only)


@contextmanager
def keeping_gathered(model: nn.Module) -> Iterator[None]:
    """Let a single rank cast its weights once for all of the passes inside the `with`.

    The weights must not change in there. This affects only the units that `stays_gathered`
    describes, which every pass holds all at once anyway.
    """
    units: list[Any] = [unit for unit in model.modules() if unit in _STAYING_UNITS]
    if not units:
        yield
        return
    reshard(model)
    _KEPT_MODELS.add(model)
    for unit in units:
        unit.set_reshard_after_backward(False, recurse=False)
    try:
        yield
    finally:
        for unit in units:
            unit.set_reshard_after_backward(True, recurse=False)
        _KEPT_MODELS.remove(model)
        reshard(model)


def _reshard_unless_kept(model: nn.Module, *_: object) -> None:
    if model not in _KEPT_MODELS:
        reshard(model)


def _reshard_if_forward_only(model: nn.Module, *_: object) -> None:
    if not torch.is_grad_enabled():
        _reshard_unless_kept(model)


def _placement(fsdp_mesh: DeviceMesh, weight: nn.Parameter) -> Shard:
    """Choose the dimension that FSDP shards, which is the first for nearly all weights.

    A weight [experts, rows, columns] is sharded by rows if the number of FSDP shards divides the
    rows and not the experts. FSDP pads the first dimension to a multiple of the shards, so 8
    experts in 32 shards would otherwise take the memory of 32.
    """
    shards = fsdp_mesh.shape[-1]
    few_experts = weight.ndim == 3 and len(weight) % shards and weight.shape[1] % shards == 0
    return Shard(1 if few_experts else 0)


def _sum_over_copies(
    copied: Sequence[tuple[nn.Module, str, Axis]], hooked: WeakIdKeyDictionary, *_: object
) -> None:
    """Make each replicated weight all-reduce its gradient, as a copy saw only some heads or tokens.

    The hook goes on the gathered weight, which first exists in a forward pass.
    """
    for module, name, copies in copied:
        weight: Tensor = getattr(module, name)
        if weight.requires_grad and weight not in hooked:
            hooked[weight] = weight.register_hook(partial(_all_reduce_gradient, copies))


def _all_reduce_gradient(copies: Axis, grad: Tensor) -> Tensor:
    return copies.all_reduce(grad.float()).to(grad.dtype)
