"""This module checks that every node can reach the model, the tokenizer and the checkpoints."""

import shutil
import uuid
from pathlib import Path

from nemo_rl.cluster.actors import results
from nemo_rl.cluster.base import Cluster
from nemo_rl.cluster.node import NodeProbe
from nemo_rl.cluster.ray_cluster import RayCluster
from nemo_rl.cluster.runtime import cluster_address, ray
from nemo_rl.errors import UserError

_SHARED = "a file system that every node mounts at the same path"


def check_shared(cluster: Cluster, model: Path, tokenizer: Path, checkpoints: Path | None) -> None:
    """Refuse a run if a node cannot reach these folders. Call this before any model loads.

    Every node must read the `model` and `tokenizer` folders, and write to `checkpoints`, which must
    not be in a Ray job's temporary `working_dir`. Nothing is checked unless the run has joined a
    cluster at RAY_ADDRESS.
    """
    if not (isinstance(cluster, RayCluster) and cluster_address()):
        return
    _check_readable(cluster, model, "policy.model_name")
    _check_readable(cluster, tokenizer, "policy.tokenizer.name")
    if checkpoints:
        _check_outlives_the_job(checkpoints)
        _check_writable(cluster, checkpoints)


def _check_readable(cluster: RayCluster, folder: Path, key: str) -> None:
    files = NodeProbe().readable(sorted(folder.iterdir()))
    found = results([probe.call(NodeProbe.readable, files) for probe in cluster.probes])
    for node, readable in zip(cluster.nodes, found, strict=True):
        if missing := [file for file in files if file not in readable]:
            raise UserError(
                f"{key}: the node {node.address} cannot read {missing[0]}; put the folder, or for "
                f"a hub model HF_HOME, on {_SHARED}"
            )


def _check_outlives_the_job(folder: Path) -> None:
    if ray.get_runtime_context().runtime_env.working_dir() and folder.is_relative_to(Path.cwd()):
        raise UserError(
            f"checkpointing.checkpoint_dir={folder} is in the job's working_dir, a copy that Ray "
            f"deletes; give an absolute path on {_SHARED}"
        )


def _check_writable(cluster: RayCluster, folder: Path) -> None:
    # A node may have an unshared folder at the same path. That folder would lack this new
    # subfolder, so each node tries to write there.
    trial = folder / f".shared_{uuid.uuid4().hex}"
    trial.mkdir()
    try:
        reasons = results([probe.call(NodeProbe.cannot_write, trial) for probe in cluster.probes])
    finally:
        shutil.rmtree(trial, ignore_errors=True)
    for node, reason in zip(cluster.nodes, reasons, strict=True):
        if reason:
            raise UserError(
                f"checkpointing.checkpoint_dir: the node {node.address} cannot write to the "
                f"controller's {folder} ({reason}); put it on {_SHARED}"
            )
