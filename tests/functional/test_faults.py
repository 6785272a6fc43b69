"""Faults planted in real runs. CI strikes one algorithm with each, and the slow tier the other."""

import signal
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from fixtures import tiny
from tests.functional import test_sft
from tests.functional.command import NEMO_RL, WITH_FAULTS, read_lines, run
from tests.functional.nodes import ray_nodes
from tests.functional.test_resume import tensors
from tests.functional.wandb_log import QUIET_WANDB, read_history

STEPS = 6
SECRET = "hf_Zq81mVx0PlantedValue"


def in_ci(algorithm):
    other = pytest.param({"grpo": "sft", "sft": "grpo"}[algorithm], marks=pytest.mark.slow)
    return pytest.mark.parametrize("job", [algorithm, other], indirect=True)


class Job:
    """Two workers, six steps, and a save at every other one."""

    def __init__(self, algorithm, folder, model):
        self.algorithm, self.folder = algorithm, folder
        self._excused = set()
        write = tiny.write_config if algorithm == "grpo" else test_sft.write_config
        self.arguments = (
            *(algorithm, "--config", write(folder, model), "cluster.gpus_per_node=2"),
            f"{algorithm}={{max_num_steps: {STEPS}, val_period: 0, val_at_start: true}}",
            "checkpointing={checkpoint_dir: results, save_period: 2, keep_top_k: 1}",
            *(["data.train.split_validation_size=0.25"] if algorithm == "grpo" else []),
        )

    def __call__(self, faults, *overrides, status=0, env=None):
        command = (*WITH_FAULTS, faults) if faults else NEMO_RL
        done = run(*command, *self.arguments, *overrides, cwd=self.folder, status=status, env=env)
        if status == -signal.SIGKILL:  # These two first keep trying to tell the dead cluster.
            self._excused |= {it for it, name in self._processes() if name.endswith("Agent")}
        self.assert_no_process_is_left()
        return done

    def assert_no_process_is_left(self):
        deadline = time.monotonic() + 30
        while left := list(self._processes()):
            assert time.monotonic() < deadline, left
            time.sleep(0.2)

    def _processes(self):
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.cwd() == str(self.folder) and process not in self._excused:
                    yield process, process.name()

    @property
    def saved(self):
        return sorted(path.name for path in self.folder.glob("results/*step*"))

    def lines(self, experiment):
        lines = read_lines(self.folder / f"logs/exp_{experiment:03d}/metrics.jsonl")
        timed = ("timing", "performance")
        return [{k: v for k, v in line.items() if not k.startswith(timed)} for line in lines]

    def state(self):
        policy = self.folder / f"results/step_{STEPS}/policy"
        return [tensors(policy / kind) for kind in ("weights", "optimizer")]


@pytest.fixture
def job(request, tmp_path, model_folder):
    return Job(request.param, tmp_path, model_folder)


@pytest.fixture(scope="module")
def finished_jobs():
    return {}


@pytest.fixture
def unbroken(job, finished_jobs, tmp_path_factory, model_folder):
    if job.algorithm not in finished_jobs:
        other = Job(job.algorithm, tmp_path_factory.mktemp("unbroken"), model_folder)
        other(None)
        finished_jobs[job.algorithm] = other
    return finished_jobs[job.algorithm]


@in_ci("grpo")
def test_deaths_and_a_sigterm_change_nothing(job, unbroken):
    """One death before any save, and one a step past a save. Nor is a secret written anywhere."""
    first = "generator 0" if job.algorithm == "grpo" else "policy 0"
    settings = (
        "logger={wandb_enabled: true, tensorboard_enabled: true}",
        QUIET_WANDB,
        f"policy.dtensor_cfg.env_vars.HF_TOKEN={SECRET}",
    )
    with tempfile.TemporaryDirectory() as rays_logs:  # Its sockets need a short path.
        faults = f"1 kill {first}; 4 kill policy 1; 5 terminate_all; 5 leak policy 0"
        done = job(faults, *settings, status=128 + signal.SIGTERM, env={"RAY_TMPDIR": rays_logs})
        assert job.saved == ["step_5"]
        job(None, *settings)
        files = [
            it for top in (job.folder, Path(rays_logs)) for it in top.rglob("*") if it.is_file()
        ]
        assert [it.name for it in files if SECRET.encode() in it.read_bytes()] == ["received"]
    assert "The token is <hidden>" in done.stdout and SECRET not in done.stdout + done.stderr

    assert f"{first} died" in done.stderr and "Restart 1 of 2, from the start" in done.stderr
    assert "policy 1 died" in done.stderr
    assert f"Restart 2 of 2, from {job.folder}/results/step_2" in done.stderr
    assert job.lines(1) + job.lines(2) == unbroken.lines(1)
    torch.testing.assert_close(job.state(), unbroken.state(), rtol=0, atol=0)

    logs = sorted(job.folder.glob("logs/exp_*"))
    events = EventAccumulator(str(logs[0] / "tensorboard")).Reload().Scalars("train/loss")
    assert [event.step for event in events] == [1, 2, 3, 4, 5]
    assert [list(read_history(it)[0]) for it in logs] == [[0, 1, 2, 3, 4, 5], [6]]
    assert len({file.name for it in logs for file in it.glob("wandb/offline-*/*.wandb")}) == 1


