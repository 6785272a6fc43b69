"""With `cluster.in_process=true`, the actors are plain objects in the controller's process.

A call runs on the thread that makes it, unless it is a background call or the actor serves several
calls at a time, as a scorer does. So `breakpoint()` works in the trainer and the engine, and an
error arrives with its own traceback, and causes no restart.
"""

import os
import socket
import threading
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

import torch

from nemo_rl.cluster.actors import Actor, Pending
from nemo_rl.cluster.base import DeviceType
from nemo_rl.cluster.event_loop import BackgroundLoop, background_loop
from nemo_rl.cluster.node import Node, usable_cores

T = TypeVar("T")
R = TypeVar("R")
P = ParamSpec("P")


class InProcessActor(Generic[T]):
    """This actor is an object in the controller's process.

    If `threads` is 1, calls run one at a time, each on its caller's thread. Otherwise they run on a
    pool of that many threads.
    """

    def __init__(self, label: str, threads: int, cleanup: ExitStack) -> None:
        self._label = label
        self._cleanup = cleanup
        self._lock = threading.Lock()
        self._threads = ThreadPoolExecutor(threads) if threads > 1 else None
        self._background = ThreadPoolExecutor(1)

    def build(self, factory: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> Pending[None]:
        self._object = factory(*args, **kwargs)
        if self._threads:
            self._cleanup.callback(self._threads.shutdown, cancel_futures=True)
        # No process exits when this actor ends, so its object must free its own resources.
        if close := getattr(self._object, "close", None):
            self._cleanup.callback(close)
        self._cleanup.callback(self._background.shutdown)  # This runs before `close`.
        return Pending(_finished(None), self._label, "start-up")

    def call(
        self, method: Callable[Concatenate[T, P], R], *args: P.args, **kwargs: P.kwargs
    ) -> Pending[R]:
        name = method.__name__
        bound: Callable[[], R] = partial(getattr(self._object, name), *args, **kwargs)
        if self._threads:
            return Pending(self._threads.submit(bound), self._label, name)
        with self._lock:
            return Pending(_finished(bound()), self._label, name)

    def call_in_background(
        self, method: Callable[Concatenate[T, P], R], *args: P.args, **kwargs: P.kwargs
    ) -> Pending[R]:
        name = method.__name__
        future = self._background.submit(getattr(self._object, name), *args, **kwargs)
        return Pending(future, self._label, name)


def _finished(result: R) -> Future[R]:
    future: Future[R] = Future()
    future.set_result(result)
    return future


class InProcessCluster:
    """This cluster is one device of the controller's own machine."""

    in_process = True

    def __init__(
        self, device_type: DeviceType, scratch: Path, loop: BackgroundLoop, cleanup: ExitStack
    ) -> None:
        self.device_type = device_type
        self.loop = loop
        self._scratch = scratch
        self._cleanup = cleanup
        on_gpu = device_type == "cuda"
        gpu_bytes = torch.cuda.get_device_properties(0).total_memory if on_gpu else 0
        node = Node("127.0.0.1", ["0"] if on_gpu else [], usable_cores(), gpu_bytes)
        self.nodes: Sequence[Node] = [node]

    def spawn(
        self,
        label: str,
        module: str,
        node: int = 0,
        gpus: range = range(0),
        env: Mapping[str, str] | None = None,
        threads: int = 1,
    ) -> Actor[Any]:
        """Return an actor in this process.

        `module`, `node`, `gpus` and `env` are ignored. `check_variables` has made sure that the
        environment variables which the config sets already have those values here.
        """
        return InProcessActor(label, threads, self._cleanup)

    def rendezvous(self, node: int) -> str:
        return (self._scratch / uuid.uuid4().hex).as_uri()

    def controller_address(self, node: int) -> str:
        return "127.0.0.1"


@contextmanager
def in_process_cluster(device_type: DeviceType, scratch: Path) -> Iterator[InProcessCluster]:
    """Open an in-process cluster. Its actors are closed when the `with` ends."""
    with ExitStack() as cleanup:
        # Left alone, gloo would look up the host's name and listen on its outward address.
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            if name not in os.environ:
                os.environ[name] = socket.if_indextoname(1)
                cleanup.callback(os.environ.pop, name)
        with background_loop() as loop:
            yield InProcessCluster(device_type, scratch, loop, cleanup)
