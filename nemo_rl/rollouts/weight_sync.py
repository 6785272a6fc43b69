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
from nemo_rl.generation.generator import Generator
from nemo_rl.hf.disk_weights import DiskWeights
from nemo_rl.policy.worker import PolicyWorker
from nemo_rl.policy.worker_group import Policy
from nemo_rl.rollouts.collector import Collector
from nemo_rl.tracking.timer import Timer
from nemo_rl.weight_sync.groups import Rendezvous
from nemo_rl.weight_sync.links import links_apart, links_colocated
from nemo_rl.weight_sync.manifest import build_manifest
from nemo_rl.weight_sync.plan import plan_sync
from nemo_rl.weight_sync.sender import SenderConfig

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


class WeightTransfer:
    """This plans how the weights will travel from `policy` to `generator`, and connects the two."""

    def __init__(self, cluster: Cluster, policy: Policy, generator: Generator) -> None:
        self._policy = policy
        self._generator = generator
        self._in_process = cluster.in_process
        holdings = results(policy.on_all(PolicyWorker.holdings))
        needs = [need for by_rank in results(generator.on_all(Engine.needs)) for need in by_rank]
        manifest = build_manifest(generator.spec.base_model, holdings, needs)
        colocated = generator.spec.policy.generation.colocated.enabled
        by_device = needs[: len(holdings)] if colocated else needs
        plans = plan_sync(manifest, holdings, by_device, colocated, _BUCKET_BYTES)
        url = cluster.rendezvous(policy.devices[0].node)
        if cluster.in_process:
            config = SenderConfig(plans[0], Rendezvous(url, rank=0, size=1))
            results(policy.on_each(PolicyWorker.connect, [config]))
            (exchange,) = results(policy.on_all(PolicyWorker.exchange))
            results(generator.connect([lambda _: exchange]))
            return
        if colocated:
            senders, connectors = links_colocated(plans, len(needs), url)
        else:
            senders, connectors = links_apart(plans, len(holdings), url)
        results(policy.on_each(PolicyWorker.connect, senders) + generator.connect(connectors))

    def run(self, with_frozen: bool) -> None:
        """Move the weights, with one call to each actor. Raise `IncompleteSync` if any is unset."""
        sending: list[Pending[Any]] = []
        if not self._in_process:  # There, the engine runs the worker's exchange itself.
            sending = self._policy.on_all(PolicyWorker.send_weights, with_frozen)
        receiving = self._generator.on_all(Engine.receive_weights, with_frozen)
        results(sending + receiving)  # The first failure on either side ends the wait.
        if unset := max(results(receiving), key=len):
            raise IncompleteSync(unset)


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
        self._engines_have_frozen = False
        self._transfer = WeightTransfer(cluster, policy, generator)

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
                self._engines_have_frozen = False
                results(self._generator.on_all(Engine.sleep))
                results(self._policy.on_all(PolicyWorker.onload))

    def transfer(self) -> None:
        """Send the weights now, whether or not they have changed.

        Frozen weights are sent only the first time, or if the engines have lost them since. This
        raises `IncompleteSync` if any of the generator's tensors is left unset or NaN.
        """
        self._transfer.run(with_frozen=not self._engines_have_frozen)
        self._engines_have_frozen = True

    def load_from_disk(self, weights: DiskWeights) -> None:
        """Have the engines load `weights` by themselves. The next sync will replace all of them."""
        self._engines_have_frozen = False
        self._generator.weights_version = None
        results(self._generator.on_all(Engine.load_from_disk, weights))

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
