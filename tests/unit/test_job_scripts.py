"""These tests check the Slurm and KubeRay examples, as far as that is possible without either.

tests/functional/test_slurm.py has the slow tests with a real Slurm.
"""

import importlib
import os
import resource
import shlex
import signal
import subprocess
from pathlib import Path
from unittest.mock import patch

import pytest
import yaml

from nemo_rl.cluster import ray_node
from nemo_rl.cluster.runtime import ray
from nemo_rl.config.load import load_config
from tests.functional.command import ROOT

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # From Ray's command line.

# Each records its name and arguments first. `nemo-rl` answers SIGUSR1 as the real one does.
STAND_INS = {
    "srun": 'while [[ $1 == --* ]]; do shift; done; exec "$@"',
    "printenv": "kill -USR1 $JOB; echo 127.0.0.9",  # A short job is warned as early as this.
    "ray": "exit ${RAY_STATUS:-0}",
    "scontrol": "",
    "sleep": "",
    "python": '[[ $1 == -c ]] && echo $RANDOM$RANDOM || echo "$RAY_AUTH_TOKEN" >> tokens',
    "nemo-rl": """
        trap '/bin/sleep 0.2; echo saved >> calls; exit $STATUS' USR1
        if [[ $WAITS ]]; then  # Until the script has set its trap for SIGUSR1, bit 0x200.
            until grep -q 'SigCgt:.*[2367abef]..$' /proc/$PPID/status; do /bin/sleep 0.05; done
        fi
        echo "$RAY_ADDRESS"
        while [[ $WAITS ]]; do /bin/sleep 0.05; done
        exit $STATUS""",
}


@pytest.fixture
def submit(tmp_path):
    for name, body in STAND_INS.items():
        shell = "/usr/bin/env -S --default-signal=USR1 bash"  # Bash cannot trap an ignored signal.
        (tmp_path / name).write_text(f'#!{shell}\necho "{name} $*" >> calls\n{body}\n')
        (tmp_path / name).chmod(0o755)

    def run(nodes=3, warn=False, **variables):
        """Its exit status, the address that the command was given, and all calls."""
        slurm = {"SLURMD_NODENAME": "n0", "SLURM_JOB_ID": 77, "SLURM_CPUS_ON_NODE": 96}
        variables |= slurm | {"SLURM_JOB_NUM_NODES": nodes, "WAITS": "1" * warn}
        command = ("nemo-rl", "grpo", "--config", "configs/grpo_math_1B.yaml")
        # The background steps inherit descriptor 3, so the output ends only when they all have.
        with subprocess.Popen(
            ["bash", "-c", 'JOB=$$ exec "$@" 3>&1', "-", ROOT / "examples/slurm.sh", *command],
            cwd=tmp_path,
            env={"PATH": f"{tmp_path}:{os.defpath}"} | {k: str(v) for k, v in variables.items()},
            stdout=subprocess.PIPE,
            text=True,
        ) as job:
            address = job.stdout.readline().strip()
            if warn:
                job.send_signal(signal.SIGUSR1)
            job.stdout.read()
        return job.returncode, address, (tmp_path / "calls").read_text().splitlines()

    return run


def ray_options(command, *arguments):
    """As Ray's own command line reads them. Nothing is started."""
    commands = importlib.import_module("ray.scripts.scripts").cli.commands
    return commands[command].make_context(command, list(arguments)).params


def config_of(command):
    program, algorithm, flag, path, *overrides = shlex.split(command)
    config = load_config(path, overrides)
    assert (program, algorithm, flag) == ("nemo-rl", config.algorithm, "--config")
    return config