@in_ci("sft")
def test_ctrl_c_a_kill_in_a_save_and_a_full_disk_lose_no_checkpoint(job, unbroken):
    """C3."""
    done = job("3 ctrl_c", status=128 + signal.SIGINT)
    assert job.saved == ["step_3"] and "Traceback" not in done.stderr

    job("4 die_in_save", status=-signal.SIGKILL)
    assert job.saved == ["step_3", "tmp_step_4"]

    done = job("4 fill_disk policy 1", status=1)
    assert done.stderr.endswith("/results/tmp_step_4/policy/weights: File too large\n")
    assert job.saved == ["step_3"] and "Restart" not in done.stderr

    done = job("4 die_writing policy 1")
    assert "policy 1 died" in done.stderr and "results/step_3.\n" in done.stderr
    assert job.lines(1) + job.lines(4) == unbroken.lines(1)
    torch.testing.assert_close(job.state(), unbroken.state(), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("job", ["grpo"], indirect=True)
def test_the_processes_of_a_wide_vllm_finish_the_step_after_sigterm(job):
    wide = "policy.generation={backend: vllm, vllm_cfg: {tensor_parallel_size: 2}}"
    job("2 terminate_all", wide, "checkpointing.save_period=9", status=128 + signal.SIGTERM)
    assert job.saved == ["step_2"]


@pytest.mark.slow
@pytest.mark.parametrize("job", ["sft"], indirect=True)
def test_a_restart_on_a_joined_cluster_gets_its_nodes_back(job):
    """The frozen worker will not leave by itself."""
    with ray_nodes(*[{"num_cpus": 1}] * 2) as nodes:
        command = (*nodes.inside(job.folder), *WITH_FAULTS, "3 freeze policy 1; 3 list_holders")
        run(*command, *job.arguments, "cluster={num_nodes: 2, gpus_per_node: 1}", cwd=job.folder)
        job.assert_no_process_is_left()
    assert read_lines(job.folder / "holders.json") == [{"reservations": 1, "frozen": 0}]
    assert [line["step"] for line in job.lines(1)] == [*range(STEPS + 1)]


@in_ci("sft")
def test_a_hang_is_ended_and_the_first_error_is_the_last_word(job):
    """H2."""
    done = job("1 freeze policy 1; 1 kill policy 0", "cluster.max_restarts=1", status=1)
    assert done.stderr.count("Restart 1 of 1") == 1 and "policy 0 died" in done.stderr
    last = done.stderr.splitlines()[-1]
    assert last.startswith("error: no answer within cluster.hang_timeout_seconds=5")
    assert "policy 1 (update)" in last


@pytest.mark.parametrize("job", ["sft"], indirect=True)
def test_the_time_limit_is_that_of_the_config(job):
    done = job(None, "cluster={hang_timeout_seconds: 0.001, max_restarts: 0}", status=1)
    assert "hang_timeout_seconds=0.001 from policy 0 (start-up), policy 1" in done.stderr


@pytest.mark.parametrize("job", ["sft"], indirect=True)
@pytest.mark.parametrize(
    ("fault", "status"),
    [("0 terminate_all", 143), pytest.param("1 ctrl_c_twice", 130, marks=pytest.mark.slow)],
)
def test_a_signal_in_start_up_or_a_second_one_stops_at_once(job, fault, status):
    assert "Traceback" not in job(fault, status=status).stderr
    assert job.saved == [] and len(job.lines(1)) <= 1


@pytest.mark.slow
@pytest.mark.parametrize("job", ["grpo", "sft"], indirect=True)
def test_host_memory_is_flat_over_two_hundred_steps(job):
    """H4, for each process. The first hundred let allocators and caches settle."""
    schedule = f"{job.algorithm}={{max_num_steps: 200, max_num_epochs: 200, val_period: 10}}"
    job("101 weigh; 200 weigh", schedule, "checkpointing.save_period=20", "cluster.gpus_per_node=1")
    before, after = read_lines(job.folder / "memory.jsonl")
    growth = {
        f"{name} {pid}": (size - before[pid][1]) / 2**20 for pid, (name, size) in after.items()
    }
    print(growth)
    assert len(growth) >= 4 and max(growth.values()) < 10
