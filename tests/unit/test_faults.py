"""The parts of surviving a fault that need no actors."""

import math
import os
import resource
import signal
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from fixtures import tiny
from nemo_rl.checkpoint.dcp import save_weights
from nemo_rl.checkpoint.disk import writing
from nemo_rl.checkpoint.store import CheckpointStore
from nemo_rl.cli import main
from nemo_rl.cluster import signals
from nemo_rl.cluster.actors import ActorFailed
from nemo_rl.cluster.signals import StopRequest
from nemo_rl.config.load import load_config
from nemo_rl.errors import RunStopped, UserError
from nemo_rl.parallel.collectives import ALONE
from nemo_rl.run import generation, launch
from nemo_rl.run.generation import read_generation_inputs
from nemo_rl.run.train_state import TrainState
from nemo_rl.tracking.sinks import FileSink, SampleLog
from nemo_rl.tracking.timer import Timer
from tests.functional.command import read_lines
from tests.unit.stores import WeightlessPolicy, open_store, stage_step

DEATH, ECHO = ActorFailed("policy 1 died"), ActorFailed("policy 0 failed")


@pytest.mark.parametrize(
    ("outcomes", "status", "last_line"),
    [
        ([DEATH, ECHO, None], 0, "Restart 2 of 2, from the start."),
        ([DEATH, ECHO, ECHO], 1, "error: policy 1 died"),
        ([UserError("a typo")], 2, "error: a typo"),
        ([RunStopped("not finite")], 1, "error: not finite"),
        ([DEATH, UserError("no node")], 1, "error: policy 1 died\nThe restart failed: no node"),
    ],
)
def test_which_errors_are_retried(config_file, monkeypatch, capsys, outcomes, status, last_line):
    monkeypatch.setattr(launch, "_train", attempts := Mock(side_effect=outcomes))
    assert main(["grpo", "--config", str(config_file)]) == status
    assert attempts.call_count == len(outcomes)
    assert capsys.readouterr().err.endswith(f"{last_line}\n")


@pytest.mark.parametrize(("step", "attempts"), [(1, 3), (2, 1)])
def test_with_no_checkpoints_a_restart_replaces_no_step(config_file, monkeypatch, step, attempts):
    def die(_, __, progress, tracker):
        progress.step = step
        raise DEATH

    monkeypatch.setattr(launch, "_train", train := Mock(side_effect=die))
    assert main(["grpo", "--config", str(config_file), "checkpointing.enabled=false"]) == 1
    assert train.call_count == attempts


def test_a_second_run_on_a_folder_is_refused_and_leaves_the_first_alone(config_file, capsys):
    with open_store(config_file.parent / "results").locked() as store:
        unfinished = store.staging_dir(1)
        assert main(["grpo", "--config", str(config_file)]) == 2
        assert unfinished.exists() and "another run is using" in capsys.readouterr().err


def test_a_signal_waits_once_and_its_echo_does_not_count(monkeypatch):
    stop, before = StopRequest(), signal.getsignal(signal.SIGTERM)
    stop.can_wait = True
    monkeypatch.setattr(signals, "time", SimpleNamespace(monotonic=iter([9, 9.1, 12]).__next__))
    with stop.listening():
        signal.raise_signal(signal.SIGTERM)
        signal.raise_signal(signal.SIGTERM)
        assert stop.signal == signal.SIGTERM
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGTERM)
    assert signal.getsignal(signal.SIGTERM) == before


def test_a_schedulers_warning_never_interrupts_even_during_start_up(monkeypatch):
    stop = StopRequest()
    monkeypatch.setattr(signals, "time", SimpleNamespace(monotonic=iter([9, 19, 29]).__next__))
    with pytest.raises(SystemExit, match="143"), stop.listening():  # noqa: PT012
        signal.raise_signal(signal.SIGUSR1)
        signal.raise_signal(signal.SIGUSR1)
        assert stop.signal == signal.SIGUSR1
        signal.raise_signal(signal.SIGTERM)


