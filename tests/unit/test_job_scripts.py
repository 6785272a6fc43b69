"""The Slurm and KubeRay examples, as far as they can be checked without either."""

import importlib
import os
import shlex
import signal
import subprocess
from pathlib import Path

import pytest
import yaml

from nemo_rl.cluster.runtime import ray
from nemo_rl.config.load import load_config
from tests.functional.command import ROOT

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # From Ray's command line.

# Each records its name and arguments first. `nemo-rl` answers SIGTERM as the real one does.
STAND_INS = {
    "srun": 'while [[ $1 == --* ]]; do shift; done; exec "$@"',
    "ray": 'echo "$RAY_USAGE_STATS_ENABLED $RAY_AUTH_TOKEN" >> ray_env; exit ${RAY_STATUS:-0}',
    "scontrol": "",
    "sleep": "",
    "python": "echo $RANDOM$RANDOM",
    "nemo-rl": """
        trap '/bin/sleep 0.2; echo saved >> calls; exit $STATUS' TERM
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
        (tmp_path / name).write_text(f'#!/bin/bash\necho "{name} $*" >> calls\n{body}\n')
        (tmp_path / name).chmod(0o755)

    def run(nodes=3, warn=False, **variables):
        """Its exit status, the address that the command was given, and all calls."""
        slurm = {"SLURMD_NODENAME": "n0", "SLURM_JOB_ID": 77, "SLURM_CPUS_ON_NODE": 96}
        variables |= slurm | {"SLURM_JOB_NUM_NODES": nodes, "WAITS": "1" * warn}
        with subprocess.Popen(
            [
                ROOT / "examples/slurm.sh",
                "nemo-rl",
                "grpo",
                "--config",
                "configs/grpo_math_1B.yaml",
            ],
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
    assert (status, address) == (0, "n0:6379")
    head, *workers = sorted(it for it in calls if it.startswith("srun"))
    assert "--nodes=1 --ntasks=1 --nodelist=n0 ray start" in head
    assert ["--nodes=2 --ntasks=2 --exclude=n0" in it for it in workers] == [True] * (nodes > 1)
    for call in (it.split()[1:] for it in calls if it.startswith("ray ")):
        options = ray_options(*call)
        assert (f"n0:{options['port']}" if "--head" in call else options["address"]) == address
    (settings,) = set((tmp_path / "ray_env").read_text().splitlines())
    assert settings.startswith("0 ") and settings.split()[1] not in " ".join(calls)
    cluster = config_of(next(it for it in calls if it.startswith("nemo-rl"))).cluster
    assert (cluster.num_nodes, cluster.device) == (nodes, "cuda")


@pytest.mark.parametrize(
    ("warn", "status", "ending"),
    [
        (True, 143, ["saved", "scontrol requeue 77"]),
        (True, 0, ["saved"]),
        (True, 1, ["saved"]),
        (False, 143, []),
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


def test_the_rayjob_asks_for_what_its_run_needs_and_shares_its_folders():
    job = yaml.safe_load((ROOT / "examples/kuberay.yaml").read_text())["spec"]
    config, cluster = config_of(job["entrypoint"]), job["rayClusterSpec"]
    head, (workers,) = cluster["headGroupSpec"], cluster["workerGroupSpecs"]
    assert cluster["rayVersion"] == ray.__version__
    gpus = workers["template"]["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"]
    assert (workers["replicas"], gpus) == (config.cluster.num_nodes, config.cluster.gpus_per_node)
    for group in (head, workers):
        flags = (f"--{key}={value}" for key, value in group["rayStartParams"].items())
        options = ray_options("start", *(it.removesuffix("=true") for it in flags))
        assert options["disable_usage_stats"]
        (container,) = group["template"]["spec"]["containers"]
        (mount,) = container["volumeMounts"]
        cache = next(it["value"] for it in container["env"] if it["name"] == "HF_HOME")
        for folder in (Path(cache), config.checkpointing.checkpoint_dir, config.logger.log_dir):
            assert folder.is_relative_to(mount["mountPath"])
