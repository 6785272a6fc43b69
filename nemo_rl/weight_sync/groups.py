"""This module makes the process groups of a weight sync, which span workers and engines."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch.distributed as dist

from nemo_rl.parallel.collectives import GROUP_TIMEOUT
from nemo_rl.weight_sync.plan import Ranks


@dataclass(frozen=True)
class Rendezvous:
    """All `size` processes of a sync meet at `url`: the workers first, then the engines' ranks."""

    url: str
    rank: int
    size: int

    def join(self, ranks: Ranks, device_type: str) -> Any:
        """Return a new group of `ranks`, on NCCL or gloo. Each of them must call this, once.

        torch's default group is untouched, since the trainer and vLLM each have their own.
        """
        backend: Any = dist.ProcessGroupNCCL if device_type == "cuda" else dist.ProcessGroupGloo
        store = dist.PrefixStore(f"{device_type} {ranks}", self._store)
        return backend(store, ranks.index(self.rank), len(ranks), GROUP_TIMEOUT)

    @cached_property
    def _store(self) -> dist.Store:
        store: dist.Store
        store, _, _ = next(dist.rendezvous(self.url, self.rank, self.size, timeout=GROUP_TIMEOUT))
        return store
