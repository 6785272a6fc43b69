"""Reserving nodes and devices, and starting actors on them."""

import os
import socket
import statistics
import tempfile
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch

from nemo_rl.cluster.actors import Actor
from nemo_rl.cluster.runtime import cluster_address, ray, running_ray
from nemo_rl.config.run import ClusterConfig
from nemo_rl.errors import UserError

DeviceType = Literal["cpu", "cuda"]

_RESERVATION_SECONDS = 300


def choose_device_type(config: ClusterConfig) -> DeviceType:
    """cuda or cpu, after checking that the devices asked for exist."""
    if cluster_address():
        with running_ray(0):
            gpus = [int(node["Resources"].get("GPU", 0)) for node in ray.nodes() if node["Alive"]]
    else:
        gpus = [torch.cuda.device_count()]
    if config.num_nodes > len(gpus):
        raise UserError(
            f"cluster.num_nodes={config.num_nodes}, but Ray has {len(gpus)}; set RAY_ADDRESS to "
            "a running Ray cluster with enough nodes"
        )
    if config.device == "cpu" or (config.device == "auto" and not any(gpus)):
        return "cpu"
    if sum(count >= config.gpus_per_node for count in gpus) < config.num_nodes:
        raise UserError(
            f"cluster.gpus_per_node={config.gpus_per_node} on {config.num_nodes} node(s) needs "
            f"{config.gpus_per_node * config.num_nodes} GPU(s), and {sum(gpus)} are present; ask "
            "for fewer, or set cluster.device=cpu"
        )
    return "cuda"


def gpu_name(config: ClusterConfig) -> str | None:
    """The card that the run would get: CUDA's name for the local one, or Ray's for its nodes'."""
    if config.device == "cpu":
        return None
    if not cluster_address():
        # Reading a card's properties makes no CUDA context.
        return torch.cuda.get_device_name(0) if torch.cuda.device_count() else None
    with running_ray(0):
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    names = [
        key.removeprefix("accelerator_type:")
        for node in nodes
        for key in node
        if key.startswith("accelerator_type:") and node.get("GPU", 0) >= config.gpus_per_node
    ]
    return statistics.mode(names) if names else None


@dataclass(frozen=True)
class Node:
    address: str
    gpu_ids: list[str]
    """As CUDA_VISIBLE_DEVICES names them."""
    cores: int
    gpu_bytes: int
    """The memory of its smallest GPU."""


def _describe_node() -> Node:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    gpus = [*map(str, ray.get_gpu_ids())]
    sizes = (torch.cuda.get_device_properties(it).total_memory for it in range(len(gpus)))
    return Node(ray.util.get_node_ip_address(), gpus, cores or 1, min(sizes, default=0))


def _free_port() -> int:
    with socket.create_server(("", 0)) as server:
        return int(server.getsockname()[1])


class Cluster:
    """One reservation for each node. Actors are given GPUs by name, so they can share them."""

    def __init__(self, config: ClusterConfig, device_type: DeviceType, scratch: Path) -> None:
        self.device_type = device_type
        self._config, self._scratch = config, scratch
        gpus = config.gpus_per_node if device_type == "cuda" else 0
        bundles = [{"CPU": 0.01, "GPU": gpus}] * config.num_nodes
        self._reservation = ray.util.placement_group(bundles, strategy="STRICT_SPREAD")
        if not self._reservation.wait(_RESERVATION_SECONDS):
            raise UserError(
                f"the run needs {config.num_nodes} node(s) with {gpus} free GPU(s), but other jobs "
                f"hold them; free now: {ray.available_resources().get('GPU', 0):g}"
            )
        describe = ray.remote(_describe_node).options
        self.nodes: list[Node] = ray.get(
            [
                describe(num_cpus=0, num_gpus=gpus, scheduling_strategy=self._on(node)).remote()
                for node in range(config.num_nodes)
            ]
        )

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
        task = ray.remote(_free_port).options(num_cpus=0, scheduling_strategy=self._on(node))
        return f"tcp://{self.nodes[node].address}:{ray.get(task.remote())}"

    def _threads_per_device(self, node: int) -> int:
        share = max(1, self.nodes[node].cores // self._config.gpus_per_node)
        # Beside a GPU, more threads only spin.
        return min(share, 2) if self.device_type == "cuda" else share

    def _on(self, node: int) -> Any:
        strategy = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy
        return strategy(self._reservation, placement_group_bundle_index=node)


@contextmanager
def open_cluster(config: ClusterConfig, device_type: DeviceType) -> Iterator[Cluster]:
    gpus = config.gpus_per_node if device_type == "cuda" else 0
    with tempfile.TemporaryDirectory(prefix="nemo_rl_") as scratch, running_ray(gpus):
        yield Cluster(config, device_type, Path(scratch))
