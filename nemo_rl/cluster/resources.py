"""This module asks Ray which nodes and devices there are, waits for them, and reserves them."""

import logging
import statistics
import time
from typing import Any

from nemo_rl.cluster.base import DeviceType
from nemo_rl.cluster.runtime import cluster_address, ray, running_ray
from nemo_rl.config.common_sections import ClusterConfig
from nemo_rl.errors import UserError

log = logging.getLogger(__name__)

Resources = dict[str, float]
"""These are one node's amounts, under Ray's names such as `CPU` and `GPU`."""

# A run waits this long for nodes to join, and as long again for other jobs to leave them.
_PATIENCE_SECONDS = 300
_GPU_NAME_PREFIX = "accelerator_type:"


def joined_device_type(config: ClusterConfig) -> DeviceType:
    """Wait until the cluster at RAY_ADDRESS has enough nodes, and return the run's device type.

    If there are still too few after `_PATIENCE_SECONDS`, this raises `UserError`.
    """
    with running_ray(0):
        nodes = _wait_for_nodes(config)
    device_type = device_type_of(config, nodes)
    if config.device == "auto" and device_type == "cpu":
        log.warning("No node has a GPU. To wait for nodes that do, set cluster.device=cuda.")
    return device_type


def gpu_name(config: ClusterConfig) -> str | None:
    """Return Ray's name for the GPUs that the run is likely to get at RAY_ADDRESS.

    Only nodes with at least `cluster.gpus_per_node` GPUs are considered. If they have different
    kinds of GPU, this is the most common kind. It is None if none of them reports a name.
    """
    with running_ray(0):
        nodes = _nodes_that_hold(_bundle(config, "cuda"), _live_nodes())
    names = [key for node in nodes for key in node if key.startswith(_GPU_NAME_PREFIX)]
    return statistics.mode(names).removeprefix(_GPU_NAME_PREFIX) if names else None


def node_memory(config: ClusterConfig) -> int | None:
    """Return the host memory of the largest node that the run could get at RAY_ADDRESS, in bytes.

    Ray divides the memory that was free as the node started into two resources.
    """
    with running_ray(0):
        nodes = _nodes_that_hold(_bundle(config, "cuda"), _live_nodes())
    sizes = [node.get("memory", 0) + node.get("object_store_memory", 0) for node in nodes]
    return int(max(sizes, default=0)) or None


def device_type_of(config: ClusterConfig, nodes: list[Resources]) -> DeviceType:
    """Resolve `cluster.device`. `auto` is `cuda` if any node has a GPU, or to emulate GPUs."""
    if config.device != "auto":
        return config.device
    return "cuda" if config.emulate_gpus or any(node.get("GPU") for node in nodes) else "cpu"


def shortage(config: ClusterConfig, nodes: list[Resources]) -> str | None:
    """If `nodes` are too few or too small for the run, say what is needed and what is present."""
    device_type = device_type_of(config, nodes)
    usable = len(_nodes_that_hold(_bundle(config, device_type), nodes))
    if usable >= config.num_nodes:
        return None
    if device_type == "cpu":
        return f"cluster.num_nodes={config.num_nodes}, but Ray has {usable} with CPUs to offer"
    if config.emulate_gpus:
        return "cluster.emulate_gpus=true needs one real GPU, and none is present"
    gpus = sorted((int(node["GPU"]) for node in nodes if node.get("GPU")), reverse=True)
    spread = f" (by node: {', '.join(map(str, gpus))})" if len(nodes) > 1 and gpus else ""
    return (
        f"cluster.gpus_per_node={config.gpus_per_node} on {config.num_nodes} node(s) needs "
        f"{config.gpus_per_node * config.num_nodes} GPU(s), and {sum(gpus)} are present{spread}"
    )


def reserve(config: ClusterConfig, device_type: DeviceType) -> Any:
    """Return a placement group that has one bundle on each of the run's nodes.

    This waits for devices that are busy or missing, and raises `UserError` if they do not come.
    """
    bundle = _bundle(config, device_type)
    reservation = ray.util.placement_group([bundle] * config.num_nodes, strategy="STRICT_SPREAD")
    if not reservation.wait(min(10, _PATIENCE_SECONDS)):
        reason = _why_not_reserved(config, device_type)
        log.warning("Waiting up to %d s for devices: %s.", _PATIENCE_SECONDS, reason)
        if not reservation.wait(_PATIENCE_SECONDS):
            reason = _why_not_reserved(config, device_type)
            raise UserError(f"{reason}, after {_PATIENCE_SECONDS} s of waiting")
    return reservation


def _why_not_reserved(config: ClusterConfig, device_type: DeviceType) -> str:
    if missing := shortage(config.model_copy(update={"device": device_type}), _live_nodes()):
        return missing
    ((kind, amount),) = _bundle(config, device_type).items()
    free = ray.available_resources().get(kind, 0)
    present = ray.cluster_resources().get(kind, 0)
    return (
        f"the run needs {amount:g} {kind}(s) on each of {config.num_nodes} node(s), and other "
        f"jobs leave {free:g} of the cluster's {present:g} free"
    )


def _wait_for_nodes(config: ClusterConfig) -> list[Resources]:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    last_reported = None
    while missing := shortage(config, nodes := _live_nodes()):
        seconds_left = deadline - time.monotonic()
        if seconds_left <= 0:
            raise UserError(
                f"{missing}, after {_PATIENCE_SECONDS} s of waiting; ask for fewer, or add nodes "
                f"to the cluster at {cluster_address()}"
            )
        if missing != last_reported:
            log.warning("Waiting up to %.0f s for nodes to join: %s.", seconds_left, missing)
            last_reported = missing
        time.sleep(1)
    return nodes


def _live_nodes() -> list[Resources]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def _bundle(config: ClusterConfig, device_type: DeviceType) -> Resources:
    """Return the resources that the run reserves on each node.

    A run on CPUs asks for 0.01 of a CPU. That is enough to keep it off a node that offers no CPUs,
    such as a Ray head node that is set up to run no work.
    """
    return {"GPU": config.real_gpus_per_node} if device_type == "cuda" else {"CPU": 0.01}


def _nodes_that_hold(bundle: Resources, nodes: list[Resources]) -> list[Resources]:
    return [node for node in nodes if all(node.get(key, 0) >= bundle[key] for key in bundle)]
