"""Handing the policy's weights to the generator, and a shared GPU back and forth."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from nemo_rl.cluster.actors import Pending, results
from nemo_rl.cluster.placement import Cluster
from nemo_rl.errors import RunStopped
from nemo_rl.generation.engine import Engine
from nemo_rl.generation.generator import Generator
from nemo_rl.policy.worker import PolicyWorker
from nemo_rl.policy.worker_group import Policy
from nemo_rl.tracking.timer import Timer
from nemo_rl.weight_sync.transports import Broadcast, BucketHandle

log = logging.getLogger(__name__)

PREPARE = "prepare_for_generation/total"
TRANSFER = "prepare_for_generation/transfer_and_update_weights"
_BUCKET_BYTES = 2**29


class IncompleteSync(RunStopped):
    def __init__(self, unset: Sequence[str]) -> None:
        self.unset = unset
        super().__init__(
            f"the weight sync left {len(unset)} of the generator's tensors unset or NaN, the "
            f"first being {unset[0]}"
        )


class WeightSync:
    """A generator that sleeps does so outside `generating`."""

    def __init__(self, cluster: Cluster, policy: Policy, generator: Generator) -> None:
        self._policy, self._generator = policy, generator
        self._sleeps = generator.spec.allocation.sleeps
        self._synced_version: int | None = None
        self._has_offloaded = False
        broadcast = None
        if not generator.spec.shares_gpus:
            rendezvous = cluster.rendezvous(policy.devices[0].node)
            broadcast = Broadcast(rendezvous, 1 + generator.receivers)
        senders = policy.on_all(PolicyWorker.connect, broadcast, generator.spec.allocation.engines)
        results(senders + generator.connect(broadcast))

    @property
    def version(self) -> int:
        """The policy's."""
        return self._policy.version

    @contextmanager
    def generating(self, timer: Timer) -> Iterator[None]:
        """Inside, the generator is awake and holds the policy's present weights."""
        with timer(PREPARE):
            if self._sleeps:
                self._make_room(keep_weights=True)
                results(self._generator.on_all(Engine.wake_weights))
            with timer(TRANSFER):
                if self._sleeps or self._synced_version != self._policy.version:
                    with self._generator.paused():
                        self.transfer()
            if self._sleeps:
                self._make_room(keep_weights=False)
                results(self._generator.on_all(Engine.wake_cache))
        yield
        with timer("prepare_for_training"):
            if self._sleeps:
                results(self._generator.on_all(Engine.sleep))
                results(self._policy.on_all(PolicyWorker.onload))

    def transfer(self) -> None:
        """The policy fills each bucket while the generator loads the one before."""
        policy, generator = self._policy, self._generator
        loading = generator.on_all(Engine.begin_update)
        while bucket_handle := self._next_bucket_handle(loading):
            loading = policy.on_all(PolicyWorker.send_weights)
            loading += generator.on_all(Engine.update, bucket_handle)
        releasing = policy.on_all(PolicyWorker.release_weights)
        unset = max(results(generator.on_all(Engine.finish_update)), key=len)
        results(releasing)
        if unset:
            raise IncompleteSync(unset)
        self._synced_version = policy.version

    def _next_bucket_handle(self, loading: Sequence[Pending[Any]]) -> BucketHandle | None:
        offering = self._policy.on_all(PolicyWorker.next_bucket, _BUCKET_BYTES)
        offers = [it for it in results([*loading, *offering]) if it]
        handles = {gpu: handle for offer in offers for gpu, handle in offer.ipc_handles.items()}
        return BucketHandle(offers[0].entries, handles) if offers else None

    def _make_room(self, keep_weights: bool) -> None:
        share = self._generator.spec.allocation.memory_fraction
        moved = any(results(self._policy.on_all(PolicyWorker.offload, share, keep_weights)))
        if moved and not self._has_offloaded:
            self._has_offloaded = True
            log.info(
                "The trainer moves to host memory during rollouts, to leave %g of each GPU to the "
                "generator. A lower vllm_cfg.gpu_memory_utilization may avoid that.",
                share,
            )
