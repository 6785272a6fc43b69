"""This module starts a run's actors on the nodes that it has reserved from Ray."""

import socket
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from nemo_rl import emulation
from nemo_rl.cluster.actors import Actor, results
from nemo_rl.cluster.base import DeviceType
from nemo_rl.cluster.caches import Caches
from nemo_rl.cluster.event_loop import BackgroundLoop
from nemo_rl.cluster.node import Node, NodeProbe, in_network_order
from nemo_rl.cluster.ray_actor import RayActor
from nemo_rl.cluster.resources import reserve
from nemo_rl.cluster.runtime import cluster_address, ray
from nemo_rl.config.common_sections import ClusterConfig


class RayCluster:
    """This cluster reserves the run's devices from Ray, and starts each actor as a process.

    Ray assigns each node's reserved GPUs to one `NodeProbe` actor. Other actors get their GPUs
    through CUDA_VISIBLE_DEVICES and not from Ray's scheduler, so a trainer and an engine can use
    the same GPU.
    """

    in_process = False

    def __init__(
        self, config: ClusterConfig, device_type: DeviceType, scratch: Path, loop: BackgroundLoop
    ) -> None:
        self.device_type = device_type
        self.loop = loop
        self._config = config
        self._scratch = scratch
        self._reservation = reserve(config, device_type)
        gpus = config.real_gpus_per_node if device_type == "cuda" else 0
        probes: list[RayActor[NodeProbe]] = [
            RayActor(
                f"node probe {bundle}",
                NodeProbe.__module__,
                num_gpus=gpus,
                scheduling_strategy=self._in_bundle(bundle),
            )
            for bundle in range(config.num_nodes)
        ]
        results([probe.build(NodeProbe) for probe in probes])
        nodes = results([probe.call(NodeProbe.describe) for probe in probes])
        if gpus and config.emulate_gpus:
            nodes = [_with_emulated_gpus(node, config.gpus_per_node) for node in nodes]
        # Ray puts the reservation's bundles on its nodes in no useful order.
        self._bundles = in_network_order(nodes)
        self.probes = [probes[bundle] for bundle in self._bundles]
        self.nodes: Sequence[Node] = [nodes[bundle] for bundle in self._bundles]
        self._caches = self._hold_caches()

    def spawn(
        self,
        label: str,
        module: str,
        node: int = 0,
        gpus: range = range(0),
        env: Mapping[str, str] | None = None,
        threads: int = 1,
    ) -> Actor[Any]:
        gpu_ids = self.nodes[node].gpu_ids[gpus.start : gpus.stop]
        variables = {
            "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",
            # "-1" hides all GPUs. vLLM would take an empty list to mean that GPUs will come later.
            "CUDA_VISIBLE_DEVICES": ",".join(dict.fromkeys(gpu_ids)) or "-1",
            "OMP_NUM_THREADS": str(self._threads_per_device(node)),
            "VLLM_HOST_IP": "127.0.0.1",
        }
        variables |= self._caches[node].variables_for(label)
        if gpu_ids and self._config.emulate_gpus:
            variables |= emulation.variables(gpus, self._config.gpus_per_node)
        if self.device_type == "cpu":
            # This makes torch use huge pages for large allocations.
            variables["THP_MEM_ALLOC_ENABLE"] = "1"
        if len(self.nodes) == 1:
            loopback = socket.if_indextoname(1)
            variables |= {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
        elif interface := self.nodes[node].interface:
            # gloo would go by the host's name, which often resolves to a loopback address.
            variables["GLOO_SOCKET_IFNAME"] = interface
        return RayActor(
            label,
            module,
            variables | dict(env or {}),
            neighbor=self.probes[node],
            scheduling_strategy=self._in_bundle(self._bundles[node]),
            max_concurrency=threads,
        )

    def rendezvous(self, node: int) -> str:
        if not cluster_address():
            # Unlike a TCP store, a file opens no port and looks up no name.
            return (self._scratch / uuid.uuid4().hex).as_uri()
        port = self.probes[node].call(NodeProbe.hold_port).result()
        return f"tcp://{self.nodes[node].address}:{port}"

    def controller_address(self, node: int) -> str:
        own: str = ray.util.get_node_ip_address()
        is_here = not cluster_address() or own == self.nodes[node].address
        return "127.0.0.1" if is_here else own

    def _hold_caches(self) -> list[Caches]:
        count = len(self.probes)
        if self.device_type == "cpu":  # No kernel is compiled.
            return [Caches({})] * count
        calls = [
            probe.call(NodeProbe.hold_caches, node, count) for node, probe in enumerate(self.probes)
        ]
        return results(calls)

    def _threads_per_device(self, node: int) -> int:
        cores = max(1, self.nodes[node].cores // self._config.gpus_per_node)
        # An actor that computes on a GPU gains nothing from more threads, which only busy-wait.
        return min(cores, 2) if self.device_type == "cuda" else cores

    def _in_bundle(self, bundle: int) -> Any:
        strategy = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy
        return strategy(self._reservation, placement_group_bundle_index=bundle)


def _with_emulated_gpus(node: Node, count: int) -> Node:
    """Divide the node's one GPU into `count`, which all have its id."""
    return replace(node, gpu_ids=node.gpu_ids * count, gpu_bytes=node.gpu_bytes // count)
