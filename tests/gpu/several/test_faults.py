"""These tests kill and stall ranks whose peers are inside NCCL, and the run must recover."""

import re

import pytest

from fixtures import tiny
from tests.functional.command import metrics
from tests.functional.faulty_jobs import Job
from tests.functional.jobs import write_sft_config
from tests.functional.launching import IN_PROCESS, sft
from tests.gpu.several.setups import (
    DRY_RUN,
    EAGER,
    EAGER_TRAINER,
    TWO_WIDE,
    cluster_of,
    grpo_on,
    save_model,
)

pytestmark = pytest.mark.slow

SAVING = "checkpointing={checkpoint_dir: results, save_period: 2}"


def test_a_killed_rank_and_a_hung_collective_are_named_and_change_no_loss(tmp_path, model_folder):
    config = write_sft_config(tmp_path, model_folder)
    sft(config, IN_PROCESS, "checkpointing.enabled=false")  # This is one rank, on the CPU.
    job = Job("sft", config, *cluster_of(2), EAGER_TRAINER, SAVING, "cluster.max_restarts=2")
    done = job("3 kill policy 1; 5 stall policy 1")

    assert "policy 1 died" in done.stderr and "Restart 2 of 2" in done.stderr
    assert "policy 1: in wait_for_ever" in done.stderr
    backend = "gloo" if DRY_RUN else "nccl"
    waiting = rf"policy 0: waiting in {backend}:\w*gather\w* #\d+ of ranks 0-1, without rank 1"
    assert re.search(waiting, done.stderr)
    expected, actual = (
        [metrics(tmp_path, experiment)[step]["train/loss"] for step in range(1, 7)]
        for experiment in (1, 2)
    )
    assert actual == pytest.approx(expected, rel=1e-3)


def test_a_killed_engine_takes_its_workers_with_it_and_is_replaced(tmp_path):
    config = tiny.write_config(tmp_path, save_model(tmp_path, "llama"))
    job = Job("grpo", config, *grpo_on(2), TWO_WIDE, EAGER, EAGER_TRAINER, SAVING)
    done = job("3 kill generator 0", "grpo.max_num_steps=4", "cluster.max_restarts=1")
    assert "generator 0 died" in done.stderr and f"from {job.checkpoint(2)}" in done.stderr
    log = metrics(tmp_path)
    assert list(log) == [1, 2, 3, 4]
    assert max(line["train/token_mult_prob_error"] for line in log.values()) < 1.05
