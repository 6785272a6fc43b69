"""Where a rank's part of a weight lies in the whole weight.

TP and EP cut a weight into pieces, which are plain parameters. FSDP then shards each piece as a
DTensor. Only this file undoes the two, so vocabulary padding and repeated heads go no further.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

from nemo_rl.parallel.collectives import ALONE, Axis


def local(tensor: Tensor) -> Tensor:
    """This rank's part of `tensor`, sharing its memory."""
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


@dataclass(frozen=True)
class LocalShard:
    """A box of a whole tensor."""

    values: Tensor
    offset: tuple[int, ...]
    full_shape: tuple[int, ...]

    def overlap(
        self, offset: Sequence[int], shape: Sequence[int]
    ) -> tuple[Tensor, tuple[slice, ...]] | None:
        """What this box shares with another: a view of `values`, and an index into the other."""
        here, there = [], []
        for mine, held, theirs, size in zip(
            self.offset, self.values.shape, offset, shape, strict=True
        ):
            start, end = max(mine, theirs), min(mine + held, theirs + size)
            if start >= end:
                return None
            here.append(slice(start - mine, end - mine))
            there.append(slice(start - theirs, end - theirs))
        return self.values[tuple(here)], tuple(there)


@dataclass(frozen=True)
class ShardSpec:
    """How a weight of `shape` is cut along `dim` over `axis`.

    The methods take this rank's piece, or anything that is laid out like it, such as its gradient.
    """

    shape: tuple[int, ...]
    dim: int = 0
    axis: Axis = ALONE
    copies: Axis = ALONE
    """The neighbours in `axis` that have the same piece."""

    def local_shard(self, tensor: Tensor) -> LocalShard:
        """What this rank has, without padding. It shares the memory of `tensor`."""
        offset = [0] * tensor.ndim
        if isinstance(tensor, DTensor):
            placed = (tensor.shape, tensor.device_mesh, tensor.placements)
            offset = list(compute_local_shape_and_global_offset(*placed)[1])
        if self.axis.size > self.copies.size:
            offset[self.dim] += self.axis.rank // self.copies.size * tensor.shape[self.dim]
        real = (slice(max(size - start, 0)) for size, start in zip(self.shape, offset, strict=True))
        return LocalShard(local(tensor)[tuple(real)], tuple(offset), self.shape)

    def full_tensor(self, tensor: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
        """Every rank must call this."""
        if isinstance(tensor, DTensor) and tensor.device_mesh.size() == 1:
            tensor = tensor._local_tensor  # Each operation on a DTensor costs the host far more.
        tensor = tensor.detach().to(device, dtype)
        tensor = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
        if self.axis.size > self.copies.size:
            pieces = self.axis.all_gather(tensor[None])[:: self.copies.size]
            tensor = pieces.movedim(0, self.dim).flatten(self.dim, self.dim + 1)
        return tensor[tuple(map(slice, self.shape))]

    def replica_count(self, tensor: Tensor, stage_size: int) -> int:
        """How many ranks have each element."""
        assert isinstance(tensor, DTensor)
        parts = tensor.device_mesh.shape[-1] * self.axis.size // self.copies.size
        return stage_size // parts


ShardSpecs = dict[tuple[nn.Module, str], ShardSpec]


def shard_parameter(
    module: nn.Module, name: str, dim: int, axis: Axis, copies: Axis = ALONE, multiple: int = 1
) -> ShardSpecs:
    """Shrink a parameter on the meta device to one rank's piece, rounded up to `multiple`."""
    whole = module.get_parameter(name)
    shape, parts = list(whole.shape), axis.size // copies.size
    shape[dim] = -(-shape[dim] // (parts * multiple)) * multiple
    setattr(module, name, nn.Parameter(whole.new_empty(shape), whole.requires_grad))
    return {(module, name): ShardSpec(tuple(whole.shape), dim, axis, copies)}
