"""Reserving nodes and devices, and starting actors on them."""

import logging
import socket
import statistics
import tempfile
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import torch

from nemo_rl.cluster.actors import Actor, results
from nemo_rl.cluster.node import Node, NodeProbe
from nemo_rl.cluster.runtime import cluster_address, ray, running_ray
from nemo_rl.config.run import ClusterConfig
from nemo_rl.errors import UserError

log = logging.getLogger(__name__)

DeviceType = Literal["cpu", "cuda"]
Resources = dict[str, float]

_PATIENCE_SECONDS = 300  # For nodes to join, and again for other jobs to leave them.
_CARD = "accelerator_type:"


def choose_device_type(config: ClusterConfig) -> DeviceType:
    """cuda or cpu, after checking that the devices asked for exist."""
    if cluster_address():
        with running_ray(0):
            nodes = _wait_for_nodes(config)
        if config.device == "auto" and _device_type(config, nodes) == "cpu":
            log.warning("No node has a GPU. To wait for nodes that do, set cluster.device=cuda.")
        return _device_type(config, nodes)
    if config.num_nodes > 1:
        raise UserError(
            f"cluster.num_nodes={config.num_nodes}, but Ray has 1; set RAY_ADDRESS to a running "
            "Ray cluster with enough nodes"
        )
    nodes = [{"CPU": 1, "GPU": torch.cuda.device_count()}]
    if shortage := _shortage(config, nodes):
        raise UserError(f"{shortage}; ask for fewer, or set cluster.device=cpu")
    return _device_type(config, nodes)


def gpu_name(config: ClusterConfig) -> str | None:
    """Ray's name for the cards that the run would get on the cluster that it joins."""
    with running_ray(0):
        nodes = _holding(_bundle(config, "cuda"), _live_nodes())
    names = [key.removeprefix(_CARD) for node in nodes for key in node if key.startswith(_CARD)]
    return statistics.mode(names) if names else None


def _live_nodes() -> list[Resources]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def _device_type(config: ClusterConfig, nodes: list[Resources]) -> DeviceType:
    if config.device != "auto":
        return config.device
    return "cuda" if any(node.get("GPU") for node in nodes) else "cpu"


def _bundle(config: ClusterConfig, device_type: DeviceType) -> Resources:
    """What the run takes of each node. A head that offers no CPU is thus left alone."""
    return {"GPU": config.gpus_per_node} if device_type == "cuda" else {"CPU": 0.01}


def _holding(bundle: Resources, nodes: list[Resources]) -> list[Resources]:
    return [node for node in nodes if all(node.get(key, 0) >= bundle[key] for key in bundle)]


def _shortage(config: ClusterConfig, nodes: list[Resources]) -> str | None:
    """What is needed and what is present, if that is too little."""
    device_type = _device_type(config, nodes)
    usable = len(_holding(_bundle(config, device_type), nodes))
    if usable >= config.num_nodes:
        return None
    if device_type == "cpu":
        return f"cluster.num_nodes={config.num_nodes}, but Ray has {usable} with CPUs to offer"
    gpus = sorted((int(node["GPU"]) for node in nodes if node.get("GPU")), reverse=True)
    spread = f" (by node: {', '.join(map(str, gpus))})" if len(nodes) > 1 and gpus else ""
    return (
        f"cluster.gpus_per_node={config.gpus_per_node} on {config.num_nodes} node(s) needs "
        f"{config.gpus_per_node * config.num_nodes} GPU(s), and {sum(gpus)} are present{spread}"
    )


def _wait_for_nodes(config: ClusterConfig) -> list[Resources]:
    deadline, told = time.monotonic() + _PATIENCE_SECONDS, None
    while shortage := _shortage(config, nodes := _live_nodes()):
        if (left := deadline - time.monotonic()) <= 0:
            raise UserError(
                f"{shortage}, after {_PATIENCE_SECONDS} s of waiting; ask for fewer, or add nodes "
                f"to the cluster at {cluster_address()}"
            )
        if shortage != told:
            log.warning("Waiting up to %.0f s for nodes to join: %s.", left, shortage)
            told = shortage
        time.sleep(1)
    return nodes


