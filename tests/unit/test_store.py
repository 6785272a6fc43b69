import json

import pytest

from nemo_rl.checkpoint.store import (
    CheckpointStore,
    TrainingInfo,
    read_training_info,
    write_training_info,
)
from nemo_rl.config.run import CheckpointingConfig
from nemo_rl.errors import UserError


def open_store(folder, **settings):
    return CheckpointStore(CheckpointingConfig(checkpoint_dir=folder, **settings))


def staging_dir(store, step, accuracy=None):
    metrics = {} if accuracy is None else {"validation/accuracy": accuracy}
    position = {"step": step, "epoch": 0, "prompts_drawn": 0}
    info = TrainingInfo(
        **position, model_fingerprint="", data_fingerprint="", tokens_that_fit=None, metrics=metrics
    )
    write_training_info(store.staging_dir(step), info)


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
        staging_dir(store, step, accuracy)
        store.publish(step)
    assert {it.name for it in tmp_path.iterdir()} == {f"step_{it}" for it in (*kept, "notes")}
    assert store.newest() == tmp_path / "step_11"


def test_an_unfinished_save_is_not_resumed_from(tmp_path):
    store = open_store(tmp_path, keep_top_k=1)
    staging_dir(store, 1)
    store.publish(1)
    staging_dir(store, 2)
    with open_store(tmp_path).locked() as again:
        assert again.newest() == tmp_path / "step_1"
        assert not (tmp_path / "tmp_step_2").exists()


def test_two_runs_cannot_share_a_folder(tmp_path):
    with open_store(tmp_path).locked(), pytest.raises(UserError, match="another run"):
        open_store(tmp_path).locked().__enter__()


@pytest.mark.parametrize("stated", [{"format_version": 99}, {"total_steps": 3}])
def test_another_format_is_refused(tmp_path, stated):
    (tmp_path / "training_info.json").write_text(json.dumps(stated))
    with pytest.raises(UserError, match="this release reads 1 to 2"):
        read_training_info(tmp_path)
