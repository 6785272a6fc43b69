"""An SFT run with no Ray: the real inputs, trainer and checkpoints, in this process."""

import os
import socket
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
import yaml

from fixtures import tiny
from nemo_rl.algorithms.sft import read_examples
from nemo_rl.checkpoint.store import CheckpointStore
from nemo_rl.config.load import load_config
from nemo_rl.data.sft import to_batch
from nemo_rl.losses.cross_entropy import cross_entropy_loss
from nemo_rl.policy.trainer import Trainer
from nemo_rl.run.preflight import read_inputs
from nemo_rl.run.train_state import TrainState
from nemo_rl.sampling import Sampling
from nemo_rl.tracking.timer import Timer
from tests.distributed.ranks import own_micro_batches, whole_state
from tests.oracle import random_batch

PROBE = random_batch(2, 2)


def train(folder, model, *overrides):
    """Train for two small steps, into `folder`/step_2.

    Returns the weights at the start and at the end, and the log-probabilities of `PROBE`.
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
        "cluster": {"device": "cpu"},
    }
    (folder / "sft.yaml").write_text(yaml.safe_dump(config))
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME=socket.if_indextoname(1)):
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        try:
            return _train(folder / "sft.yaml", overrides)
        finally:
            dist.destroy_process_group()


def _train(config_file, overrides):
    inputs = read_inputs(load_config(config_file, overrides), "cpu", read_examples)
    progress = TrainState(inputs, CheckpointStore(inputs.config.checkpointing), 0)
    trainer = Trainer(inputs.config.policy, inputs.base_model, torch.device("cpu"))
    if progress.checkpoint:
        trainer.resume(progress.checkpoint / "policy", progress.step)
    first, sent = whole_state(trainer), dict(trainer.weights())
    sent = {name: tensor.clone() for name, tensor in sent.items()}
    policy = SimpleNamespace(save=trainer.save, tokens_that_fit=None)
    for _ in progress.steps():
        batch = to_batch(progress.rows.draw())
        update = trainer.update(own_micro_batches(trainer, batch), Sampling(), cross_entropy_loss)
        with progress.saving(policy, {"train/loss": update.loss}, Timer()):
            pass
    last = {name: tensor for name, tensor in whole_state(trainer).items() if "/" not in name}
    logprobs = trainer.logprobs([PROBE], Sampling()).sampled
    return SimpleNamespace(first=first, first_sent=sent, last=last, logprobs=logprobs)
