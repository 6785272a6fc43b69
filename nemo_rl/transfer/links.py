"""The two ways a bucket reaches an engine.

Processes on the same GPU share its memory through CUDA IPC. All others join a broadcast from the
first policy worker: NCCL between GPUs, gloo between CPUs.
"""

from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.multiprocessing.reductions import rebuild_cuda_tensor, reduce_tensor

from nemo_rl.transfer.buckets import Bucket, Entry

_TIMEOUT = timedelta(minutes=30)
_DEVICE_ARGUMENT = 6  # Of rebuild_cuda_tensor.


@dataclass(frozen=True)
class Broadcast:
    """A group of the sender, as rank 0, and every generation device."""

    rendezvous: str
    size: int

    def join(self, rank: int, device: torch.device) -> Any:
        store, _, _ = next(dist.rendezvous(self.rendezvous, rank, self.size, timeout=_TIMEOUT))
        backend = dist.ProcessGroupNCCL if device.type == "cuda" else dist.ProcessGroupGloo
        return backend(store, rank, self.size, _TIMEOUT)  # type: ignore[arg-type]


@dataclass(frozen=True)
class Parcel:
    """What an engine needs in order to fetch one bucket."""

    entries: list[Entry]
    ipc_handles: dict[str, tuple[Any, ...]] = field(default_factory=dict)
    """By the UUID of the GPU."""


def _uuid(device: torch.device) -> str:
    return str(torch.cuda.get_device_properties(device).uuid)


class Sender:
    def __init__(self, broadcast: Broadcast | None, rank: int, device: torch.device) -> None:
        self._by_ipc = broadcast is None
        self._group = broadcast.join(0, device) if broadcast and rank == 0 else None
        self._offered: torch.Tensor | None = None

    def offer(self, bucket: Bucket) -> Parcel:
        """Hold `bucket` until the next offer."""
        self._offered = data = bucket.data
        if not self._by_ipc:
            return Parcel(bucket.entries)
        torch.cuda.synchronize(data.device)
        return Parcel(bucket.entries, {_uuid(data.device): reduce_tensor(data)[1]})

    def send(self) -> None:
        """Runs at the same time as the receivers' `fetch`."""
        if self._group is not None:
            self._group.broadcast(self._offered, 0).wait()

    def release(self) -> None:
        self._offered = None
        if self._by_ipc:
            torch.cuda.ipc_collect()


class Receiver:
    def __init__(self, broadcast: Broadcast | None, rank: int, device: torch.device) -> None:
        self._device = device
        self._group = broadcast.join(rank, device) if broadcast else None

    def fetch(self, parcel: Parcel) -> Bucket:
        """A bucket in our own memory, since vLLM may hold its tensors until later ones arrive."""
        data = torch.empty(parcel.entries[-1].end, dtype=torch.uint8, device=self._device)
        if self._group is not None:
            self._group.broadcast(data, 0).wait()
        else:
            handle = list(parcel.ipc_handles[_uuid(self._device)])
            handle[_DEVICE_ARGUMENT] = data.device.index
            shared = rebuild_cuda_tensor(*handle)
            data.copy_(shared)
            torch.cuda.synchronize(self._device)
        return Bucket(parcel.entries, data)
