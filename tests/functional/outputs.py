"""These helpers read a run's samples and checkpoints, so that two runs can be compared."""

import numpy as np
import pytest
import torch
from torch.distributed.checkpoint import FileSystemReader

from nemo_rl.checkpoint.dcp import read_weights
from tests.functional.command import metrics, read_lines


def samples(folder, step, experiment=1):
    """Return the training samples that the run in `folder` logged at `step`."""
    return read_lines(folder / f"logs/exp_{experiment:03d}/train_data_step{step}.jsonl")


def assert_each_token_has_both_logprobs(folder, step):
    """In float32, the trainer and the generator agree only if each value is at its own token."""
    logged = samples(folder, step)
    with np.load(folder / f"logs/exp_001/train_tokens_step{step}.npz") as tokens:
        trainer, generator = tokens["trainer_logprobs"], tokens["generator_logprobs"]
        assert tokens["counts"].tolist() == [sample["response_tokens"] for sample in logged]
    assert generator.std() > 0.05 and trainer == pytest.approx(generator, abs=2e-3)
    error = np.expm1(np.abs(trainer - generator).astype(float)).mean()
    assert error == pytest.approx(metrics(folder)[step]["train/token_mult_prob_error"] - 1)


def untimed_lines(folder, experiment=1):
    """Return the lines of `metrics.jsonl`, without the metrics that depend on the clock."""
    timed = ("timing/", "performance/")
    return [
        {name: value for name, value in line.items() if not name.startswith(timed)}
        for line in read_lines(folder / f"logs/exp_{experiment:03d}/metrics.jsonl")
    ]


def saved_tensors(folder):
    """Return all tensors in a checkpoint's `weights` or `optimizer` folder."""
    names = FileSystemReader(folder).read_metadata().state_dict_metadata.keys() - {"group_steps"}
    return read_weights(folder, names)


def assert_same_state(step_folder, other_step_folder, model="policy"):
    """Check that two checkpoints hold the same weights and optimizer state, bit for bit."""
    for part in (f"{model}/weights", f"{model}/optimizer"):
        actual = saved_tensors(step_folder / part)
        torch.testing.assert_close(actual, saved_tensors(other_step_folder / part), rtol=0, atol=0)
