"""Checkpoint stores whose steps hold only their training info."""

from concurrent.futures import Future

from nemo_rl.checkpoint.store import CheckpointStore, TrainingInfo, write_training_info
from nemo_rl.cluster.actors import Pending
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


class WeightlessPolicy:
    """This stands in for a policy in a save. If it is `slow`, the test ends its `writes`."""

    tokens_that_fit = None

    def __init__(self, slow=False):
        self._slow = slow
        self.writes = []

    def save_in_background(self, folder, with_optimizer):
        assert all(write.done() for write in self.writes), "a copy is still being written"
        folder.mkdir()
        self.writes.append(Future())
        if not self._slow:
            self.writes[-1].set_result(None)
        return [Pending(self.writes[-1], "policy 0", "save_host_copy")]
