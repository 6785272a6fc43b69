"""The only import of Ray, with the settings that keep a local run on this machine."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

# Ray 2.61 reads these as it is imported. Left alone it reports usage, copies the working folder
# under `uv run`, and finds its own address by dialling 8.8.8.8.
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["RAY_ENABLE_UV_RUN_RUNTIME_ENV"] = "0"
# We report the first failure of a group of calls; the rest only echo it.
os.environ["RAY_IGNORE_UNHANDLED_ERRORS"] = "1"
if not os.environ.get("RAY_ADDRESS"):
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"

import ray
import ray._private.node
import ray._private.ray_constants
import ray.util.scheduling_strategies

__all__ = ["cluster_address", "ray", "running_ray"]


def cluster_address() -> str | None:
    """The Ray cluster to join, if the user named one."""
    return os.environ.get("RAY_ADDRESS") or None


@contextmanager
def running_ray(local_gpus: int) -> Iterator[None]:
    """Join the cluster at RAY_ADDRESS, or else start one here that ends with the block."""
    try:
        if address := cluster_address():
            ray.init(address, logging_level=logging.WARNING)
        else:
            _start_local(local_gpus)
        yield
    finally:
        ray.shutdown()


def _start_local(gpus: int) -> None:
    # The caller may have imported Ray before we could set the variable.
    ray._private.ray_constants.ENABLE_RAY_CLUSTER = False
    # Even with the dashboard off, Ray 2.61's API server probes cloud metadata addresses.
    with patch.object(ray._private.node.Node, "start_api_server"):
        ray.init(
            "local",
            num_cpus=1,
            num_gpus=gpus,
            include_dashboard=False,
            logging_level=logging.WARNING,
        )
