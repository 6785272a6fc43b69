"""These tests solve the quick start with a user's own code, on its real model and with vLLM."""

import sys
from statistics import fmean

import pytest

from tests.functional.command import ROOT, metrics, run
from tests.functional.jobs import QUICK_START_MODEL
from tests.functional.launching import cli

pytestmark = pytest.mark.slow


def assert_solved(folder):
    steps = [line for line in metrics(folder).values() if "train/reward" in line]
    first, last = (fmean(it["train/reward"] for it in part) for part in (steps[:3], steps[-5:]))
    print(f"reward {first:.2f} to {last:.2f}")
    assert first < 0.6 and last >= 0.8
    assert max(step["train/token_mult_prob_error"] for step in steps) < 1.1


def test_a_script_with_its_own_loop_solves_it(tmp_path):
    run(sys.executable, ROOT / "examples/own_loop.py", *QUICK_START_MODEL, cwd=tmp_path)
    assert_solved(tmp_path)


def test_muon_solves_it_with_a_loss_and_advantages_from_a_file(tmp_path):
    own = ROOT / "examples/own_loss.py"
    cli(
        "grpo",
        *QUICK_START_MODEL,
        f"loss_fn.path={own}:soft_clip",
        f"grpo.adv_estimator.path={own}:scaled_by_step",
        "policy.optimizer={name: muon, kwargs: {lr: 5.0e-5}}",
        "checkpointing.enabled=false",
        cwd=tmp_path,
    )
    assert_solved(tmp_path)
