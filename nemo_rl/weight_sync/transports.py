"""This module moves a bucket of weights from the trainer to an engine, in one of three ways.

An engine in the trainer's own process reads the bucket itself. Processes on the same GPU share its
memory through CUDA IPC. All others join a broadcast from the first policy worker: NCCL between
GPUs, gloo between CPUs.
"""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.multiprocessing.reductions import rebuild_cuda_tensor, reduce_tensor

from nemo_rl.emulation import gpu_id
from nemo_rl.weight_sync.buckets import Bucket, TensorMeta

_TIMEOUT = timedelta(minutes=30)
_DEVICE_ARGUMENT = 6  # This argument of `rebuild_cuda_tensor` is the index of the GPU.


@dataclass(frozen=True)
class Broadcast:
    """This describes the process group over which weights are broadcast.

    Its rank 0 is the first policy worker, which sends. The other ranks receive, and there is one
    for each device of each engine.
    """

    rendezvous: str
    size: int

    def join(self, rank: int, device: torch.device) -> Any:
        """Join as `rank`, and return the new process group. torch's default group is untouched."""
        store, _, _ = next(dist.rendezvous(self.rendezvous, rank, self.size, timeout=_TIMEOUT))
        backend = dist.ProcessGroupNCCL if device.type == "cuda" else dist.ProcessGroupGloo
        return backend(store, rank, self.size, _TIMEOUT)  # type: ignore[arg-type]


@dataclass(frozen=True)
class ReceiverConfig:
    """This says how an engine gets weights from other processes.

    It uses `broadcast`, or CUDA IPC if that is None. An engine in the sender's process needs
    neither, because each `BucketHandle` then holds the bucket itself.
    """

    broadcast: Broadcast | None
    first_rank: int
    """The engine's first device has this rank in the broadcast."""
    engine_index: int
    """This is the engine's index among the engines on its GPU, which picks its IPC handle."""


@dataclass(frozen=True)
class BucketHandle:
    """A handle holds what an engine needs in order to fetch one bucket."""

    entries: list[TensorMeta]
    ipc_handles: dict[str, list[tuple[Any, ...]]] = field(default_factory=dict)
    """This maps a GPU's `gpu_id` to one CUDA IPC handle for each engine on that GPU.

    Engines cannot use the same one, because torch counts on a handle having a single reader.
    """
    data: torch.Tensor | None = None
    """This is the bucket's buffer if the engine is in the sender's process, and otherwise None."""


@dataclass(frozen=True)
class SenderConfig:
    """This says how the policy workers send their weights.

    They use CUDA IPC unless `broadcast` or `in_process` is set.
    """

    engines_per_gpu: int
    broadcast: Broadcast | None = None
    in_process: bool = False


class Sender:
    """A sender makes a policy worker's buckets available to the engines."""

    def __init__(self, config: SenderConfig, rank: int, device: torch.device) -> None:
        self._config = config
        self._by_ipc = config.broadcast is None and not config.in_process
        self._group = config.broadcast.join(0, device) if config.broadcast and rank == 0 else None
        self._offered: deque[torch.Tensor] = deque(maxlen=2)

    def offer(self, bucket: Bucket) -> BucketHandle:
        """Return a handle with which the engines can fetch `bucket`. Nothing is sent yet.

        The bucket is kept alive until two more have been offered or `release` is called, because
        the engines read it while the next one is being filled and offered.
        """
        data = bucket.data
        self._offered.append(data)
        if self._config.in_process:
            return BucketHandle(bucket.entries, data=data)
        if not self._by_ipc:
            return BucketHandle(bucket.entries)
        torch.cuda.synchronize(data.device)
        handles = [reduce_tensor(data)[1] for _ in range(self._config.engines_per_gpu)]
        return BucketHandle(bucket.entries, {gpu_id(data.device): handles})

    def send(self) -> None:
        """Broadcast the bucket that was offered last.

        This does nothing without a broadcast, or on any worker but rank 0. A broadcast is a
        collective, so every receiver must enter `Receiver.fetched` at the same time.
        """
        if self._group is not None:
            self._group.broadcast(self._offered[-1], 0).wait()

    def release(self) -> None:
        """Free the offered buckets. Call this only after the engines have loaded the last one."""
        self._offered.clear()
        if self._by_ipc:
            torch.cuda.ipc_collect()


class Receiver:
    """A receiver fetches buckets for one rank of an engine."""

    def __init__(self, config: ReceiverConfig, rank: int, device: torch.device) -> None:
        """Join the broadcast, if there is one. `rank` is the rank within the engine."""
        self._device = device
        self._engine_index = config.engine_index
        self._group = (
            config.broadcast.join(config.first_rank + rank, device) if config.broadcast else None
        )

    @contextmanager
    def fetched(self, bucket_handle: BucketHandle) -> Iterator[Bucket]:
        """Receive the bucket that `bucket_handle` describes, and yield it.

        Use its tensors only inside the `with` statement, because they may be views of the sender's
        memory.
        """
        if bucket_handle.data is not None:
            yield Bucket(bucket_handle.entries, bucket_handle.data)
        elif self._group is not None:
            data = torch.empty(
                bucket_handle.entries[-1].end, dtype=torch.uint8, device=self._device
            )
            self._group.broadcast(data, 0).wait()
            yield Bucket(bucket_handle.entries, data)
        else:
            handle = list(bucket_handle.ipc_handles[gpu_id(self._device)][self._engine_index])
            # The same GPU may have another index in this process than in the sender's.
            handle[_DEVICE_ARGUMENT] = torch.cuda.current_device()
            yield Bucket(bucket_handle.entries, rebuild_cuda_tensor(*handle))
            torch.cuda.synchronize(self._device)
