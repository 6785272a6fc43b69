"""These tests kill, freeze, signal and starve real runs, which must lose nothing."""

import errno
import os
import signal
import tempfile
from functools import wraps
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from fixtures import tiny
from nemo_rl.checkpoint.store import CheckpointStore
from nemo_rl.policy.worker_group import Policy
from tests.functional.command import read_lines, run
from tests.functional.faulty_jobs import Job
from tests.functional.jobs import write_sft_config
from tests.functional.launching import IN_PROCESS, TWO_WORKERS, WITH_FAULTS, cli
from tests.functional.nodes import ray_nodes
from tests.functional.outputs import assert_same_state, untimed_lines
from tests.functional.wandb_log import QUIET_WANDB, read_history

STEPS = 6
SECRET = "hf_Zq81mVx0PlantedValue"
HOLDS_A_SECRET = f"policy.dtensor_cfg.env_vars.HF_TOKEN={SECRET}"
each_algorithm = pytest.mark.parametrize("job", ["grpo", "sft"], indirect=True)


def short_job(algorithm, folder, model):
    """Return a job of two workers and six steps, which saves at every other step."""
    overrides = [
        TWO_WORKERS,
        f"{algorithm}={{max_num_steps: {STEPS}, val_period: 0, val_at_start: true}}",
        "checkpointing={checkpoint_dir: results, save_period: 2, keep_top_k: 1}",
    ]
    if algorithm == "sft":
        return Job(algorithm, write_sft_config(folder, model), *overrides)
    held_out = "data.train.split_validation_size=0.25"
    return Job(algorithm, tiny.write_config(folder, model), *overrides, held_out)


@pytest.fixture
def job(request, tmp_path, model_folder):
    return short_job(request.param, tmp_path, model_folder)


@pytest.fixture(scope="module")
def finished_jobs():
    return {}


@pytest.fixture
def unbroken(job, finished_jobs, tmp_path_factory, model_folder):
    if job.algorithm not in finished_jobs:
        other = short_job(job.algorithm, tmp_path_factory.mktemp("unbroken"), model_folder)
        other(None)
        finished_jobs[job.algorithm] = other
    return finished_jobs[job.algorithm]


def assert_the_secret_stayed_hidden(done, *folders):
    """Check the output of a run with the fault `leak`, which keeps the secret in `received`."""
    files = [path for folder in folders for path in folder.rglob("*") if path.is_file()]
    assert [path.name for path in files if SECRET.encode() in path.read_bytes()] == ["received"]
    assert "The token is <hidden>" in done.stdout and SECRET not in done.stdout + done.stderr


def assert_trackers_hold_each_step_once(log_folder, last_step):
    """Check the trackers of a run that took some steps again after a restart."""
    events = EventAccumulator(str(log_folder / "tensorboard")).Reload().Scalars("train/loss")
    assert [event.step for event in events] == [*range(1, last_step + 1)]
    assert list(read_history(log_folder)[0]) == [*range(last_step + 1)]


def test_a_run_that_is_killed_and_resumed_equals_the_finished_run(finished_grpo, tmp_path):
    """A worker dies two steps past a save. The run resumes by itself, until SIGTERM stops it."""
    config = tiny.write_config(tmp_path, finished_grpo.folder / "model")
    job = Job("grpo", config, *finished_grpo.overrides, HOLDS_A_SECRET)
    with tempfile.TemporaryDirectory() as rays_logs:  # Ray's sockets need a short path.
        faults = "7 kill policy 1; 10 terminate_all; 10 leak policy 0"
        done = job(faults, status=128 + signal.SIGTERM, env={"RAY_TMPDIR": rays_logs})
        assert_the_secret_stayed_hidden(done, job.folder, Path(rays_logs))

    assert "policy 1 died" in done.stderr
    assert f"Restart 1 of 2, from {job.checkpoint(5)}" in done.stderr
    assert job.saved == ["step_10", "step_5"]
    assert job.lines(1) == untimed_lines(finished_grpo.folder)[:11]
    assert_same_state(job.checkpoint(10), finished_grpo.folder / "results/step_10")
    assert_trackers_hold_each_step_once(job.folder / "logs/exp_001", 10)


