"""How ranks are arranged, and how a model is to be held on them."""

from dataclasses import dataclass

import torch
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh


@dataclass(frozen=True)
class Layout:
    """The sizes of the axes. The ranks that they leave over shard the weights (FSDP)."""

    replicas: int = 1
    compute_dtype: torch.dtype = torch.bfloat16
    activation_checkpointing: bool = False
    cpu_offload: bool = False


@dataclass(frozen=True)
class Mesh:
    """A layout's process groups, over all ranks of the default group."""

    device: torch.device
    weights: DeviceMesh
    """What FSDP shards over: (shard), or (replicate, shard)."""

    @classmethod
    def build(cls, layout: Layout, device: torch.device) -> "Mesh":
        shape = (layout.replicas, torch.distributed.get_world_size() // layout.replicas)
        ranks = init_device_mesh(device.type, shape, mesh_dim_names=("replicate", "shard"))
        return cls(device, ranks if layout.replicas > 1 else ranks["shard"])
