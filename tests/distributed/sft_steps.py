"""This runs the `sft` command in this process, and notes the trainer's weights on the way."""

from types import SimpleNamespace
from unittest import mock

import yaml

from fixtures import tiny
from nemo_rl.cli import main
from nemo_rl.policy.worker import PolicyWorker
from nemo_rl.sampling import Sampling
from tests.distributed.ranks import whole_state
from tests.distributed.syncing import synced_weights
from tests.oracle import random_batch

PROBE = random_batch(2, 2)


def train(folder, model, *overrides, status=0):
    """Train for two small steps, into `folder`/step_2.

    Return the weights at the start (`first`, and `first_sent` as a sync has them) and at the end
    (`last`), and the trained model's `logprobs` of `PROBE`.
    """
    folder.mkdir(exist_ok=True)
    rows = tiny.write_rows(folder / "rows.jsonl", [{"input": "say 1", "output": "1"}] * 8)
    config = {
        "sft": {"max_num_steps": 2, "val_period": 0, "val_at_start": False},
        "policy": {
            "model_name": str(model),
            "train_global_batch_size": 2,
            "max_total_sequence_length": 32,
            "precision": "float32",
            "optimizer": {"kwargs": {"lr": 2e-5}},
        },
        "data": {"train": {"data_path": str(rows)}},
        "checkpointing": {"checkpoint_dir": str(folder)},
        "logger": {"log_dir": str(folder / "logs")},
        "cluster": {"device": "cpu", "in_process": True},
    }
    (folder / "sft.yaml").write_text(yaml.safe_dump(config))
    seen = SimpleNamespace()

    def update(worker, *arguments, update=PolicyWorker.update):
        if not hasattr(seen, "first"):
            seen.first = whole_state(worker)
            seen.first_sent = synced_weights(worker)
        return update(worker, *arguments)

    def close(worker, close=PolicyWorker.close):
        try:
            seen.last = {
                name: state for name, state in whole_state(worker).items() if "/" not in name
            }
            seen.logprobs = worker.logprobs([PROBE], Sampling()).sampled
        finally:
            close(worker)

    with mock.patch.multiple(PolicyWorker, update=update, close=close):
        assert main(["sft", "--config", str(folder / "sft.yaml"), *overrides]) == status
    return seen
