"""These tests cover what a controller meets on a joined cluster. `test_cluster` runs them.

One worker node has 2 GPUs and the other 4, which exist only in Ray's books.
"""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from nemo_rl.cli import main
from nemo_rl.cluster import resources
from nemo_rl.cluster.actors import results
from nemo_rl.cluster.node import usable_memory
from nemo_rl.cluster.placement import choose_device_type, open_cluster
from nemo_rl.cluster.resources import gpu_name, node_memory
from nemo_rl.cluster.runtime import ray, running_ray
from nemo_rl.cluster.shared_fs import check_shared
from nemo_rl.config.common_sections import ClusterConfig
from nemo_rl.errors import UserError

TWO_NODES = ClusterConfig(num_nodes=2, device="cpu")


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(resources, "_PATIENCE_SECONDS", 1)


@pytest.fixture
def private(tmp_path):
    """The nodes have this folder too, but only this process sees its contents."""
    folder = tmp_path / "private"
    folder.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "none", folder], check=True)
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


def test_the_gpus_are_those_of_the_nodes_and_not_of_the_head():
    assert choose_device_type(ClusterConfig(num_nodes=2, gpus_per_node=2)) == "cuda"
    assert gpu_name(ClusterConfig(gpus_per_node=4)) == "H200"
    assert gpu_name(ClusterConfig(gpus_per_node=8)) is None
    assert 0 < node_memory(ClusterConfig(gpus_per_node=4)) <= usable_memory()
    assert node_memory(ClusterConfig(gpus_per_node=8)) is None


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"num_nodes": 2, "gpus_per_node": 3}, "needs 6 GPU(s), and 6 are present (by node: 4, 2)"),
        ({"num_nodes": 3, "device": "cpu"}, "num_nodes=3, but Ray has 2 with CPUs to offer"),
    ],
)
def test_what_is_needed_and_present_is_named_at_once_and_at_the_end(
    impatient, caplog, asked, message
):
    with pytest.raises(UserError, match="after 1 s of waiting") as refusal:
        choose_device_type(ClusterConfig(**asked))
    assert message in str(refusal.value) and message in caplog.text


def test_gpus_that_others_hold_are_not_awaited_for_ever(impatient, tmp_path):
    with running_ray(0):
        assert ray.util.placement_group([{"GPU": 3}]).wait(120)
        with pytest.raises(UserError, match=r"needs 2 GPU.* each of 2 .* of the cluster's 6 free"):
            resources.reserve(ClusterConfig(num_nodes=2, gpus_per_node=2), "cuda")


def test_leaving_ends_even_a_frozen_actor_and_frees_the_reservation():
    class Resident:
        def pid(self):
            return os.getpid()

    with pytest.raises(KeyError), open_cluster(TWO_NODES, "cpu") as cluster:  # noqa: PT012
        actors = [cluster.spawn("resident", "os", node) for node in (0, 1)]
        results([actor.build(Resident) for actor in actors])
        pids = results([actor.call(Resident.pid) for actor in actors])
        processes = [psutil.Process(pid) for pid in pids]
        processes[0].send_signal(signal.SIGSTOP)
        raise KeyError
    assert psutil.wait_procs(processes, timeout=60)[1] == []
    with open_cluster(TWO_NODES, "cpu"):
        states = [group["state"] for group in ray.util.placement_group_table().values()]
        assert [state for state in states if state != "REMOVED"] == ["CREATED"]


def test_folders_that_only_the_controller_sees_are_named(private, tmp_path):
    shared = tmp_path / "shared"
    shared.mkdir()
    for folder in (private, shared):
        (folder / "config.json").write_text("{}")
    with open_cluster(TWO_NODES, "cpu") as cluster:
        check_shared(cluster, shared, shared, shared)
        for folders, message in (
            ((private, shared, None), r"model_name: the node 127\S+ cannot read .*json.*HF_HOME"),
            ((shared, private, None), r"tokenizer.name: the node 127\S+ cannot read"),
            ((shared, shared, private), r"checkpoint_dir: the node 127\S+ cannot write"),
        ):
            with pytest.raises(UserError, match=message):
                check_shared(cluster, *folders)
    assert os.listdir(shared) == os.listdir(private) == ["config.json"]


def test_a_run_is_refused_before_it_trains_if_it_could_not_save(private, config_file, capsys):
    overrides = ("cluster.num_nodes=2", f"checkpointing.checkpoint_dir={private}")
    assert main(["grpo", "--config", str(config_file), *overrides]) == 2
    said = capsys.readouterr().err
    assert f"cannot write to the controller's {private}" in said and "Starting" not in said


def test_a_submitted_job_keeps_no_checkpoints_in_its_working_dir(tmp_path, monkeypatch):
    """The variable is how `ray job submit --working-dir` reaches the job's `ray.init`."""
    job = tmp_path / "job"
    (job / "results").mkdir(parents=True)
    (job / "reward.py").touch()
    monkeypatch.chdir(job)
    monkeypatch.setenv(
        "RAY_JOB_CONFIG_JSON_ENV_VAR", f'{{"runtime_env": {{"working_dir": "{job}"}}}}'
    )
    with open_cluster(TWO_NODES, "cpu") as cluster:
        check_shared(cluster, job, job, tmp_path)
        with pytest.raises(UserError, match="a copy that Ray deletes"):
            check_shared(cluster, job, job, job / "results")


@pytest.mark.parametrize(("port", "cause"), [(":6000", "Timed out"), ("", "Invalid address")])
def test_an_address_where_nothing_listens_is_named(port, cause):
    """This needs a process of its own, since Ray reads its time limit once."""
    address = os.environ["RAY_ADDRESS"].partition(":")[0] + port
    join = "from nemo_rl.cluster.runtime import running_ray\nwith running_ray(0): pass"
    variables = {"RAY_ADDRESS": address, "RAY_py_gcs_connect_timeout_s": "1"}
    done = subprocess.run(
        [sys.executable, "-c", join], env=os.environ | variables, capture_output=True, text=True
    )
    assert cause in done.stderr.split(f"UserError: cannot join RAY_ADDRESS={address}: ")[1]
    assert done.stderr.count("Failed to get cluster ID") <= 1, "one attempt is enough"
