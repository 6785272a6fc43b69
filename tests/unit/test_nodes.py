"""These tests cover the order of a run's nodes, and where their actors cache compiled kernels."""

import os
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pynvml
import pytest
from torch._inductor.runtime.cache_dir_utils import default_cache_dir

from nemo_rl.cluster import node, ray_cluster
from nemo_rl.cluster.in_process import InProcessActor
from nemo_rl.cluster.node import Node, NodeProbe
from nemo_rl.config.common_sections import ClusterConfig

CACHES = (
    "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_CACHE_DIR",
    "TILELANG_CACHE_DIR",
    "FLASHINFER_WORKSPACE_BASE",
    "VLLM_CACHE_ROOT",
)


class Recorded(InProcessActor):
    """This stands for a Ray actor, and keeps its variables and the bundle that it was put in."""

    def __init__(self, label, module, env=None, *, scheduling_strategy, **_):
        super().__init__(label, 1, ExitStack())
        self.env, self.bundle = env, scheduling_strategy.placement_group_bundle_index


@pytest.fixture
def cluster_of(monkeypatch, tmp_path):
    """Return a function that opens a cluster of GPU nodes, which all have the same home folder."""
    monkeypatch.setattr(ray_cluster, "RayActor", Recorded)
    monkeypatch.setattr(ray_cluster, "reserve", lambda *_: None)

    def open_with(hostnames, domains=None):
        nodes = (
            Node("127.0.0.1", ["0"], 1, 0, None, hostname, domain)
            for hostname, domain in zip(hostnames, domains or [None] * len(hostnames), strict=True)
        )

        def describe(_):
            return next(nodes)

        monkeypatch.setattr(NodeProbe, "describe", describe)
        config = ClusterConfig(num_nodes=len(hostnames))
        return ray_cluster.RayCluster(config, "cuda", tmp_path, loop=None)

    with patch.dict(os.environ, XDG_CACHE_HOME=str(tmp_path)):
        for name in CACHES:
            os.environ.pop(name, None)
        yield open_with


def caches(cluster, label="policy 0", node=0, env=None):
    variables = cluster.spawn(label, "os", node, env=env).env
    return {name: Path(variables[name]) for name in CACHES if name in variables}


@pytest.mark.parametrize(
    ("domains", "expected"),
    [
        (None, ["gpu2", "gpu9", "gpu10", "gpu11"]),
        (["rack a", "rack b", "rack a", "rack b"], ["gpu2", "gpu10", "gpu9", "gpu11"]),
    ],
)
def test_nodes_go_by_their_nvlink_domain_and_then_by_their_number(cluster_of, domains, expected):
    in_rays_order = ["gpu10", "gpu11", "gpu2", "gpu9"]
    cluster = cluster_of(in_rays_order, domains)
    assert [machine.hostname for machine in cluster.nodes] == expected
    actors = [cluster.spawn("policy", "os", number) for number in range(4)]
    assert [in_rays_order[actor.bundle] for actor in actors] == expected
    assert [in_rays_order[probe.bundle] for probe in cluster.probes] == expected


@pytest.mark.parametrize(
    ("first_byte", "expected"), [(0xAB, f"ab{'00' * 15}.7"), (0, None), ("unsupported", None)]
)
def test_only_a_fabric_with_a_uuid_is_an_nvlink_domain(monkeypatch, first_byte, expected):
    def fill(_, fabric):
        if first_byte == "unsupported":
            return pynvml.NVML_ERROR_NOT_SUPPORTED
        fabric._obj.clusterUuid[0], fabric._obj.cliqueId = first_byte, 7
        return pynvml.NVML_SUCCESS

    driver = SimpleNamespace(
        nvmlDeviceGetHandleByIndex_v2=lambda *_: pynvml.NVML_SUCCESS,
        nvmlDeviceGetGpuFabricInfoV=fill,
    )
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer", vars(driver).get)
    assert node._nvlink_domain() == expected


def test_no_two_nodes_share_a_cache_even_in_different_runs(cluster_of, tmp_path):
    runs = [cluster_of(["a", "b"]), cluster_of(["c", "d", "e"])]
    folders = [
        folder
        for run in runs
        for number in range(len(run.nodes))
        for folder in caches(run, node=number).values()
    ]
    assert len(set(folders)) == 5 * len(CACHES)
    assert all(folder.is_relative_to(tmp_path / "nemo_rl") for folder in folders)


def test_the_engines_of_a_node_share_every_cache_but_vllms(cluster_of):
    cluster = cluster_of(["a"])
    first, second = caches(cluster, "generator 0"), caches(cluster, "generator 1")
    assert [name for name in CACHES if first[name] != second[name]] == ["VLLM_CACHE_ROOT"]


def test_a_later_run_on_other_hosts_finds_the_same_caches(cluster_of):
    earlier = cluster_of(["a", "b"])
    folders = caches(earlier, node=1)
    del earlier
    assert caches(cluster_of(["c", "d"]), node=1) == folders


def test_a_cache_stays_where_the_user_put_it_but_not_where_torch_did(cluster_of):
    os.environ.update(TRITON_CACHE_DIR="/from/shell", TORCHINDUCTOR_CACHE_DIR=default_cache_dir())
    folders = caches(cluster_of(["a"]), env={"VLLM_CACHE_ROOT": "/from/config"})
    assert set(CACHES) - set(folders) == {"TRITON_CACHE_DIR"}
    assert folders["VLLM_CACHE_ROOT"] == Path("/from/config")


def test_a_home_that_cannot_be_written_does_not_stop_the_run(cluster_of, tmp_path):
    (tmp_path / "nemo_rl").touch()
    assert caches(cluster_of(["a"])) == {}
