"""Router replay through the real command, against a generator whose routers choose otherwise."""

from statistics import fmean

import pytest

from tests import tiny
from tests.functional.command import WITH_MISMATCH, grpo, metrics
from tests.functional.test_async import overlapping
from tests.functional.test_turns import write_environment

STEPS = 16
OTHERWISE = (*WITH_MISMATCH, "routing")


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5_moe", "nemotron_h"])
def test_replay_removes_the_mismatch_and_reward_rises(tmp_path, family):
    config = tiny.write_config(tmp_path, tiny.save_model(tmp_path / "model", family))
    grpo(config, "grpo.max_num_steps=1", "checkpointing.enabled=false", command=OTHERWISE)
    split = "policy.dtensor_cfg={context_parallel_size: 2, expert_parallel_size: 2}"
    settings = ("policy.router_replay.enabled=true", "cluster.gpus_per_node=2", split)
    two_updates = ("policy.train_global_batch_size=8", f"grpo.max_num_steps={STEPS}")
    grpo(config, *settings, *two_updates, command=OTHERWISE)
    log = metrics(tmp_path, 2)
    assert metrics(tmp_path)[1]["train/gen_kl_error"] > 1e-5
    assert max(line["train/gen_kl_error"] for line in log.values()) < 1e-8
    assert log[1]["train/reward"] < 0.4
    assert fmean(log[STEPS - it]["train/reward"] for it in range(4)) > 0.7


@pytest.mark.slow
def test_replay_holds_over_turns_and_interrupted_samples(tmp_path):
    config = tiny.write_config(tmp_path, tiny.save_model(tmp_path / "model", "qwen3_moe"))
    still = ("policy.optimizer.kwargs.lr=0", "grpo.max_num_steps=5")
    features = (*write_environment(tmp_path), *overlapping(2, in_flight=True))
    grpo(config, "policy.router_replay.enabled=true", *features, *still, command=OTHERWISE)
    for line in metrics(tmp_path).values():
        assert max(line["train/gen_kl_error"], line.get("train/stale_kl_error", 0)) < 1e-8
