"""The commands train with Muon, and resume exactly."""

import pytest

from tests.functional.command import metrics
from tests.functional.jobs import write_sft_config
from tests.functional.launching import IN_PROCESS, TWO_WORKERS, grpo, sft

MUON = "policy.optimizer.name=muon"


def test_sft_learns_and_resumes_bit_for_bit(tmp_path, model_folder):
    config = write_sft_config(tmp_path, model_folder)
    sft(config, IN_PROCESS, MUON, "checkpointing.enabled=false")
    sft(config, IN_PROCESS, MUON, "sft.max_num_steps=3")
    sft(config, IN_PROCESS, MUON)
    unbroken, resumed = metrics(tmp_path, 1), metrics(tmp_path, 3)
    assert unbroken[6]["train/loss"] < 0.8 * unbroken[1]["train/loss"]
    assert list(resumed) == [4, 5, 6]
    assert all(resumed[step]["train/loss"] == unbroken[step]["train/loss"] for step in resumed)


@pytest.mark.slow
def test_grpo_learns_under_tp(config_file, tmp_path):
    layout = TWO_WORKERS, "policy.dtensor_cfg.tensor_parallel_size=2"
    grpo(config_file, MUON, *layout, "grpo.max_num_steps=10", "policy.train_global_batch_size=8")
    log = metrics(tmp_path)
    assert log[1]["train/reward"] < 0.4 and log[10]["train/reward"] > 0.7