def _reserve(config: ClusterConfig, device_type: DeviceType) -> Any:
    def hindrance() -> str:
        ((kind, amount),) = bundle.items()
        free, present = ray.available_resources(), ray.cluster_resources()
        return _shortage(config.model_copy(update={"device": device_type}), _live_nodes()) or (
            f"the run needs {amount:g} {kind}(s) on each of {config.num_nodes} node(s), and other "
            f"jobs leave {free.get(kind, 0):g} of the cluster's {present.get(kind, 0):g} free"
        )

    bundle = _bundle(config, device_type)
    reservation = ray.util.placement_group([bundle] * config.num_nodes, strategy="STRICT_SPREAD")
    if not reservation.wait(min(10, _PATIENCE_SECONDS)):
        log.warning("Waiting up to %d s for devices: %s.", _PATIENCE_SECONDS, hindrance())
        if not reservation.wait(_PATIENCE_SECONDS):
            raise UserError(f"{hindrance()}, after {_PATIENCE_SECONDS} s of waiting")
    return reservation


class Cluster:
    """One reservation for each node. Actors are given GPUs by name, so they can share them."""

    def __init__(self, config: ClusterConfig, device_type: DeviceType, scratch: Path) -> None:
        self.device_type = device_type
        self._config, self._scratch = config, scratch
        self._reservation = _reserve(config, device_type)
        gpus = _bundle(config, device_type).get("GPU", 0)
        self.probes: list[Actor[NodeProbe]] = [
            Actor(
                f"node {it}", NodeProbe.__module__, num_gpus=gpus, scheduling_strategy=self._on(it)
            )
            for it in range(config.num_nodes)
        ]
        results([probe.build(NodeProbe) for probe in self.probes])
        self.nodes: list[Node] = results([probe.call(NodeProbe.describe) for probe in self.probes])

    def spawn(
        self,
        label: str,
        module: str,
        node: int = 0,
        gpus: range = range(0),
        env: Mapping[str, str] | None = None,
        threads: int = 1,
    ) -> Actor[Any]:
        """An actor that sees the node's GPUs `gpus`, and serves `threads` calls at a time."""
        gpu_ids = self.nodes[node].gpu_ids[gpus.start : gpus.stop]
        variables = {
            "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",
            # vLLM takes an empty list to mean that GPUs will come later.
            "CUDA_VISIBLE_DEVICES": ",".join(gpu_ids) or "-1",
            "OMP_NUM_THREADS": str(self._threads_per_device(node)),
            "VLLM_HOST_IP": "127.0.0.1",
        }
        if self.device_type == "cpu":
            variables["THP_MEM_ALLOC_ENABLE"] = "1"  # Huge pages for torch's large allocations.
        if len(self.nodes) == 1:
            loopback = socket.if_indextoname(1)
            variables |= {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
        elif interface := self.nodes[node].interface:
            # gloo would go by the host's name, which often resolves to a loopback address.
            variables["GLOO_SOCKET_IFNAME"] = interface
        return Actor(
            label,
            module,
            scheduling_strategy=self._on(node),
            runtime_env={"env_vars": variables | dict(env or {})},
            max_concurrency=threads,
        )

    def rendezvous(self, node: int) -> str:
        """Where a new process group meets, given the node of its rank 0."""
        if not cluster_address():
            # Unlike a TCP store, a file opens no port and looks up no name.
            return (self._scratch / uuid.uuid4().hex).as_uri()
        port = self.probes[node].call(NodeProbe.hold_port).result()
        return f"tcp://{self.nodes[node].address}:{port}"

    def _threads_per_device(self, node: int) -> int:
        share = max(1, self.nodes[node].cores // self._config.gpus_per_node)
        # Beside a GPU, more threads only spin.
        return min(share, 2) if self.device_type == "cuda" else share

    def _on(self, node: int) -> Any:
        strategy = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy
        return strategy(self._reservation, placement_group_bundle_index=node)


@contextmanager
def open_cluster(config: ClusterConfig, device_type: DeviceType) -> Iterator[Cluster]:
    """The block is one Ray job, whose actors and reservation end with it."""
    gpus = config.gpus_per_node if device_type == "cuda" else 0
    with tempfile.TemporaryDirectory(prefix="nemo_rl_") as scratch, running_ray(gpus):
        yield Cluster(config, device_type, Path(scratch))
