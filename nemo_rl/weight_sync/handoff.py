"""A handoff passes a worker's buckets to the engines on its device.

NCCL cannot connect two processes on one GPU. So the worker receives on the engines' behalf, and
lends them each bucket through CUDA IPC. They agree on when it is theirs over a gloo group, which
fails at once if a process dies. On a CPU, that group also carries the bucket itself.

A bucket on a GPU goes through these steps, and the worker builds the next one during the third:

1. The worker waits until its GPU has written the bucket.
2. It broadcasts one IPC handle for each engine, because torch counts on a handle having one reader.
3. Each engine loads the bucket, waits until its GPU has read it, and drops its handle.
4. All meet at a barrier, and only then does the worker free the bucket.
"""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch.multiprocessing.reductions import rebuild_cuda_tensor, reduce_tensor

from nemo_rl.weight_sync.buckets import Bucket, Section, TensorMeta
from nemo_rl.weight_sync.groups import Rendezvous
from nemo_rl.weight_sync.plan import Ranks

_DEVICE_ARGUMENT = 6  # This argument of `rebuild_cuda_tensor` is the index of the GPU.


class _Offer(NamedTuple):
    section: Section
    entries: list[TensorMeta]
    size: int
    ipc_handles: list[tuple[Any, ...]]


class Handoff:
    """This is one end of a handoff. `ranks` are the worker, and then the engines on its device."""

    def __init__(self, rendezvous: Rendezvous, ranks: Ranks, device: torch.device) -> None:
        self._group = rendezvous.join(ranks, "cpu")
        self._device = device
        self._on_gpu = device.type == "cuda"

    def lend(self, buckets: Iterator[Bucket]) -> None:
        """On the worker, pass on `buckets`, and return when the engines have loaded the last."""
        lent = None
        with _shareable_allocations():
            for bucket in buckets:
                if lent is not None:
                    self._group.barrier().wait()
                lent = bucket.data  # This keeps it alive until the next barrier.
                self._offer(bucket)
        if lent is not None:
            self._group.barrier().wait()
        del lent
        self._broadcast(None)
        if self._on_gpu:
            torch.cuda.ipc_collect()

    def buckets(self, with_frozen: bool) -> Iterator[Bucket]:
        """On an engine, yield the buckets that the worker lends, which it has chosen already.

        A bucket may be the worker's memory, so keep no view of it when you ask for the next one.
        """
        while offer := self._broadcast(None):
            bucket = Bucket(offer.section, offer.entries, self._borrow(offer))
            yield bucket
            if self._on_gpu:
                torch.cuda.synchronize(self._device)
            bucket.release()
            self._group.barrier().wait()

    def _offer(self, bucket: Bucket) -> None:
        handles = []
        if self._on_gpu:
            torch.cuda.synchronize(self._device)
            handles = [reduce_tensor(bucket.data)[1] for _ in range(self._group.size() - 1)]
        self._broadcast(_Offer(bucket.section, bucket.entries, len(bucket.data), handles))
        if not self._on_gpu:
            self._group.broadcast(bucket.data, 0).wait()

    def _borrow(self, offer: _Offer) -> torch.Tensor:
        if self._on_gpu:
            handle = list(offer.ipc_handles[self._group.rank() - 1])
            # The same GPU may have another index in this process than in the worker's.
            handle[_DEVICE_ARGUMENT] = torch.cuda.current_device()
            data: torch.Tensor = rebuild_cuda_tensor(*handle)
        else:
            data = torch.empty(offer.size, dtype=torch.uint8, device=self._device)
            self._group.broadcast(data, 0).wait()
        return data

    def _broadcast(self, offer: _Offer | None) -> _Offer | None:
        """Return the worker's `offer` in every process. None ends the sync."""
        message = bytearray(pickle.dumps(offer))
        length = torch.tensor([len(message)], device="cpu")
        self._group.broadcast(length, 0).wait()
        if self._group.rank() > 0:
            message = bytearray(int(length))
        self._group.broadcast(torch.frombuffer(message, dtype=torch.uint8), 0).wait()
        received: _Offer | None = pickle.loads(message)
        return received


@contextmanager
def _shareable_allocations() -> Iterator[None]:
    """Turn off the allocator's `expandable_segments` inside the `with`, if the user has set it.

    Another process can open such memory only through the system call `pidfd_getfd`, which
    containers often refuse. torch 2.14 has no public way to read or change the setting.
    """
    settings = torch._C._accelerator_getAllocatorSettings()
    if "expandable_segments" not in settings:
        yield
        return
    # The other settings are repeated, since torch resets those that are left out.
    torch._C._accelerator_setAllocatorSettings(f"{settings.rstrip(', ')},expandable_segments:False")
    try:
        yield
    finally:
        torch._C._accelerator_setAllocatorSettings(settings)
