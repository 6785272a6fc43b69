"""This module describes a node, through an actor that runs on it."""

import os
import socket
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import psutil  # type: ignore[import-untyped]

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


def usable_cores() -> int:
    """Count the cores that this process may run on, which Slurm or a container may restrict.

    A quota on CPU time, such as Docker's `--cpus`, does not lower the count.
    """
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class NodeProbe:
    """One of these runs on each node, and answers the controller's questions about it."""

    def __init__(self) -> None:
        self._held: list[socket.socket] = []

    def describe(self) -> Node:
        address = ray.util.get_node_ip_address()
        gpus = [str(gpu) for gpu in ray.get_gpu_ids()]
        interface = os.environ.get("GLOO_SOCKET_IFNAME") or _interface_with(address)
        gpu_bytes = _smallest_gpu(len(gpus)) if gpus else 0
        return Node(address, gpus, usable_cores(), gpu_bytes, interface)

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


def _smallest_gpu(count: int) -> int:
    import torch  # It takes seconds, and a run on CPUs need not wait for it.

    return int(min(torch.cuda.get_device_properties(gpu).total_memory for gpu in range(count)))
