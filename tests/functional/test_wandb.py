"""The real wandb client, against a server of our own that can go down."""

import json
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
        sys.modules["wandb"].teardown()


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
    history = [(it["_step"], it["part"]) for it in map(json.loads, server.history)]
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


def test_no_step_is_lost_with_wandbs_own_process(server, tracker, monkeypatch):
    monkeypatch.setattr(wandb_sink, "_REFUSAL_SECONDS", 300)
    with tracker() as run:
        log(run, [1, 2])
        (core,) = (it for it in psutil.Process().children() if it.name() == "wandb-core")
        core.terminate()
        log(run, [3])
    assert [json.loads(line)["_step"] for line in server.history] == [1, 2, 3]


def test_a_bad_setting_is_no_outage(tracker, monkeypatch):
    monkeypatch.setattr(wandb_sink, "_REFUSAL_SECONDS", 300)
    with pytest.raises(UserError, match=r"(?s)wandb did not start.*init_timeut"):
        tracker("logger.wandb.settings.init_timeut=3")
