"""This module samples the memory and utilization of the GPUs on every node."""

import threading
from statistics import fmean

import torch

from nemo_rl.cluster.actors import Actor, results
from nemo_rl.cluster.base import Cluster

_SAMPLE_SECONDS = 0.5


class _NodeMonitor:
    """This actor polls one node's GPUs from a thread. It reads NVML, and makes no CUDA context."""

    def __init__(self, node: int, gpus: int) -> None:
        self._node = node
        self._gpus = gpus
        self._samples = [self._sample()]
        self._closed = threading.Event()
        threading.Thread(target=self._keep_sampling, daemon=True).start()

    def read(self) -> dict[str, float]:
        """Return each GPU's mean utilization and peak memory since the last read."""
        samples = [*self._samples, self._sample()]
        self._samples = []
        metrics = {}
        for gpu, readings in enumerate(zip(*samples, strict=True)):
            name = f"ray/node.{self._node}.gpu.{gpu}"
            metrics[f"{name}.util"] = fmean(use for use, _ in readings)
            metrics[f"{name}.mem_gb"] = max(memory for _, memory in readings) / 2**30
        return metrics

    def close(self) -> None:
        self._closed.set()

    def _sample(self) -> list[tuple[int, int]]:
        """Return each GPU's utilization in percent, and its used memory in bytes."""
        gpus = range(self._gpus)
        return [(torch.cuda.utilization(gpu), torch.cuda.device_memory_used(gpu)) for gpu in gpus]

    def _keep_sampling(self) -> None:
        while not self._closed.wait(_SAMPLE_SECONDS):
            # The sample is taken first, because `read` may replace `_samples` during that call.
            sample = self._sample()
            self._samples.append(sample)


class GpuMonitor:
    """This starts a monitor on each node that has GPUs, and collects their readings."""

    def __init__(self, cluster: Cluster, enabled: bool) -> None:
        self._monitors: list[Actor[_NodeMonitor]] = []
        self._building = []
        for number, node in enumerate(cluster.nodes if enabled else []):
            if gpus := len(set(node.gpu_ids)):  # Emulated GPUs are read as their one card.
                monitor = cluster.spawn(f"GPU monitor {number}", __name__, number, range(gpus))
                self._building.append(monitor.build(_NodeMonitor, number, gpus))
                self._monitors.append(monitor)

    def read(self) -> dict[str, float]:
        """Return the metrics of all GPUs since the last read, or nothing if monitoring is off."""
        results(self._building)
        readings = results([monitor.call(_NodeMonitor.read) for monitor in self._monitors])
        return {name: value for reading in readings for name, value in reading.items()}
