"""A Megatron recipe trains at its own learning rates, and resumes exactly."""

import pytest

from fixtures import tiny
from tests.functional.command import metrics
from tests.functional.jobs import write_sft_config
from tests.functional.launching import IN_PROCESS, sft
from tests.functional.outputs import assert_same_state

MEGATRON = """policy.megatron_cfg={
  enabled: true, freeze_moe_router: true, moe_router_load_balancing_type: none,
  optimizer: {lr: 4e-3, min_lr: 1e-3},
  scheduler: {lr_warmup_iters: 2, lr_warmup_init: 0, lr_decay_style: linear, lr_decay_iters: 5}}"""


@pytest.mark.slow
def test_sft_follows_the_translated_schedule_across_a_resume(tmp_path):
    folder = tiny.save_model(tmp_path / "model", "qwen3_moe")
    job = (write_sft_config(tmp_path, folder), IN_PROCESS, MEGATRON)
    sft(*job, "checkpointing.checkpoint_dir=unbroken")
    sft(*job, "sft.max_num_steps=3")
    sft(*job)

    rates = [metrics(tmp_path)[step]["train/lr"] for step in range(1, 7)]
    assert rates == pytest.approx([0, 2e-3, 4e-3, 3e-3, 2e-3, 1e-3])
    assert_same_state(tmp_path / "results/sft/step_6", tmp_path / "unbroken/step_6")
