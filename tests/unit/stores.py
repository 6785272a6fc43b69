"""Checkpoint stores whose steps hold only their training info."""

from nemo_rl.checkpoint.store import CheckpointStore, TrainingInfo, write_training_info
from nemo_rl.config.common_sections import CheckpointingConfig


def open_store(folder, **settings):
    return CheckpointStore(CheckpointingConfig(checkpoint_dir=folder, **settings))


def stage_step(store, step, value=None, metric="validation/accuracy"):
    metrics = {} if value is None else {metric: value}
    position = {"step": step, "epoch": 0, "prompts_drawn": 0}
    info = TrainingInfo(
        **position, model_fingerprint="", data_fingerprint="", tokens_that_fit=None, metrics=metrics
    )
    write_training_info(store.staging_dir(step), info)
