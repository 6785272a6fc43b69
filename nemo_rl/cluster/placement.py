"""This module checks that the devices which a config asks for exist, and opens their cluster."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from nemo_rl.cluster.base import Cluster, DeviceType
from nemo_rl.cluster.event_loop import background_loop
from nemo_rl.cluster.in_process import in_process_cluster
from nemo_rl.cluster.ray_cluster import RayCluster
from nemo_rl.cluster.resources import device_type_of, joined_device_type, shortage
from nemo_rl.cluster.runtime import cluster_address, running_ray
from nemo_rl.config.common_sections import ClusterConfig
from nemo_rl.errors import UserError


def choose_device_type(config: ClusterConfig) -> DeviceType:
    """Return `cuda` or `cpu`, or raise `UserError` if too few devices are present.

    If the run joins a cluster at RAY_ADDRESS, this first waits a while for missing nodes.
    """
    if cluster_address() and not config.in_process:
        return joined_device_type(config)
    if config.num_nodes > 1:
        raise UserError(
            f"cluster.num_nodes={config.num_nodes}, but Ray has 1; set RAY_ADDRESS to a running "
            "Ray cluster with enough nodes"
        )
    nodes = [{"CPU": 1.0, "GPU": torch.cuda.device_count()}]
    if missing := shortage(config, nodes):
        if config.emulate_gpus or not torch.cuda.device_count():
            raise UserError(f"{missing}; use a machine with a GPU, or set cluster.device=cpu")
        raise UserError(f"{missing}; ask for fewer, or set cluster.emulate_gpus=true")
    return device_type_of(config, nodes)


@contextmanager
def open_cluster(config: ClusterConfig, device_type: DeviceType) -> Iterator[Cluster]:
    """Open the run's cluster. Its actors and its reservation end when the `with` does."""
    with tempfile.TemporaryDirectory(prefix="nemo_rl_") as scratch:
        if config.in_process:
            with in_process_cluster(device_type, Path(scratch)) as cluster:
                yield cluster
        else:
            gpus = config.real_gpus_per_node if device_type == "cuda" else 0
            with running_ray(gpus), background_loop() as loop:
                yield RayCluster(config, device_type, Path(scratch), loop)
