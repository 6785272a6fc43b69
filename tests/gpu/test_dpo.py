"""This test trains real weights with DPO on one GPU."""

import pytest

from tests.functional.command import metrics
from tests.functional.launching import IN_PROCESS, cli
from tests.gpu.pairs import pair_task

STEPS = 300


@pytest.mark.slow
def test_it_passes_90_percent_of_held_out_pairs(tmp_path):
    schedule = f"dpo={{max_num_steps: {STEPS}, val_period: 50}}", "checkpointing.enabled=false"
    cli("dpo", *pair_task(tmp_path), *schedule, IN_PROCESS, cwd=tmp_path)
    log = metrics(tmp_path)
    assert log[0]["validation/accuracy"] < 0.6 and log[STEPS]["validation/accuracy"] >= 0.9
