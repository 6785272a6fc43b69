"""This module describes a node, through an actor that runs on it."""

import ctypes
import os
import re
import socket
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil  # type: ignore[import-untyped]
import pynvml  # type: ignore[import-untyped]

from nemo_rl.cluster.caches import Caches, claim_caches
from nemo_rl.cluster.runtime import ray


@dataclass(frozen=True)
class Node:
    """This is what the controller needs to know about one machine."""

    address: str
    gpu_ids: list[str]
    """These are the run's GPUs on it, as CUDA_VISIBLE_DEVICES names them."""
    cores: int
    gpu_bytes: int
    """This is the memory of the smallest of those GPUs."""
    interface: str | None = None
    """With several nodes, gloo uses this network interface.

    It is GLOO_SOCKET_IFNAME, or else the one that has `address`.
    """
    hostname: str = ""
    nvlink_domain: str | None = None
    """Nodes whose GPUs are joined by NVLink, such as those of an NVL72 rack, have the same one."""


def in_network_order(nodes: Sequence[Node]) -> list[int]:
    """Return the indices of `nodes`, in an order that puts those close in the network together.

    The nodes of an NVLink domain are consecutive. Apart from that, they go by the numbers in their
    host names, since clusters are usually numbered rack by rack.
    """

    def padded_name(index: int) -> str:
        return re.sub(r"\d+", lambda number: number[0].zfill(10), nodes[index].hostname)

    domains: dict[str | int, list[int]] = {}
    for index in sorted(range(len(nodes)), key=padded_name):
        domains.setdefault(nodes[index].nvlink_domain or index, []).append(index)
    return [index for members in domains.values() for index in members]


def usable_cores() -> int:
    """Count the cores that this process may run on, which Slurm or a container may restrict.

    A quota on CPU time, such as Docker's `--cpus`, does not lower the count.
    """
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def usable_memory() -> int:
    """Return the bytes of this machine's memory, or its container's limit if that is less."""
    return int(ray._common.utils.get_system_memory())


class NodeProbe:
    """One of these runs on each node, and answers the controller's questions about it."""

    def __init__(self) -> None:
        self._held: list[socket.socket] = []

    def describe(self) -> Node:
        address = ray.util.get_node_ip_address()
        gpus = [str(gpu) for gpu in ray.get_gpu_ids()]
        interface = os.environ.get("GLOO_SOCKET_IFNAME") or _interface_with(address)
        gpu_bytes = _smallest_gpu(len(gpus)) if gpus else 0
        domain = _nvlink_domain() if gpus else None
        return Node(
            address, gpus, usable_cores(), gpu_bytes, interface, socket.gethostname(), domain
        )

    def hold_caches(self, node: int, num_nodes: int) -> Caches:
        """Reserve folders for this node's compiled kernels, for as long as the probe lives."""
        caches, self._cache_lock = claim_caches(node, num_nodes)
        return caches

    def hold_port(self) -> int:
        """Reserve a port: the kernel gives it to nobody else, but torch's store can listen on it.

        A port that was only checked to be free could go to another run before the store starts.
        """
        holder = socket.socket()
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("", 0))
        self._held.append(holder)
        return int(holder.getsockname()[1])

    def readable(self, files: Iterable[Path]) -> list[Path]:
        return [file for file in files if os.access(file, os.R_OK)]

    def cannot_write(self, folder: Path) -> str | None:
        """Return the reason why `folder` cannot be written to, or None if it can."""
        try:
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            return error.strerror
        return None


def _interface_with(address: str) -> str | None:
    for name, addresses in psutil.net_if_addrs().items():
        if any(own.address == address for own in addresses):
            return str(name)
    return None


def _nvlink_domain() -> str | None:
    """Name this node's NVLink domain, or return None if its NVLink reaches no other node."""
    fabric = pynvml.c_nvmlGpuFabricInfoV_t()
    try:
        pynvml.nvmlInit()
        gpu = pynvml.nvmlDeviceGetHandleByIndex(0)
        pynvml.nvmlDeviceGetGpuFabricInfoV(gpu, ctypes.byref(fabric))
    except pynvml.NVMLError:  # Most GPUs do not support the question.
        return None
    uuid = bytes(fabric.clusterUuid)
    return f"{uuid.hex()}.{fabric.cliqueId}" if any(uuid) else None


def _smallest_gpu(count: int) -> int:
    import torch  # It takes seconds, and a run on CPUs need not wait for it.

    return int(min(torch.cuda.get_device_properties(gpu).total_memory for gpu in range(count)))
