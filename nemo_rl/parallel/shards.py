"""Working with one rank's part of a DTensor."""

import math
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset


def local(tensor: Tensor) -> Tensor:
    """This rank's part of `tensor`, sharing its memory."""
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def local_region(tensor: Tensor) -> tuple[slice, ...]:
    """Where `local(tensor)` lies in the whole tensor."""
    if not isinstance(tensor, DTensor):
        return tuple(slice(0, size) for size in tensor.shape)
    shape, corner = compute_local_shape_and_global_offset(
        tensor.shape, tensor.device_mesh, tensor.placements
    )
    return tuple(slice(start, start + size) for start, size in zip(corner, shape, strict=True))


def gathered(tensor: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    """The whole of `tensor`. Every rank must call this."""
    tensor = tensor.detach().to(device, dtype)
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def squared_norms(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    """[tensors] The squared norm of each whole tensor, in float64 and equal on every rank."""
    norms = torch.stack(torch._foreach_norm([local(tensor) for tensor in tensors]))
    copies = torch.tensor([_copies(tensor) for tensor in tensors], device=device)
    squares = norms.to(device, torch.float64).square() / copies
    dist.all_reduce(squares)
    return squares


def _copies(tensor: Tensor) -> int:
    """How many ranks hold each element."""
    assert isinstance(tensor, DTensor)
    axes = zip(tensor.device_mesh.shape, tensor.placements, strict=True)
    parts = math.prod(size for size, placement in axes if not placement.is_replicate())
    return dist.get_world_size() // parts
