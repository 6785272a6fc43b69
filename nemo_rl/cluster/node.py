"""What the controller needs to know of a node, and the actor that stays there to find it out."""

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
    address: str
    gpu_ids: list[str]
    """As CUDA_VISIBLE_DEVICES names them."""
    cores: int
    gpu_bytes: int
    """The memory of its smallest GPU."""
    interface: str | None = None
    """For gloo: the one that the node's environment names, or else the one that has `address`."""


def usable_cores() -> int:
    """Slurm and containers allow a process fewer than its host has."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class NodeProbe:
    def __init__(self) -> None:
        self._held: list[socket.socket] = []

    def describe(self) -> Node:
        address, gpus = ray.util.get_node_ip_address(), [*map(str, ray.get_gpu_ids())]
        interface = os.environ.get("GLOO_SOCKET_IFNAME") or _interface_with(address)
        gpu_bytes = _smallest_gpu(len(gpus)) if gpus else 0
        return Node(address, gpus, usable_cores(), gpu_bytes, interface)

    def hold_port(self) -> int:
        """A port that the kernel gives to nobody else, and that torch's store can still listen on.

        One that was only seen to be free could go to another run before the store starts.
        """
        holder = socket.socket()
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("", 0))
        self._held.append(holder)
        return int(holder.getsockname()[1])

    def readable(self, files: Iterable[Path]) -> list[Path]:
        return [file for file in files if os.access(file, os.R_OK)]

    def cannot_write(self, folder: Path) -> str | None:
        """The reason, if there is one."""
        try:
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            return error.strerror
        return None


def _interface_with(address: str) -> str | None:
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, own in interfaces if address in (it.address for it in own)), None)


def _smallest_gpu(count: int) -> int:
    import torch  # It takes seconds, and a run on CPUs need not wait for it.

    return int(min(torch.cuda.get_device_properties(it).total_memory for it in range(count)))
