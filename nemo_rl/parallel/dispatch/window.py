"""A window is a block of memory on each rank of a node, which the other ranks can read and write.

On GPUs it is torch's symmetric memory. On CPUs it is a mapped file, so that a rehearsal takes the
same steps.
"""

import math
import tempfile
from collections.abc import Callable
from functools import cache, partial

import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symmetric_memory
from torch import Tensor

from nemo_rl.emulation import allow_symmetric_memory
from nemo_rl.parallel.collectives import Axis

WINDOW_BYTES = 2**28


class Window:
    """This holds every rank's block. The ranks of `node` must all create it together."""

    barrier: Callable[[], object]
    """Work queued after this call sees all that any rank queued before it. No GPU's host waits."""

    def __init__(self, node: Axis, device: torch.device) -> None:
        self.bytes = WINDOW_BYTES
        if node.group is None:
            self._blocks = [torch.empty(self.bytes, dtype=torch.uint8, device=device)]
            self.barrier = lambda: None
        elif device.type == "cuda":
            self._map_symmetric_memory(node.group, device)
        else:
            self._map_a_file(node)

    def view(self, rank: int, dtype: torch.dtype, *shape: int) -> Tensor:
        """Return the start of the block of `rank`, as a tensor."""
        return self._blocks[rank].view(dtype)[: math.prod(shape)].view(shape)

    def _map_symmetric_memory(self, group: dist.ProcessGroup, device: torch.device) -> None:
        allow_symmetric_memory()
        self._own = symmetric_memory.empty(self.bytes, dtype=torch.uint8, device=device)
        handle = symmetric_memory.rendezvous(self._own, group)
        self._blocks = [
            handle.get_buffer(rank, (self.bytes,), torch.uint8) for rank in range(group.size())
        ]
        self.barrier = handle.barrier

    def _map_a_file(self, node: Axis) -> None:
        self.barrier = partial(dist.barrier, node.group)
        with tempfile.NamedTemporaryFile() as own:
            own.truncate(self.bytes)
            self._blocks = [
                torch.from_file(path, shared=True, size=self.bytes, dtype=torch.uint8)
                for path in node.gather_objects(own.name)
            ]
            self.barrier()  # The file is deleted once every rank has mapped it.


@cache
def window_of(node: Axis, device: torch.device) -> Window:
    """Return the one window that all layers and models on these ranks share."""
    return Window(node, device)
