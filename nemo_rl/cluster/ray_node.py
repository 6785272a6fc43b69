"""This program runs one node of a Ray cluster until it is killed. examples/slurm.sh uses it.

    python -m nemo_rl.cluster.ray_node HOST:PORT [--head]

It is `ray start --block`, except that it contacts nothing outside the cluster, raises the limit on
open files, and starts no process that a run does not use: idle workers, the dashboard, the
autoscaler or Ray Client's server. `HOST` is the head's IP address, as the other nodes see it.
"""

import argparse
import os
from unittest.mock import patch

from nemo_rl.cluster.runtime import ray, ray_start, without_api_server
from nemo_rl.files import allow_many_open_files


def run_node(address: str, is_head: bool) -> None:
    """Run the head at `address`, or a node that joins it."""
    # The head keeps a socket open for each process of the cluster, and the usual limit is 1,024.
    allow_many_open_files()
    # Ray would start a worker for each core. No actor could use one, as each has its own variables.
    os.environ.update(RAY_enable_worker_prestart="0", RAY_prestart_worker_first_driver="0")

    services = ray._private.services
    if is_head:
        own_address, _, port = address.rpartition(":")
        role = ["--head", f"--port={port}", "--include-dashboard=false", "--no-monitor"]
    else:
        own_address = services.node_ip_address_from_perspective(address)
        role = [f"--address={address}"]
    with (
        without_api_server(),
        patch.object(ray._private.node.Node, "start_ray_client_server"),
        # Ray 2.61 lets a node join only in the mode in which it dials 8.8.8.8 to find its own
        # address, which it does even if it has been given one.
        patch.object(ray._private.ray_constants, "ENABLE_RAY_CLUSTER", True),
        patch.object(services, "get_node_ip_address", return_value=own_address),
    ):
        ray_start("--block", *role)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Run one node of a Ray cluster.")
    parser.add_argument("address", metavar="HOST:PORT", help="the head's address")
    parser.add_argument("--head", action="store_true", help="be the head, and do not join one")
    arguments = parser.parse_args()
    run_node(arguments.address, arguments.head)
