"""This module knows where a rank's shard of a weight lies in the full weight.

A weight may be sharded twice. TP or EP first splits it into plain parameters, and FSDP then shards
each of those as a DTensor. `ShardSpec` maps a shard back through both steps, so code that loads,
saves or sends weights need not know that TP pads the vocabulary and may repeat key-value heads.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

from nemo_rl.parallel.collectives import ALONE, Axis


def local(tensor: Tensor) -> Tensor:
    """Return this rank's data of a DTensor, or a plain tensor itself, as a detached view."""
    # A DTensor's own `detach` and `to_local` take the host far longer than a small kernel does.
    return (tensor._local_tensor if isinstance(tensor, DTensor) else tensor).detach()


@dataclass(frozen=True)
class LocalShard:
    """A local shard is a rectangular part of a full tensor: its `values`, and their `offset`."""

    values: Tensor
    offset: tuple[int, ...]
    full_shape: tuple[int, ...]

    def overlap(
        self, offset: Sequence[int], shape: Sequence[int]
    ) -> tuple[Tensor, tuple[slice, ...]] | None:
        """Intersect this shard with the box of `shape` at `offset`.

        Return a view of `values` and the matching index into that box, or None if they do not meet.
        """
        own_index, other_index = [], []
        for own_start, own_size, other_start, other_size in zip(
            self.offset, self.values.shape, offset, shape, strict=True
        ):
            start, end = (
                max(own_start, other_start),
                min(own_start + own_size, other_start + other_size),
            )
            if start >= end:
                return None
            own_index.append(slice(start - own_start, end - own_start))
            other_index.append(slice(start - other_start, end - other_start))
        return self.values[tuple(own_index)], tuple(other_index)


@dataclass(frozen=True)
class ShardSpec:
    """This says how TP or EP splits a full weight of `shape` along `dim`, over the ranks of `axis`.

    The methods take this rank's parameter, or anything laid out like it, such as its gradient.
    """

    shape: tuple[int, ...]
    dim: int = 0
    axis: Axis = ALONE
    copies: Axis = ALONE
    """These consecutive ranks of `axis` hold the same shard, such as a repeated key-value head."""

    def local_shard(self, tensor: Tensor) -> LocalShard:
        """Return what this rank has of `tensor`, without padding, as a view of its memory."""
        offset = [0] * tensor.ndim
        if isinstance(tensor, DTensor):
            placed = (tensor.shape, tensor.device_mesh, tensor.placements)
            offset = list(compute_local_shape_and_global_offset(*placed)[1])
        if self.axis.size > self.copies.size:
            offset[self.dim] += self.axis.rank // self.copies.size * tensor.shape[self.dim]
        unpadded = (
            slice(max(size - start, 0)) for size, start in zip(self.shape, offset, strict=True)
        )
        return LocalShard(local(tensor)[tuple(unpadded)], tuple(offset), self.shape)

    def replica_count(self, tensor: Tensor, stage_size: int) -> int:
        """Return how many of the `stage_size` ranks that hold the model have each element."""
        assert isinstance(tensor, DTensor)
        shard_count = tensor.device_mesh.shape[-1] * self.axis.size // self.copies.size
        return stage_size // shard_count


ShardSpecs = dict[tuple[nn.Module, str], ShardSpec]
"""Each parameter is keyed by its module and its attribute name."""


def shard_parameter(
    module: nn.Module, name: str, dim: int, axis: Axis, copies: Axis = ALONE, multiple: int = 1
) -> ShardSpecs:
    """Shrink a parameter on the meta device to one rank's shard, and return its spec.

    The shard's size along `dim` is rounded up to a multiple of `multiple`.
    """
    full = module.get_parameter(name)
    shape = list(full.shape)
    shard_count = axis.size // copies.size
    shape[dim] = -(-shape[dim] // (shard_count * multiple)) * multiple
    setattr(module, name, nn.Parameter(full.new_empty(shape), full.requires_grad))
    return {(module, name): ShardSpec(tuple(full.shape), dim, axis, copies)}
