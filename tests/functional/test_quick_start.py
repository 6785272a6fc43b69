"""These tests run the quick start with its real model, on a GPU if there is one.

On a machine that cannot reach the hub, set QUICK_START_MODEL to the model's folder.
"""

import sys

import pytest
import torch

from tests.functional.command import ROOT, metrics, run
from tests.functional.jobs import QUICK_START_MODEL
from tests.functional.launching import cli

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("seed", [None, 1, 2])
def test_the_quick_start_learns(tmp_path, seed):
    overrides = QUICK_START_MODEL + ([] if seed is None else [f"grpo.seed={seed}"])
    run(sys.executable, ROOT / "examples/run_grpo.py", *overrides, cwd=tmp_path)
    start, *steps = metrics(tmp_path).values()
    assert start["validation/accuracy"] < 0.6 and steps[-1]["validation/accuracy"] >= 0.8
    limit = 1.1 if torch.cuda.is_available() else 1.01
    assert max(step["train/token_mult_prob_error"] for step in steps) < limit


def test_the_quick_start_stops_when_the_sync_is_withheld(tmp_path):
    done = cli("grpo", *QUICK_START_MODEL, mismatch="stale 1", cwd=tmp_path, status=1)
    assert "past grpo.max_gen_kl_error" in done.stderr