@pytest.mark.parametrize("nodes", [1, 3])
def test_slurm_starts_ray_on_every_node_and_the_run_on_all_of_them(submit, tmp_path, nodes):
    status, address, calls = submit(nodes, STATUS=0)
    assert (status, address) == (0, "127.0.0.9:6379")
    start = f"python -m {ray_node.__name__} {address}"
    head, *workers = sorted(call for call in calls if call.startswith("srun") and start in call)
    assert head.endswith(f"--nodes=1 --ntasks=1 --nodelist=n0 {start} --head")
    on_the_others = f"--nodes=2 --ntasks=2 --exclude=n0 {start}"
    assert [call.endswith(on_the_others) for call in workers] == [True] * (nodes > 1)
    (health_check,) = (call.split()[1:] for call in calls if call.startswith("ray "))
    assert ray_options(*health_check)["address"] == address
    (token,) = set((tmp_path / "tokens").read_text().splitlines())
    assert token not in " ".join(calls)
    cluster = config_of(next(it for it in calls if it.startswith("nemo-rl"))).cluster
    assert (cluster.num_nodes, cluster.device) == (nodes, "cuda")


@pytest.mark.parametrize(
    ("warn", "status", "ending"),
    [
        (True, 138, ["saved", "scontrol requeue 77"]),
        (True, 0, ["saved"]),
        (True, 1, ["saved"]),
        (True, 143, ["saved"]),
        (False, 138, []),
        (False, 2, []),
    ],
)
def test_slurm_requeues_only_a_run_that_saved_for_the_time_limit(submit, warn, status, ending):
    returned, _, calls = submit(warn=warn, STATUS=status)
    assert returned == status
    assert [it for it in calls if it.startswith(("saved", "scontrol"))] == ending


def test_slurm_gives_up_on_a_head_that_does_not_start(submit):
    status, _, calls = submit(RAY_STATUS=1)
    assert status == 1 and not any(it.startswith("nemo-rl") for it in calls)


@pytest.mark.parametrize("is_head", [True, False])
def test_a_ray_node_may_open_all_files_and_knows_its_address_without_asking_outside(
    monkeypatch, is_head
):
    seen = {}

    def start(*arguments):
        seen.update(ray_options("start", *arguments))
        seen["own_address"] = ray._private.services.get_node_ip_address()
        ray._private.node.Node.start_api_server(None)  # The real one would raise an error.

    monkeypatch.setattr(ray_node, "ray_start", start)
    routes = {"127.0.0.9:6000": "127.0.0.8"}
    monkeypatch.setattr(ray._private.services, "node_ip_address_from_perspective", routes.get)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1000, limits[1]))
    try:
        with patch.dict(os.environ):
            ray_node.run_node("127.0.0.9:6000", is_head)
        assert resource.getrlimit(resource.RLIMIT_NOFILE) == (limits[1], limits[1])
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    expected = (6000, None, "127.0.0.9") if is_head else (None, "127.0.0.9:6000", "127.0.0.8")
    assert (seen["port"], seen["address"], seen["own_address"]) == expected
    assert (seen["head"], seen["block"]) == (is_head, True)


def test_the_rayjob_asks_for_what_its_run_needs_and_shares_its_folders():
    job = yaml.safe_load((ROOT / "examples/kuberay.yaml").read_text())["spec"]
    config, cluster = config_of(job["entrypoint"]), job["rayClusterSpec"]
    head, (workers,) = cluster["headGroupSpec"], cluster["workerGroupSpecs"]
    assert cluster["rayVersion"] == ray.__version__
    (worker,) = workers["template"]["spec"]["containers"]
    limits = worker["resources"]["limits"]
    assert any(resource_name.startswith("rdma/") for resource_name in limits)
    assert "IPC_LOCK" in worker["securityContext"]["capabilities"]["add"]
    gpus = limits["nvidia.com/gpu"]
    assert (workers["replicas"], gpus) == (config.cluster.num_nodes, config.cluster.gpus_per_node)
    for group in (head, workers):
        flags = (f"--{key}={value}" for key, value in group["rayStartParams"].items())
        options = ray_options("start", *(it.removesuffix("=true") for it in flags))
        assert options["disable_usage_stats"]
        (container,) = group["template"]["spec"]["containers"]
        (mount,) = container["volumeMounts"]
        variables = {variable["name"]: variable["value"] for variable in container["env"]}
        caches = (Path(variables["HF_HOME"]), Path(variables["XDG_CACHE_HOME"]))
        for folder in (*caches, config.checkpointing.checkpoint_dir, config.logger.log_dir):
            assert folder.is_relative_to(mount["mountPath"])
