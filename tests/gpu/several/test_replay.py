"""This test runs the layout that compiles the most. Pass -s to pytest to follow it as it runs."""

import os
import subprocess
import sys

import pytest

from fixtures import gpu_shapes, tiny
from tests.functional.command import ROOT, metrics
from tests.gpu.several import narrated
from tests.gpu.several.setups import EAGER, TWO_WIDE, grpo_on

LAYOUT = "{context_parallel_size: 2, expert_parallel_size: 2, activation_checkpointing: true}"


@pytest.mark.slow
def test_qwen3_5_replays_a_wide_sleeping_engines_experts_under_cp_ep_and_recomputation(tmp_path):
    config = tiny.write_config(tmp_path, gpu_shapes.save_model(tmp_path / "model", "qwen3_5_moe"))
    overrides = [
        *(*grpo_on(2), TWO_WIDE, EAGER),
        f"policy.dtensor_cfg={LAYOUT}",
        "policy.router_replay.enabled=true",
        "policy.generation.vllm_cfg.precision=bfloat16",
        "grpo.max_num_steps=4",
        "checkpointing.enabled=false",
    ]
    command = [sys.executable, "-m", narrated.__name__, "grpo", "--config", config, *overrides]
    path = os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])
    assert subprocess.call(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": path}) == 0
    log = metrics(tmp_path).values()
    print("seconds by step:", [round(line["timing/train/total_step_time"]) for line in log])
    assert len(log) == 4 and max(line["train/gen_kl_error"] for line in log) < 0.002
