"""A host copy holds one rank's part of a checkpoint, so that training can go on while it is saved.

torch's own `async_save` is not used, because its stagers cannot reuse buffers for a `LocalShard`.
"""

import copy
import mmap
import weakref
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from nemo_rl.checkpoint.dcp import State, save_state
from nemo_rl.parallel.collectives import GROUP_TIMEOUT, Axis
from nemo_rl.parallel.shards import LocalShard

_ALLOCATING_THREADS = 8
_LARGE_BYTES = 2**20  # A smaller tensor is copied quickly enough without pinning.


class HostCopy:
    """This copies states into buffers in host memory, and saves them from there on any thread.

    The buffers are kept from one save to the next, because allocating and pinning them takes far
    longer than the copy. Every rank of `ranks` must create one, and make the same calls.
    """

    def __init__(self, ranks: Axis) -> None:
        assert ranks.group is not None
        # Ranks must issue a group's collectives in the same order, which two threads cannot ensure.
        # So saving has a group of its own, on gloo, which needs no GPU.
        group = dist.new_group(
            dist.get_process_group_ranks(ranks.group),
            timeout=GROUP_TIMEOUT,
            backend="gloo",
            use_local_synchronization=True,
        )
        assert isinstance(group, dist.ProcessGroup)
        self._ranks = replace(ranks, group=group)
        self._buffers: dict[tuple[str, str], Tensor] = {}
        self._states: dict[str, State] = {}

    def fill(self, states: Mapping[str, State]) -> None:
        """Copy `states`, which may be changed as soon as this returns. No `save` may be running."""
        tensors = {
            (part, key): value.values if isinstance(value, LocalShard) else value
            for part, state in states.items()
            for key, value in state.items()
            if isinstance(value, LocalShard | Tensor)
        }
        # An optimizer has no state until its first step, so a later save may bring new entries.
        new = {name: tensor for name, tensor in tensors.items() if name not in self._buffers}
        self._buffers |= zip(new, _allocate([*new.values()]), strict=True)
        for name, tensor in tensors.items():
            self._buffers[name].copy_(tensor)
        self._states = {
            part: {key: self._copy_of(part, key, value) for key, value in state.items()}
            for part, state in states.items()
        }

    def save(self, folder: Path) -> None:
        """Write each state of the last `fill` into the subfolder of its name."""
        for part, state in self._states.items():
            save_state(state, folder / part, self._ranks)

    def _copy_of(self, part: str, key: str, value: Any) -> Any:
        if isinstance(value, LocalShard):
            return replace(value, values=self._buffers[part, key])
        return self._buffers[part, key] if isinstance(value, Tensor) else copy.deepcopy(value)


def _allocate(tensors: list[Tensor]) -> list[Tensor]:
    """Return a host buffer for each of `tensors`. Those for large tensors on a GPU are pinned."""
    # Most of the time goes into the first touch of each page, which threads can do in parallel.
    with ThreadPoolExecutor(_ALLOCATING_THREADS) as pool:
        buffers = list(pool.map(_zeros_on_host, tensors))
    for tensor, buffer in zip(tensors, buffers, strict=True):
        if tensor.is_cuda and tensor.nbytes >= _LARGE_BYTES:
            _pin(buffer)
    return buffers


def _zeros_on_host(like: Tensor) -> Tensor:
    """Return zeros. A large tensor gets pages of its own, since memory is pinned by the page."""
    if like.nbytes < _LARGE_BYTES:
        return torch.zeros(like.shape, dtype=like.dtype)
    pages = mmap.mmap(-1, like.nbytes, mmap.MAP_PRIVATE)
    with suppress(OSError):  # The kernel may have no huge pages, which only makes this slower.
        pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=like.dtype).view(like.shape).zero_()


def _pin(buffer: Tensor) -> None:
    """Pin `buffer` in place, for as long as it exists.

    `pin_memory=True` would round its size up to a power of two, and never give the memory back.
    """
    runtime = torch.cuda.cudart()
    torch.cuda.check_error(runtime.cudaHostRegister(buffer.data_ptr(), buffer.nbytes, 0))
    unpin = weakref.finalize(buffer, runtime.cudaHostUnregister, buffer.data_ptr())
    unpin.atexit = False
