"""These tests run the real wandb client against a server of our own, which can go down."""

import json
import os
import sys

import psutil
import pytest

from nemo_rl.config.load import load_config
from nemo_rl.errors import UserError
from nemo_rl.redaction import redacted_output
from nemo_rl.tracking import wandb_sink
from nemo_rl.tracking.tracker import Tracker
from tests.functional.command import metrics
from tests.functional.wandb_log import QUIET_WANDB, read_history
from tests.functional.wandb_server import wandb_server

KEY = "0123456789abcdef" * 2 + "01234567"


@pytest.fixture
def server(monkeypatch, tmp_path):
    with wandb_server() as server:
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HOME", str(tmp_path))
        yield server


@pytest.fixture
def tracker(server, config_file, monkeypatch):
    def start(*overrides, resumed=False):
        online = f"logger.wandb={{mode: online, settings: {{api_key: {KEY}}}}}"
        words = ["logger.wandb_enabled=true", QUIET_WANDB, online, *overrides]
        monkeypatch.setattr(sys, "argv", ["nemo-rl", *words])
        return Tracker(load_config(config_file, words), 9, "ourid", resumed)

    return start


def log(tracker, steps):
    for step in steps:
        tracker.log(step, {"part": tracker.folder.name}, {})


def test_a_resumed_run_continues_its_wandb_run_and_sends_no_secret(server, tracker, tmp_path):
    """The first part went a step past its checkpoint."""
    with redacted_output():
        with tracker() as first:
            print("The key is", KEY)
            log(first, [1, 2, 3])
        with tracker(resumed=True) as second:
            log(second, [3, 4])
    history = [(row["_step"], row["part"]) for row in map(json.loads, server.history)]
    assert history == [(1, "exp_001"), (2, "exp_001"), (3, "exp_001"), (4, "exp_002")]
    assert server.run_ids - {None} == {"ourid"}
    assert b"max_new_tokens" in server.received and KEY.encode() not in server.received
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert [path for path in files if KEY.encode() in path.read_bytes()] == []


def test_an_outage_at_the_start_leaves_an_offline_run(server, tracker, tmp_path, monkeypatch):
    monkeypatch.setattr(wandb_sink, "_REFUSAL_SECONDS", 0)
    server.is_down = True
    with tracker("logger.wandb.settings.init_timeout=3") as run:
        log(run, [1, 2])
        assert list(metrics(tmp_path)) == [1, 2] and not list(run.folder.glob("wandb/offline-*"))
    assert list(read_history(run.folder)[0]) == [1, 2]


@pytest.mark.slow
def test_an_outage_midway_holds_up_neither_steps_nor_the_end(
    server, tracker, tmp_path, monkeypatch
):
    monkeypatch.setattr(wandb_sink, "_REFUSAL_SECONDS", 300)
    monkeypatch.setattr(wandb_sink, "_UPLOAD_SECONDS", 2)
    with tracker() as run:
        server.is_down = True
        log(run, range(1, 100))
    assert "ourid" in server.run_ids and server.history == []
    assert len(metrics(tmp_path)) == 99


def wandb_cores():
    children = psutil.Process().children()
    alive = [child for child in children if child.status() != psutil.STATUS_ZOMBIE]
    return [child for child in alive if child.name() == "wandb-core"]


def test_a_sigterm_to_wandb_core_loses_no_step_and_leaves_no_hook_on_the_console(
    server, tracker, monkeypatch
):
    monkeypatch.setattr(wandb_sink, "_REFUSAL_SECONDS", 300)
    with tracker() as run:
        hooks = sys.modules["wandb.sdk.lib.console_capture"]
        assert hooks._stdout_callbacks and hooks._stderr_callbacks
        log(run, [1, 2])
        (core,) = wandb_cores()
        core.terminate()
        core.wait(60)
        log(run, [3])
    assert [json.loads(line)["_step"] for line in server.history] == [1, 2, 3]
    assert not hooks._stdout_callbacks and not hooks._stderr_callbacks


def test_a_finished_run_leaves_no_process_variable_or_changed_command_line(tracker, monkeypatch):
    monkeypatch.delenv("WANDB_ERROR_REPORTING", raising=False)
    variables = dict(os.environ)
    with tracker("logger.wandb.mode=offline"):
        assert os.environ["WANDB_ERROR_REPORTING"] == "false" and KEY not in str(sys.argv)
    assert dict(os.environ) == variables and KEY in str(sys.argv) and not wandb_cores()


def test_a_bad_setting_is_no_outage(tracker, monkeypatch):
    monkeypatch.setattr(wandb_sink, "_REFUSAL_SECONDS", 300)
    with pytest.raises(UserError, match=r"(?s)wandb did not start.*init_timeut"):
        tracker("logger.wandb.settings.init_timeut=3")
