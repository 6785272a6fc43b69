"""These shortcuts skip some of FSDP's work when a model or a pipeline stage is on a single rank.

All but `cast_directly` cost some memory, so they are not used with activation checkpointing or CPU
offload.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from nemo_rl.kernels.selection import compile_on_cuda
from nemo_rl.parallel.layout import Layout

# torch's own kernels widen bfloat16 at under half of the memory's speed. From this many elements
# on, a compiled kernel is estimated to save more than its call costs the host.
_COMPILED_FROM = 2**26


def stays_gathered(layout: Layout, ranks: int) -> bool:
    """Return whether FSDP keeps a block's weights gathered from the forward to the backward pass.

    This applies only to blocks that have no frozen weight. On one rank, resharding between the two
    passes would only cast the weights twice.
    """
    return ranks == 1 and not layout.saves_memory


def cast_directly(weights: Sequence[Any]) -> None:
    """Make FSDP cast these `fsdp_params`, which have one shard, as it copies them into its buffers.

    torch 2.14 would cast each weight into a new tensor, and then copy that. So the buffer is made
    here, in the compute dtype, and FSDP is told that the weight needs no cast.
    """
    for weight in weights:
        weight.init_dtype_attrs = partial(_with_cast_buffer, weight, weight.init_dtype_attrs)


def _with_cast_buffer(weight: Any, init_dtype_attrs: Any, policy: Any) -> None:
    init_dtype_attrs(policy)
    dtype, weight.param_dtype = weight.param_dtype, None
    if dtype is not None and not weight.all_gather_outputs:
        size = weight.padded_sharded_param_size.numel()
        weight.init_all_gather_outputs([size], [dtype], 1, weight.device)
        weight.free_unsharded_param()


def divert_gradients(units: Sequence[nn.Module]) -> None:
    """Make each gathered weight of `units` add its gradient straight to its master weight's.

    FSDP would copy each gradient twice, and plan the first copy on the host, a few kilobytes at a
    time. `units` must list inner units before the units that contain them.
    """
    taken: set[nn.Parameter] = set()
    for unit in units:
        masters = {name: weight for name, weight in unit.named_parameters() if weight not in taken}
        taken.update(masters.values())
        _on_first_pass(unit, masters)


def _on_first_pass(unit: nn.Module, masters: dict[str, nn.Parameter]) -> None:
    """Hook the gathered weights in `unit`'s first forward pass, as they do not exist before it."""

    def attach(*_: object) -> None:
        for name, master in masters.items():
            gathered = unit.get_parameter(name)
            if gathered.requires_grad:
                gathered.register_post_accumulate_grad_hook(partial(_add_to, master))
        once.remove()

    once = unit.register_forward_pre_hook(attach)


def _add_to(master: Tensor, gathered: Tensor) -> None:
    grad = gathered.grad
    gathered.grad = None
    assert grad is not None and isinstance(master, DTensor)
    # Each public operation on a DTensor costs the host more than the addition does.
    total = master.grad
    is_large = grad.numel() >= _COMPILED_FROM and grad.dtype != master.dtype
    if isinstance(total, DTensor):
        if is_large:
            _add(_flat(total._local_tensor), _flat(grad.contiguous()))
        else:
            total._local_tensor.add_(grad)
    else:
        wide = (
            _widened(_flat(grad.contiguous())).view(grad.shape)
            if is_large
            else grad.to(master.dtype)
        )
        master.grad = DTensor(wide, master._spec, requires_grad=False)


def _flat(tensor: Tensor) -> Tensor:
    """Return a view that hides the tensor's shape, so that one compilation serves all weights."""
    return tensor.view(-1).detach()


@compile_on_cuda
def _add(total: Tensor, grad: Tensor) -> None:
    total.add_(grad)


@compile_on_cuda
def _widened(grad: Tensor) -> Tensor:
    return grad.to(torch.float32)
