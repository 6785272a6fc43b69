"""The store keeps, prunes and locks the right checkpoints."""

import errno
import fcntl
import json
import socket
from unittest.mock import Mock

import pytest

from nemo_rl.checkpoint.store import CheckpointStore, read_training_info
from nemo_rl.config.load import load_config
from nemo_rl.errors import UserError
from tests.unit.stores import open_store, stage_step


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({"keep_top_k": 2}, {2, 9, 11}),
        ({"keep_top_k": 1, "higher_is_better": False}, {1, 11}),
        ({"keep_top_k": 2, "metric_name": None}, {10, 11}),
        ({"keep_top_k": None}, {1, 2, 9, 10, 11}),
    ],
)
def test_the_best_and_the_newest_are_kept(tmp_path, settings, kept):
    store = open_store(tmp_path, **settings)
    (tmp_path / "step_notes").mkdir()
    for step, accuracy in {1: 0.1, 2: 0.9, 9: 0.5, 10: None, 11: 0.2}.items():
        stage_step(store, step, accuracy)
        store.publish(step)
    assert {it.name for it in tmp_path.iterdir()} == {f"step_{it}" for it in (*kept, "notes")}
    assert store.newest() == tmp_path / "step_11"


@pytest.mark.parametrize(
    ("metric", "overrides", "best"),
    [
        ("loss", [], 1),
        ("gen_kl_error", [], 1),
        ("reward", [], 2),
        ("loss", ["checkpointing.higher_is_better=true"], 2),
    ],
)
def test_the_direction_follows_the_metric_unless_it_is_set(tmp_path, metric, overrides, best):
    settings = f"{{checkpoint_dir: {tmp_path}, keep_top_k: 1, metric_name: 'train:{metric}'}}"
    config = load_config("configs/grpo_math_1B.yaml", [f"checkpointing={settings}", *overrides])
    store = CheckpointStore(config.checkpointing)
    for step, value in {1: 0.1, 2: 0.9, 3: 0.5}.items():
        stage_step(store, step, value, f"train/{metric}")
        store.publish(step)
    assert {path.name for path in tmp_path.iterdir()} == {f"step_{best}", "step_3"}


def test_an_unfinished_save_is_not_resumed_from(tmp_path):
    store = open_store(tmp_path, keep_top_k=1)
    stage_step(store, 1)
    store.publish(1)
    stage_step(store, 2)
    with open_store(tmp_path).locked() as again:
        assert again.newest() == tmp_path / "step_1"
        assert not (tmp_path / "tmp_step_2").exists()


def test_two_runs_cannot_share_a_folder(tmp_path):
    with open_store(tmp_path).locked(), pytest.raises(UserError, match="another run"):
        open_store(tmp_path).locked().__enter__()


@pytest.mark.filterwarnings("ignore:flock not supported")
def test_a_lock_that_another_machine_left_behind_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", Mock(side_effect=OSError(errno.ENOSYS, "no flock")))
    lock = tmp_path / ".lock"
    with open_store(tmp_path).locked():
        marker = lock.read_text()
    assert socket.gethostname() in marker
    lock.write_text(marker.replace(socket.gethostname(), "another-machine"))
    with pytest.raises(UserError, match=f"delete {lock}"):
        open_store(tmp_path).locked().__enter__()
    lock.unlink()
    with open_store(tmp_path).locked():
        assert lock.exists()


@pytest.mark.parametrize("stated", [{"format_version": 99}, {"total_steps": 3}])
def test_another_format_is_refused(tmp_path, stated):
    (tmp_path / "training_info.json").write_text(json.dumps(stated))
    with pytest.raises(UserError, match="this release reads 1 to 2"):
        read_training_info(tmp_path)