@each_algorithm
def test_ctrl_c_and_a_full_disk_lose_no_checkpoint_in_process(job, monkeypatch):
    def in_process(*overrides, status=0):
        one_worker = (IN_PROCESS, "cluster.gpus_per_node=1")
        return cli(*job.arguments, *one_worker, *overrides, cwd=job.folder, status=status)

    train = Policy.start_training

    @wraps(train)
    def interrupted_in_step_three(policy, *arguments):
        if policy.version == 2:
            signal.raise_signal(signal.SIGINT)
        return train(policy, *arguments)

    def out_of_space(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    in_process("checkpointing.checkpoint_dir=unbroken")
    with monkeypatch.context() as planted:
        planted.setattr(Policy, "start_training", interrupted_in_step_three)
        done = in_process(status=128 + signal.SIGINT)
    assert job.saved == ["step_3"] and "Traceback" not in done.stderr

    with monkeypatch.context() as planted:
        planted.setattr(CheckpointStore, "publish", out_of_space)
        done = in_process(status=1)
    assert job.saved == ["step_3"] and done.stderr.endswith("No space left on device\n")

    in_process()
    assert job.lines(2) + job.lines(4) == job.lines(1)
    assert_same_state(job.checkpoint(STEPS), job.folder / f"unbroken/step_{STEPS}")


@pytest.mark.slow
@each_algorithm
def test_deaths_and_a_sigterm_change_nothing(job, unbroken):
    """One actor dies before any save, and one a step past a save. No secret is written anywhere."""
    first = "generator 0" if job.algorithm == "grpo" else "policy 0"
    trackers = "logger={wandb_enabled: true, tensorboard_enabled: true}"
    settings = (trackers, QUIET_WANDB, HOLDS_A_SECRET)
    with tempfile.TemporaryDirectory() as rays_logs:  # Ray's sockets need a short path.
        faults = f"1 kill {first}; 4 kill policy 1; 5 terminate_all; 5 leak policy 0"
        done = job(faults, *settings, status=128 + signal.SIGTERM, env={"RAY_TMPDIR": rays_logs})
        assert job.saved == ["step_5"]
        job(None, *settings)
        assert_the_secret_stayed_hidden(done, job.folder, Path(rays_logs))

    assert f"{first} died" in done.stderr and "Restart 1 of 2, from the start" in done.stderr
    assert "policy 1 died" in done.stderr
    assert f"Restart 2 of 2, from {job.folder}/results/step_2" in done.stderr
    assert job.lines(1) + job.lines(2) == unbroken.lines(1)
    assert_same_state(job.checkpoint(STEPS), unbroken.checkpoint(STEPS))

    logs = sorted(job.folder.glob("logs/exp_*"))
    assert_trackers_hold_each_step_once(logs[0], 5)
    assert [list(read_history(part)[0]) for part in logs[1:]] == [[6]]
    assert len({file.name for part in logs for file in part.glob("wandb/offline-*/*.wandb")}) == 1


@pytest.mark.slow
@each_algorithm
def test_ctrl_c_a_kill_in_a_save_and_a_full_disk_lose_no_checkpoint(job, unbroken):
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
    assert_same_state(job.checkpoint(STEPS), unbroken.checkpoint(STEPS))


@pytest.mark.slow
@pytest.mark.parametrize("job", ["sft"], indirect=True)
def test_a_restart_keeps_a_save_that_the_workers_can_finish_and_drops_any_other(job, unbroken):
    error = "2 slow_disk policy 1; 3 fail_while_saving policy 1"
    done = job(f"{error}; 4 slow_disk policy 0; 5 kill_while_saving policy 0")
    assert f"Restart 1 of 2, from {job.checkpoint(2)}" in done.stderr
    assert "Step 4 was not saved: policy" in done.stderr
    assert f"Restart 2 of 2, from {job.checkpoint(2)}" in done.stderr
    assert job.lines(1) == unbroken.lines(1)
    assert_same_state(job.checkpoint(STEPS), unbroken.checkpoint(STEPS))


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


@pytest.mark.slow
@each_algorithm
def test_a_hang_is_ended_and_the_first_error_is_the_last_word(job):
    done = job("1 freeze policy 1; 1 kill policy 0", "cluster.max_restarts=1", status=1)
    assert done.stderr.count("Restart 1 of 1") == 1 and "policy 0 died" in done.stderr
    summary, frozen, _ = done.stderr.splitlines()[-3:]
    assert summary.startswith("error: no answer within cluster.hang_timeout_seconds=5")
    assert "policy 1 (update)" in summary and frozen.startswith("  policy 1: frozen")


@pytest.mark.slow
@pytest.mark.parametrize("job", ["sft"], indirect=True)
def test_the_time_limit_is_that_of_the_config(job):
    done = job(None, "cluster={hang_timeout_seconds: 0.001, max_restarts: 0}", status=1)
    assert "hang_timeout_seconds=0.001 from policy 0 (start-up), policy 1" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("job", ["sft"], indirect=True)
@pytest.mark.parametrize(("fault", "status"), [("0 terminate_all", 143), ("1 ctrl_c_twice", 130)])
def test_a_signal_in_start_up_or_a_second_one_stops_at_once(job, fault, status):
    assert "Traceback" not in job(fault, status=status).stderr
    assert job.saved == [] and len(job.lines(1)) <= 1


@pytest.mark.slow
@each_algorithm
def test_host_memory_is_flat_over_two_hundred_steps(job):
    """Each process is weighed. The first hundred steps let allocators and caches settle."""
    schedule = f"{job.algorithm}={{max_num_steps: 200, max_num_epochs: 200, val_period: 10}}"
    job("101 weigh; 200 weigh", schedule, "checkpointing.save_period=20", "cluster.gpus_per_node=1")
    before, after = read_lines(job.folder / "memory.jsonl")
    growth = {
        f"{name} {pid}": (size - before[pid][1]) / 2**20 for pid, (name, size) in after.items()
    }
    print(growth)
    assert len(growth) >= 4 and max(growth.values()) < 10
