"""The session's fixtures here are real launches, each of which serves several test modules."""

import pickle
from dataclasses import dataclass
from pathlib import Path
from subprocess import CompletedProcess

import pytest
import torch
from filelock import FileLock

from fixtures import tiny
from tests.functional.jobs import CONVERSATION_STEPS, overlapping, write_two_turn_environment
from tests.functional.launching import TWO_WORKERS, grpo, one_thread
from tests.functional.wandb_log import QUIET_WANDB


@pytest.fixture(autouse=True)
def _on_one_thread():
    """A test's own tiny models, such as its Hugging Face reference, are faster on one thread."""
    with one_thread():
        yield


@dataclass(frozen=True)
class FinishedRun:
    """A run has ended in `folder`. Tests may read its files, and must not change them."""

    folder: Path
    steps: int
    overrides: tuple[str, ...]
    done: CompletedProcess


@pytest.fixture(scope="session")
def launch_once(tmp_path_factory, worker_id):
    """Return a function that calls `launch(folder)` once for all of pytest's workers."""
    own = tmp_path_factory.getbasetemp()
    shared = own if worker_id == "master" else own.parent

    def finished_run(launch):
        record = shared / f"{launch.__name__}.pickle"
        with FileLock(record.with_suffix(".lock")):
            if not record.exists():
                record.write_bytes(pickle.dumps(launch(tmp_path_factory.mktemp("run"))))
        return pickle.loads(record.read_bytes())

    return finished_run


@pytest.fixture(scope="session")
def finished_grpo(launch_once):
    """This run has two workers, two updates a step, a filtered distribution and every tracker."""
    return launch_once(_launch_grpo)


@pytest.fixture(scope="session")
def finished_async(launch_once):
    """This run has two environments, one of two turns, and rollouts that are up to a step old."""
    return launch_once(_launch_async)


def _launch_grpo(folder):
    steps = 12
    model = tiny.save_model(folder / "model", "qwen3", torch.bfloat16, shard_size="80KB")
    overrides = (
        f"grpo={{max_num_steps: {steps}, val_period: 5, val_at_start: true, val_at_end: true}}",
        "data.train.split_validation_size=0.25",
        TWO_WORKERS,
        "policy.train_global_batch_size=8",
        "policy.generation={temperature: 0.8, top_p: 0.95}",
        "checkpointing={save_period: 5, keep_top_k: null, save_consolidated: true}",
        "logger={wandb_enabled: true, tensorboard_enabled: true, num_val_samples_to_print: 1}",
        QUIET_WANDB,
    )
    return FinishedRun(folder, steps, overrides, grpo(tiny.write_config(folder, model), *overrides))


def _launch_async(folder):
    config = tiny.write_config(folder, tiny.save_model(folder / "model"))
    overrides = (
        *write_two_turn_environment(folder),
        *overlapping(1, in_flight=True),
        f"grpo.max_num_steps={CONVERSATION_STEPS}",
    )
    return FinishedRun(folder, CONVERSATION_STEPS, overrides, grpo(config, *overrides))
