"""The real model. Set QUICK_START_MODEL to its folder on a machine that cannot reach the hub."""

import os
import sys

import pytest
import torch

from tests.functional.command import ROOT, WITHHOLDING_SYNCS, metrics, run

pytestmark = pytest.mark.slow
MODEL = [f"policy.model_name={it}" for it in [os.environ.get("QUICK_START_MODEL")] if it]


@pytest.mark.parametrize("seed", [None, 1, 2])
def test_the_quick_start_learns(tmp_path, seed):
    overrides = MODEL + ([] if seed is None else [f"grpo.seed={seed}"])
    run(sys.executable, ROOT / "examples/run_grpo.py", *overrides, cwd=tmp_path)
    start, *steps = metrics(tmp_path).values()
    assert start["validation/accuracy"] < 0.6 and steps[-1]["validation/accuracy"] >= 0.8
    limit = 1.1 if torch.cuda.is_available() else 1.01
    assert max(step["train/token_mult_prob_error"] for step in steps) < limit


def test_the_quick_start_stops_when_the_sync_is_withheld(tmp_path):
    done = run(*WITHHOLDING_SYNCS, 1, "grpo", *MODEL, cwd=tmp_path, status=1)
    assert "past grpo.max_gen_kl_error" in done.stderr
