"""This is the only module that imports Ray, and it starts or joins a Ray cluster.

Its settings keep a local cluster that it starts from contacting the outside. A cluster at
RAY_ADDRESS keeps the settings that it was started with.
"""

import logging
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from unittest.mock import patch

# Ray 2.61 reads these as it is imported. Left alone it reports usage, copies the working folder
# under `uv run`, and finds its own address by dialling 8.8.8.8.
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["RAY_ENABLE_UV_RUN_RUNTIME_ENV"] = "0"
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
# When several calls fail together, we report only the first. The others are its consequences.
os.environ["RAY_IGNORE_UNHANDLED_ERRORS"] = "1"

import ray
import ray._private.node
import ray._private.ray_constants
import ray.util.scheduling_strategies

from nemo_rl.errors import UserError

__all__ = ["cluster_address", "ray", "ray_start", "running_ray", "without_api_server"]

_HOW_TO_JOIN = (
    "Run on a node of the cluster with RAY_ADDRESS=HEAD:PORT, as `ray start --head` printed it, or "
    "unset RAY_ADDRESS to use this machine alone."
)


def cluster_address() -> str | None:
    """Return RAY_ADDRESS, the Ray cluster to join, or None if it is unset, empty or `local`."""
    address = os.environ.get("RAY_ADDRESS")
    return address if address and address != "local" else None


@contextmanager
def running_ray(local_gpus: int) -> Iterator[None]:
    """Join the Ray cluster at RAY_ADDRESS, or else run a local one until the `with` ends."""
    # The caller may have imported Ray before this module set RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER.
    ray._private.ray_constants.ENABLE_RAY_CLUSTER = False
    try:
        if address := cluster_address():
            _join(address)
        else:
            _start_local(local_gpus)
        yield
    finally:
        ray.shutdown()


def without_api_server() -> AbstractContextManager[object]:
    """Keep a head that starts inside the `with` from starting Ray's API server.

    Even with the dashboard and usage statistics off, Ray 2.61's API server probes cloud metadata
    addresses. Under `ray start`, it also tells Ray's usage server that statistics are off.
    """
    return patch.object(ray._private.node.Node, "start_api_server")


def ray_start(*arguments: str) -> None:
    """Run the command `ray start` in this process, and exit when it ends."""
    from ray.scripts.scripts import start  # It is slow to import, and a run does not need it.

    start(arguments)


def _join(address: str) -> None:
    if "://" in address:
        raise UserError(f"RAY_ADDRESS={address} is for a dashboard or Ray Client. {_HOW_TO_JOIN}")
    folder = os.getcwd()

    def enter_folder() -> None:
        """Enter the controller's folder if this node has it, so that relative paths match."""
        with suppress(OSError):
            os.chdir(folder)

    hook = {"worker_process_setup_hook": enter_folder}
    try:
        # Ray 2.61 reads this variable as a number of 40 s attempts to connect, by default 20.
        with patch.dict(os.environ, RAY_gcs_server_port_wait_time_s="1"):
            ray.init(address, runtime_env=hook, logging_level=logging.WARNING)
    except (ConnectionError, RuntimeError, ValueError) as error:
        # The text of a cause may be a whole traceback.
        reason = str(error.__cause__).strip().splitlines()[-1] if error.__cause__ else error
        raise UserError(f"cannot join RAY_ADDRESS={address}: {reason}\n{_HOW_TO_JOIN}") from error


def _start_local(gpus: int) -> None:
    with without_api_server():
        ray.init(
            "local",
            num_cpus=1,
            num_gpus=gpus,
            include_dashboard=False,
            logging_level=logging.WARNING,
        )
