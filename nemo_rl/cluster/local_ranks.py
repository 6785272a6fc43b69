"""This module calls a function on several new ranks of this machine, with no Ray."""

import multiprocessing
import os
import socket
import tempfile
from collections.abc import Callable, Sequence
from datetime import timedelta
from multiprocessing import forkserver
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

Join = Callable[[str, int, int], None]
"""This joins the process group. It takes the URL of the group's store, the rank and the size."""


def start_fork_server(modules: Sequence[str]) -> None:
    """Begin to import `modules` in the process that CPU ranks are forked from, and do not wait."""
    multiprocessing.set_forkserver_preload([__name__, *modules])
    forkserver.ensure_running()


def run_on_ranks(world_size: int, function: Callable[..., Any], *args: Any) -> list[Any]:
    """Call `function(*args)` on each of `world_size` new CPU ranks, and return each one's result.

    The ranks are forked from a parent that did the imports. If one fails, the others are ended, and
    torch's `ProcessException` is raised.
    """
    return run_in_processes(world_size, "forkserver", _join_on_a_cpu, function, args)


def run_in_processes(
    world_size: int,
    start_method: str,
    join: Join,
    function: Callable[..., Any],
    args: Sequence[Any],
) -> list[Any]:
    """Do as `run_on_ranks` does, with any start method of `multiprocessing` and any backend."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        torch.multiprocessing.start_processes(
            _rank, (world_size, folder, join, function, args), world_size, start_method=start_method
        )
        return [torch.load(folder / f"{rank}.pt", weights_only=False) for rank in range(world_size)]


def _join_on_a_cpu(store: str, rank: int, world_size: int) -> None:
    dist.init_process_group("gloo", store, timedelta(seconds=120), world_size, rank)


def _rank(
    rank: int,
    world_size: int,
    folder: Path,
    join: Join,
    function: Callable[..., Any],
    args: Sequence[Any],
) -> None:
    torch.set_num_threads(1)
    loopback = socket.if_indextoname(1)
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = loopback
    join((folder / "store").as_uri(), rank, world_size)
    torch.save(function(*args), folder / f"{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()
