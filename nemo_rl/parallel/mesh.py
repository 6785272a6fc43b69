"""A layout's process groups. Ranks count through TP first, then CP, then shards, then replicas."""

from dataclasses import dataclass
from functools import cache

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from nemo_rl.parallel.collectives import ALONE, Axis
from nemo_rl.parallel.layout import Layout


@dataclass(frozen=True)
class Mesh:
    layout: Layout
    device_type: str
    tp: Axis
    cp: Axis
    cp_tp: Axis
    """CP and TP joined: all that work on this rank's samples, in the order of their tokens."""
    ep: Axis
    """Another view of the same ranks; it adds none."""
    data_rank: int
    data_size: int

    @classmethod
    def build(cls, layout: Layout, device_type: str) -> "Mesh":
        tp, cp_tp = layout.tensor_parallel_size, layout.cp_tp_size
        return cls(
            layout,
            device_type,
            tp=axis(device_type, tp),
            cp=axis(device_type, layout.context_parallel_size, stride=tp),
            cp_tp=axis(device_type, cp_tp),
            ep=axis(device_type, layout.expert_parallel_size),
            data_rank=dist.get_rank() // cp_tp,
            data_size=dist.get_world_size() // cp_tp,
        )

    def holders(self, split: Axis) -> DeviceMesh:
        """For FSDP: the ranks that have this rank's piece of a weight that is cut over `split`."""
        replicas = self.layout.dp_replicate_size
        ranks = _grid(dist.group.WORLD, self.device_type, replicas, -1, split.size)
        return ranks["outer", "middle"] if replicas > 1 else ranks["middle"]


def axis(device_type: str, size: int, stride: int = 1) -> Axis:
    """This rank's group of `size` ranks, each `stride` after the last."""
    if size == 1:
        return ALONE
    ranks = _grid(dist.group.WORLD, device_type, -1, size, stride)["middle"]
    return Axis(size, ranks.get_local_rank(), ranks.get_group())


@cache
def _grid(world: dist.ProcessGroup, device_type: str, *sizes: int) -> DeviceMesh:
    """Cached, so that a policy and its reference share communicators. A size of -1 is the rest."""
    rest = world.size() // -(sizes[0] * sizes[1] * sizes[2])
    shape = tuple(rest if size == -1 else size for size in sizes)
    return init_device_mesh(device_type, shape, mesh_dim_names=("outer", "middle", "inner"))
