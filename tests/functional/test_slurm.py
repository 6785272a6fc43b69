"""These tests submit examples/slurm.sh to a real Slurm, and train on the CPUs of its nodes."""

import json

import pytest

from tests.functional.command import ROOT, metrics
from tests.functional.slurm import slurm_cluster, wait_until

pytestmark = pytest.mark.slow

# This optimizer notes what its worker finds on its node. It also holds the run up, at its start or
# at an update, for as long as the test keeps a file of that name.
WITNESS = """
import json, os, pathlib, resource, socket, time
import psutil, ray, torch

def hold(name):
    pathlib.Path(f"reached_{name}").touch()
    while os.path.exists(f"hold_{name}"):
        time.sleep(0.1)

class AdamW(torch.optim.AdamW):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        (raylet,) = (process for process in psutil.process_iter() if process.name() == "raylet")
        soft_limit, hard_limit = raylet.rlimit(resource.RLIMIT_NOFILE)
        seen = {
            "host": socket.gethostname(),
            "address": ray.util.get_node_ip_address(),
            "gpus": raylet.environ()["CUDA_VISIBLE_DEVICES"],
            "files_denied": hard_limit - soft_limit,
            "idle_workers": sum(process.name() == "ray::IDLE" for process in raylet.children()),
        }
        pathlib.Path(f"rank_{torch.distributed.get_rank()}.json").write_text(json.dumps(seen))
        self.updates = 0
        hold("start")

    def step(self, *args, **kwargs):
        self.updates += 1
        hold(f"update_{self.updates}")
        return super().step(*args, **kwargs)
"""
# The script appends cluster.device=cuda to its command, and this wrapper overrides that.
ON_CPUS = ("bash", "-c", 'exec "$@" cluster.device=cpu', "-")
WITH_FEW_FILES = ("prlimit", "--nofile=1024:")  # Slurm passes this soft limit on to the job.
WARNED = "SIGUSR1: stopping after this step"


class Job:
    def __init__(self, slurm, config_file, *options, steps):
        self.slurm, self.folder = slurm, config_file.parent
        (self.folder / "witness.py").write_text(WITNESS)
        overrides = ("policy.optimizer.name=witness.AdamW", f"grpo.max_num_steps={steps}")
        command = (*ON_CPUS, "nemo-rl", "grpo", "--config", config_file, *overrides)
        shell = (*WITH_FEW_FILES, "env", f"PYTHONPATH={ROOT}:{self.folder}")
        sbatch = (*shell, "sbatch", "--parsable", "--output=job.log", *options)
        self.number = slurm(*sbatch, ROOT / "examples/slurm.sh", *command, cwd=self.folder)

    def __getitem__(self, field):
        return self.slurm.job(self.number)[field]

    @property
    def log(self):
        return (self.folder / "job.log").read_text()

    def wait_until(self, condition):
        """Wait for `condition`, and fail at once if the job ends first."""

        def is_met():
            has_ended = self["JobState"] in ("COMPLETED", "FAILED", "TIMEOUT", "NODE_FAIL")
            assert condition() or not has_ended, self.log
            return condition()

        wait_until(is_met)

    def set_time_limit(self, minutes):
        self.slurm("scontrol", "update", f"JobId={self.number}", f"TimeLimit={minutes}")

    def run_into_the_warning(self, place):
        """Once the run is held at `place`, bring its time limit so near that Slurm warns it."""
        self.wait_until((self.folder / f"reached_{place}").exists)
        self.set_time_limit(15)
        self.wait_until(lambda: WARNED in self.log)
        self.set_time_limit(240)
        (self.folder / f"hold_{place}").unlink()


@pytest.fixture
def slurm(tmp_path_factory):
    with slurm_cluster(tmp_path_factory.mktemp("slurm")) as cluster:
        at_rest = cluster.programs()
        yield cluster
        wait_until(lambda: cluster.programs() <= at_rest)  # Ray ends with the job.
        assert cluster.attempts_to_leave() == 0


def test_a_job_on_two_nodes_saves_at_its_time_limit_and_is_requeued_and_resumes(
    slurm, config_file, tmp_path
):
    (tmp_path / "hold_update_2").touch()
    job = Job(slurm, config_file, "--nodes=2", steps=3)
    job.run_into_the_warning("update_2")
    job.wait_until(lambda: job["JobState"] == "COMPLETED")

    assert job["Restarts"] == "1"
    assert "Stopped by SIGUSR1 after step 2" in job.log
    assert f"Resuming from {tmp_path}/results/step_2" in job.log
    assert (list(metrics(tmp_path, 1)), list(metrics(tmp_path, 2))) == ([1, 2], [3])
    assert metrics(tmp_path, 2)[3]["train/token_mult_prob_error"] < 1.001
    assert (tmp_path / "results/step_3").is_dir()
    alike = {"gpus": "0,1,2,3,4,5,6,7", "files_denied": 0, "idle_workers": 0}
    assert [json.loads((tmp_path / f"rank_{rank}.json").read_text()) for rank in (0, 1)] == [
        {"host": "gpu9", "address": "127.0.0.11", **alike},
        {"host": "gpu10", "address": "127.0.0.12", **alike},
    ]


def test_a_job_on_one_node_that_is_warned_while_it_starts_still_takes_a_step(
    slurm, config_file, tmp_path
):
    """If it stopped at once, a job with a short time limit would be requeued for ever."""
    (tmp_path / "hold_start").touch()
    job = Job(slurm, config_file, "--nodes=1", "--gpus-per-node=4", steps=2)
    job.run_into_the_warning("start")
    job.wait_until(lambda: job["Restarts"] == "1")
    slurm("scancel", job.number)
    assert (tmp_path / "results/step_1").is_dir()
