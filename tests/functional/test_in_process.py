"""`cluster.in_process=true` runs the real trainer and engine in the command's own process."""

import os
import threading
from functools import wraps

import psutil
import pytest
import torch.distributed as dist

from fixtures import tiny
from nemo_rl.cli import main
from nemo_rl.cluster.runtime import ray
from nemo_rl.policy.trainer import Trainer
from tests.functional.command import metrics
from tests.functional.jobs import write_sft_config
from tests.functional.launching import IN_PROCESS, cli
from tests.functional.outputs import assert_same_state, samples, untimed_lines


def grpo(config_file, *overrides):
    """Call the bare `main`, since `launching.grpo` would clean up what a run leaves behind."""
    return main(["grpo", "--config", str(config_file), IN_PROCESS, *overrides])


@pytest.fixture(autouse=True)
def ray_is_never_started(monkeypatch):
    monkeypatch.setattr(ray, "init", lambda *_, **__: pytest.fail("Ray was started"))


def test_a_run_trains_on_the_main_thread_and_leaves_nothing_behind(config_file, monkeypatch):
    threads, update = [], Trainer.update

    @wraps(update)
    def watched(*arguments):
        threads.append(threading.current_thread())
        return update(*arguments)

    monkeypatch.setattr(Trainer, "update", watched)
    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:1")
    variables, children = dict(os.environ), set(psutil.Process().children())
    assert grpo(config_file) == 0

    assert threads == [threading.main_thread()] * 2
    assert all(step["train/gen_kl_error"] < 1e-6 for step in metrics(config_file.parent).values())
    assert not dist.is_initialized()
    assert "rollouts" not in [thread.name for thread in threading.enumerate()]
    assert os.environ.get("GLOO_SOCKET_IFNAME") == variables.get("GLOO_SOCKET_IFNAME")
    left = set(psutil.Process().children()) - children
    assert all("resource_tracker" in " ".join(child.cmdline()) for child in left)


def test_an_error_in_the_trainer_shows_its_own_traceback_and_is_not_retried(
    config_file, monkeypatch, capsys
):
    @wraps(Trainer.update)
    def broken_update(*_):
        raise ZeroDivisionError("planted")

    monkeypatch.setattr(Trainer, "update", broken_update)
    assert grpo(config_file) == 1
    printed = capsys.readouterr().err
    assert "in broken_update" in printed and "Restart" not in printed
    assert not dist.is_initialized()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("cluster.gpus_per_node=2", "runs one worker"),
        ("policy.generation.backend=vllm", "vLLM cannot share a process"),
        ("policy.dtensor_cfg.env_vars.NCCL_ALGO=Ring", "export the same value in your shell"),
    ],
)
def test_what_needs_another_process_is_refused(config_file, override, message, capsys):
    assert grpo(config_file, override) == 2
    assert message in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["grpo", "sft"])
def test_a_run_equals_the_same_run_on_ray_bit_for_bit(tmp_path, algorithm):
    """This is why the other tests of one worker need not be repeated on Ray."""
    model = tiny.save_model(tmp_path / "model", "qwen3_5_moe")
    overrides = [f"{algorithm}={{max_num_steps: 4, val_period: 2}}"]
    if algorithm == "grpo":
        config = tiny.write_config(tmp_path, model)
        overrides += ["data.train.split_validation_size=0.25", "policy.train_global_batch_size=8"]
    else:
        config = write_sft_config(tmp_path, model)
    # Rounding depends on the number of threads, and `cli` runs in-process on one.
    one_thread = (
        "policy.dtensor_cfg.env_vars.OMP_NUM_THREADS=1",
        "policy.generation.vllm_cfg.env_vars.OMP_NUM_THREADS=1",
    )
    words = (algorithm, "--config", config, *overrides)
    cli(*words, IN_PROCESS, "checkpointing.checkpoint_dir=in_process", cwd=tmp_path)
    cli(*words, *one_thread, "checkpointing.checkpoint_dir=on_ray", cwd=tmp_path)

    assert untimed_lines(tmp_path, 1) == untimed_lines(tmp_path, 2)
    assert metrics(tmp_path)[4]["train/grad_norm"] > 0
    if algorithm == "grpo":
        assert all(samples(tmp_path, step, 1) == samples(tmp_path, step, 2) for step in range(1, 5))
    assert_same_state(tmp_path / "in_process/step_4", tmp_path / "on_ray/step_4")
