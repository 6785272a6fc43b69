"""The weight sync hands the policy's weights to the generator, before rollouts and validations.

This module is the controller's side of it, and the package `nemo_rl.weight_sync` moves the bytes.
If `choose_allocation` has decided that colocated engines sleep, this module also makes them take
turns with the trainer: the generator sleeps during training, and the trainer is offloaded as needed
during rollouts.
"""

import logging
from collections.abc import Sequence
from typing import Any

from nemo_rl.cluster.actors import Pending, results
from nemo_rl.cluster.base import Cluster
from nemo_rl.errors import RunStopped
from nemo_rl.generation.engine import Engine
from nemo_rl.policy.worker import PolicyWorker
from nemo_rl.policy.worker_group import Policy
from nemo_rl.rollouts.collector import Collector
from nemo_rl.tracking.timer import Timer
from nemo_rl.weight_sync.transports import Broadcast, BucketHandle, SenderConfig

log = logging.getLogger(__name__)

_BUCKET_BYTES = 2**29


class IncompleteSync(RunStopped):
    """After a sync, some of the generator's tensors were not replaced, or hold a NaN."""

    def __init__(self, unset: Sequence[str]) -> None:
        self.unset = unset
        super().__init__(
            f"the weight sync left {len(unset)} of the generator's tensors unset or NaN, the "
            f"first being {unset[0]}"
        )


class WeightSync:
    """This copies the policy's weights to the generator that `collector` samples from.

    In each step, start rollouts only after `sync_weights` and before `release_gpus`, since the
    generator may be asleep at other times. If `in_flight` is true, a sync does not wait for running
    rollouts, which go on under the new weights. Otherwise it first waits for those that began on
    earlier weights to end.
    """

    def __init__(
        self, cluster: Cluster, policy: Policy, collector: Collector, in_flight: bool
    ) -> None:
        self._policy = policy
        self._collector = collector
        self._generator = generator = collector.generator
        self._in_flight = in_flight
        self._sleeps = generator.spec.allocation.sleeps
        self._has_offloaded = False
        broadcast = None
        if not (generator.spec.shares_gpus or cluster.in_process):
            rendezvous = cluster.rendezvous(policy.devices[0].node)
            broadcast = Broadcast(rendezvous, 1 + generator.receivers)
        config = SenderConfig(generator.spec.allocation.engines, broadcast, cluster.in_process)
        results(policy.on_all(PolicyWorker.connect, config) + generator.connect(broadcast))

    def sync_weights(self, timer: Timer) -> None:
        """Give the generator the policy's present weights, and wake it if it sleeps.

        Nothing is sent to a generator that never sleeps and already has these weights. Before a
        generator wakes, the trainer is offloaded as far as is needed to make room.
        """
        generator = self._generator
        version = self._policy.version
        if not self._in_flight:
            self._collector.finish_older_than(version, timer)
        with timer("prepare_for_generation/total"):
            if self._sleeps:
                self._offload_trainer(keep_weights=True)
                results(generator.on_all(Engine.wake_weights))
            with timer("prepare_for_generation/transfer_and_update_weights"):
                # Sleep loses the weights, so they are sent even if they have not changed.
                if self._sleeps or generator.weights_version != version:
                    with generator.paused():
                        self.transfer()
                    generator.weights_version = version
            if self._sleeps:
                self._offload_trainer(keep_weights=False)
                results(generator.on_all(Engine.wake_cache))

    def release_gpus(self, timer: Timer) -> None:
        """Put the generator to sleep, and move any offloaded trainer state back to the GPUs.

        This does nothing if the generator never sleeps.
        """
        with timer("prepare_for_training"):
            if self._sleeps:
                results(self._generator.on_all(Engine.sleep))
                results(self._policy.on_all(PolicyWorker.onload))

    def transfer(self) -> None:
        """Send all weights in buckets. The policy fills one while the generator loads another.

        This raises `IncompleteSync` if any of the generator's tensors is left unset or NaN.
        """
        policy, generator = self._policy, self._generator
        loading = generator.on_all(Engine.begin_update)
        while handle := self._next_bucket(loading):
            loading = policy.on_all(PolicyWorker.send_weights)
            loading += generator.on_all(Engine.update, handle)
        releasing = policy.on_all(PolicyWorker.release_weights)
        unset = max(results(generator.on_all(Engine.finish_update)), key=len)
        results(releasing)
        if unset:
            raise IncompleteSync(unset)

    def _next_bucket(self, loading: Sequence[Pending[Any]]) -> BucketHandle | None:
        """Have the workers fill the next bucket, and wait for that and for the `loading` calls.

        Return the bucket's handle, or None if no weights are left to send.
        """
        filling = self._policy.on_all(PolicyWorker.next_bucket, _BUCKET_BYTES)
        handles = [handle for handle in results([*loading, *filling]) if handle]
        if not handles:
            return None
        by_gpu = {gpu: ipc for handle in handles for gpu, ipc in handle.ipc_handles.items()}
        return BucketHandle(handles[0].entries, by_gpu, handles[0].data)

    def _offload_trainer(self, keep_weights: bool) -> None:
        fraction = self._generator.spec.allocation.memory_fraction
        moved = any(results(self._policy.on_all(PolicyWorker.offload, fraction, keep_weights)))
        if moved and not self._has_offloaded:
            self._has_offloaded = True
            log.info(
                "The trainer moves to host memory during rollouts, to leave %g of each GPU to the "
                "generator. A lower vllm_cfg.gpu_memory_utilization may avoid that.",
                fraction,
            )
