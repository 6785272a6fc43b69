"""A mesh holds the process groups of one model under one layout.

The ranks that hold a model are divided into pipeline stages, each a run of consecutive ranks.
Without pipeline parallelism there is one stage. Within a stage, TP varies fastest, then CP, then
the data-parallel rank, and each of HSDP's replicas is a run of consecutive ranks. Ranks that do not
hold the model need take no part in any of its groups.
"""

from dataclasses import dataclass
from functools import cache

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from nemo_rl.parallel.collectives import ALONE, Axis
from nemo_rl.parallel.layout import Layout

_GRID_DIMS = ("outer", "middle", "inner")


@dataclass(frozen=True)
class Mesh:
    """A mesh gives this rank's place on each parallel axis."""

    layout: Layout
    device_type: str
    all_stages: Axis
    """These are all the ranks that hold the model between them."""
    pp: Axis
    """These ranks have this rank's place in each stage, and pass it hidden states."""
    stage: Axis
    """These ranks hold the same blocks. All the following groups lie within them."""
    tp: Axis
    cp: Axis
    cp_tp: Axis
    """These CP and TP ranks work on the same packed row. They are in the order of their tokens."""
    ep: Axis
    """EP groups the stage's ranks in another way, and needs no ranks of its own."""
    data_rank: int
    """This is the data-parallel rank. Ranks that share it must be given the same samples."""
    data_size: int
    """This is the number of data-parallel ranks: the stage's size divided by TP x CP."""

    @classmethod
    def build(cls, layout: Layout, device_type: str, group: dist.ProcessGroup) -> "Mesh":
        """Create the groups of `layout`. Every rank of `group` must call this."""
        tp, cp_tp = layout.tensor_parallel_size, layout.cp_tp_size
        stage, pp = group, ALONE
        if (stages := layout.pipeline_parallel_size) > 1:
            grid = _grid(group, device_type, stages, -1, 1)
            stage = grid.get_group("middle")
            pp = Axis(stages, grid.get_local_rank("outer"), grid.get_group("outer"))
        return cls(
            layout,
            device_type,
            all_stages=Axis(group.size(), group.rank(), group),
            pp=pp,
            stage=Axis(stage.size(), stage.rank(), stage),
            tp=axis(stage, device_type, tp),
            cp=axis(stage, device_type, layout.context_parallel_size, stride=tp),
            cp_tp=axis(stage, device_type, cp_tp),
            ep=axis(stage, device_type, layout.expert_parallel_size),
            data_rank=stage.rank() // cp_tp,
            data_size=stage.size() // cp_tp,
        )

    def connect_stages(self, kv_heads: tuple[int, ...]) -> None:
        """Create every group that any stage may need, and connect the stages to each other.

        torch 2.14 names a group after how many the rank has created so far. So stages that went on
        to create different groups could never again create one together.

        NCCL needs all of `pp` to take part in its first operation. It also connects two ranks only
        at their first message in each direction, and holds back the whole batch of transfers until
        then. A stage would hang if it sent its first hidden states and asked for their gradient in
        one batch. So every link of the ring is used here, in both directions.
        """
        for heads in kv_heads:
            self.neighbors(max(self.tp.size // heads, 1))
        for split in (ALONE, self.tp, self.ep):
            self.fsdp_mesh(split)
        pp = self.pp
        zero = pp.all_reduce(torch.zeros(1, device=self.device_type))
        pp.swap(zero, sorted({(pp.rank + step) % pp.size for step in (-1, 1)}))

    def neighbors(self, size: int) -> Axis:
        """Return this rank's group of `size` consecutive ranks."""
        assert self.stage.group is not None
        return axis(self.stage.group, self.device_type, size)

    def fsdp_mesh(self, split: Axis) -> DeviceMesh:
        """Return the ranks over which FSDP shards a weight that TP or EP has split over `split`.

        They are the ranks that have the same place in their own TP or EP group as this rank has in
        `split`. Under HSDP the mesh is [replicas, shards].
        """
        replicas = self.layout.dp_replicate_size
        grid = _grid(self.stage.group, self.device_type, replicas, -1, split.size)
        return grid["outer", "middle"] if replicas > 1 else grid["middle"]


def default_group() -> dist.ProcessGroup:
    """Return the world process group, which holds a model if the caller gives no other."""
    if dist.group.WORLD is None:
        raise ValueError("there is no process group; call torch.distributed.init_process_group")
    return dist.group.WORLD


def axis(stage: dist.ProcessGroup, device_type: str, size: int, stride: int = 1) -> Axis:
    """Return the group of `size` ranks of `stage`, `stride` apart, that contains this rank.

    For example, with a size of 2 and a stride of 2, four ranks form the groups {0, 2} and {1, 3}.
    """
    if size == 1:
        return ALONE
    ranks = _grid(stage, device_type, -1, size, stride)["middle"]
    return Axis(size, ranks.get_local_rank(), ranks.get_group())


@cache
def _grid(stage: dist.ProcessGroup, device_type: str, *sizes: int) -> DeviceMesh:
    """Arrange the stage's ranks in three dimensions. A size of -1 takes the ranks that are left.

    It is cached so that a policy and its reference use the same communicators.
    """
    ranks = torch.tensor(dist.get_process_group_ranks(stage)).view(sizes)
    if stage is default_group():
        grid = init_device_mesh(device_type, tuple(ranks.shape), mesh_dim_names=_GRID_DIMS)
    else:
        # In torch 2.14 a DeviceMesh makes its groups with calls that all the world must join.
        groups = [_group_along(ranks, dim, stage) for dim in range(ranks.ndim)]
        grid = DeviceMesh.from_group(groups, device_type, ranks, mesh_dim_names=_GRID_DIMS)
    _inherit_timeout(grid, stage)
    return grid


def _inherit_timeout(grid: DeviceMesh, stage: dist.ProcessGroup) -> None:
    """Give the groups of `grid` the timeout of `stage`, in place of torch's 10 or 30 minutes.

    torch 2.14 has no public way to read a timeout, and its fake process group has none.
    """
    backend = stage._get_backend(torch.device(grid.device_type))
    if options := getattr(backend, "options", None):
        for group in grid.get_all_groups():
            dist.set_timeout(options._timeout, group=group)


def _group_along(ranks: torch.Tensor, dim: int, stage: dist.ProcessGroup) -> dist.ProcessGroup:
    """Create the group of the `ranks` that differ from this one only along `dim`."""
    if ranks.shape[dim] == stage.size():
        return stage
    own_rank = dist.get_global_rank(stage, stage.rank())
    lines = ranks.movedim(dim, -1).flatten(0, -2).tolist()
    members = next(line for line in lines if own_rank in line)
    group = dist.new_group(members, use_local_synchronization=True)
    assert isinstance(group, dist.ProcessGroup)  # Only a rank that is no member gets none.
    return group