def test_sigterm_ends_a_run_at_once_while_it_waits_for_nodes(config_file, monkeypatch):
    def terminate(_):
        assert signal.getsignal(signal.SIGTERM) != before
        signal.raise_signal(signal.SIGTERM)

    before = signal.getsignal(signal.SIGTERM)
    monkeypatch.setattr(generation, "choose_device_type", terminate)
    with pytest.raises(SystemExit, match="143"):
        main(["grpo", "--config", str(config_file)])


@pytest.mark.parametrize(("signalled_in", "last"), [(1, 2), (3, 3)])
def test_a_late_signal_still_ends_on_a_saved_step(config_file, signalled_in, last):
    """It comes once the step's save has been decided: against in step 1, and for in step 3."""
    config = load_config(config_file, ["grpo.max_num_steps=9", "checkpointing.save_period=3"])
    stop, store = StopRequest(), CheckpointStore(config.checkpointing)
    progress = TrainState(read_generation_inputs(config)[0], store, 0, stop)
    for step in progress.steps():
        with progress.saving(WeightlessPolicy(), {}, Timer()):
            stop.signal = signal.SIGTERM if step >= signalled_in else None
    assert (progress.step, store.newest().name) == (last, f"step_{last}")


def test_a_checkpoint_is_on_the_disk_before_it_replaces_another(tmp_path, monkeypatch):
    store, flushed = open_store(tmp_path, keep_top_k=1), []
    stage_step(store, 1)
    store.publish(1)
    stage_step(store, 2)

    def fsync(descriptor):
        path = os.path.relpath(os.readlink(f"/proc/self/fd/{descriptor}"), tmp_path)
        flushed.append((path, sorted(os.listdir(tmp_path))))

    monkeypatch.setattr(os, "fsync", fsync)
    store.publish(2)
    assert sorted(flushed[:2]) + flushed[2:] == [
        ("tmp_step_2/checksums.json", ["step_1", "tmp_step_2"]),
        ("tmp_step_2/training_info.json", ["step_1", "tmp_step_2"]),
        ("tmp_step_2", ["step_1", "tmp_step_2"]),
        (".", ["step_1", "step_2"]),
    ]


@contextmanager
def files_of_at_most(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_full_disk_is_named_whichever_library_meets_it(tmp_path):
    with pytest.raises(RunStopped, match="No space left on device"), writing(tmp_path):
        tiny.tokenizer().backend_tokenizer.save("/dev/full")
    model = SimpleNamespace(
        mesh=SimpleNamespace(all_stages=ALONE), local_shards=lambda: {"weight": torch.zeros(10**6)}
    )
    with pytest.raises(RunStopped, match="File too large"), files_of_at_most(10**6):
        save_weights(model, tmp_path)


def test_the_metrics_file_holds_whole_lines_and_each_step_once(tmp_path):
    sink = FileSink(tmp_path)
    for step in (1, 2, 3):
        sink.log(step, {"loss": 1.0}, {"val": SampleLog.of([{}])})
    sink.rewind(2)
    sink.log(2, {"loss": 2.0}, {})
    with pytest.raises(OSError, match="too large"), files_of_at_most(60):
        sink.log(3, {"loss": 3.0}, {})
    lines = read_lines(tmp_path / "metrics.jsonl")
    assert lines == [{"step": 1, "loss": 1.0}, {"step": 2, "loss": 2.0}]
    assert [path.name for path in tmp_path.glob("val*")] == ["val_data_step1.jsonl"]


def test_a_number_that_json_lacks_is_logged_as_null_at_any_depth(tmp_path):
    record = {"reward": math.nan, "answer": {"bounds": [-math.inf, 0.1], "text": "NaN"}}
    FileSink(tmp_path).log(1, {}, {"val": SampleLog.of([record])})
    assert read_lines(tmp_path / "val_data_step1.jsonl") == [
        {"reward": None, "answer": {"bounds": [None, 0.1], "text": "NaN"}}
    ]
