"""This test runs PPO on the quick start's task, with its real model and colocated vLLM."""

from statistics import fmean

import pytest

from tests.functional.command import metrics
from tests.functional.jobs import QUICK_START_MODEL
from tests.functional.launching import cli


@pytest.mark.slow
def test_ppo_solves_the_quick_start(tmp_path):
    cli("ppo", *QUICK_START_MODEL, "checkpointing.save_optimizer=false", cwd=tmp_path)
    start, *steps = metrics(tmp_path).values()
    assert start["validation/accuracy"] < 0.6 and steps[-1]["validation/accuracy"] >= 0.8
    assert max(step["train/token_mult_prob_error"] for step in steps) < 1.1
    first, last = (fmean(it["train/value_loss"] for it in part) for part in (steps[:3], steps[-5:]))
    assert last < first
