"""This module defines what the rest of the program needs from a cluster, with Ray or without."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, Protocol

from nemo_rl.cluster.actors import Actor
from nemo_rl.cluster.event_loop import BackgroundLoop
from nemo_rl.cluster.node import Node

DeviceType = Literal["cpu", "cuda"]


class Cluster(Protocol):
    """A cluster is the nodes that a run has reserved, on which it starts its actors."""

    device_type: DeviceType
    nodes: Sequence[Node]
    loop: BackgroundLoop
    """Coroutines that call this cluster's actors run here. Closing the cluster cancels them."""
    in_process: bool
    """It is true if all actors live in the controller's own process."""

    def spawn(
        self,
        label: str,
        module: str,
        node: int = 0,
        gpus: range = range(0),
        env: Mapping[str, str] | None = None,
        threads: int = 1,
    ) -> Actor[Any]:
        """Start an actor that imports `module`, with the environment variables `env`.

        It sees the GPUs `gpus` of its node, and serves `threads` calls at a time. An in-process
        cluster ignores `module`, `node`, `gpus` and `env`.
        """

    def rendezvous(self, node: int) -> str:
        """Return the address at which a new process group meets, given the node of its rank 0."""

    def controller_address(self, node: int) -> str:
        """Return the IP address at which `node` reaches the controller: loopback if that does."""
