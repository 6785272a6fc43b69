"""These tests replay the experts of a generator that routes wrongly, or that a sync interrupts."""

from statistics import fmean

import numpy as np
import pytest

from fixtures import tiny
from nemo_rl.data.prompts import Prompt
from tests.functional.command import metrics
from tests.functional.jobs import overlapping, write_two_turn_environment
from tests.functional.launching import IN_PROCESS, grpo
from tests.functional.rig import EAGER, GPU, VLLM, open_rig, prompt, reply, setup

STEPS = 16


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5_moe", "nemotron_h"])
def test_replay_removes_the_mismatch_and_reward_rises(tmp_path, family):
    config = tiny.write_config(tmp_path, tiny.save_model(tmp_path / "model", family))
    grpo(config, "grpo.max_num_steps=1", "checkpointing.enabled=false", mismatch="routing")
    split = "policy.dtensor_cfg={context_parallel_size: 2, expert_parallel_size: 2}"
    settings = ("policy.router_replay.enabled=true", "cluster.gpus_per_node=2", split)
    two_updates = ("policy.train_global_batch_size=8", f"grpo.max_num_steps={STEPS}")
    grpo(config, *settings, *two_updates, mismatch="routing")
    log = metrics(tmp_path, 2)
    assert metrics(tmp_path)[1]["train/gen_kl_error"] > 1e-5
    assert max(line["train/gen_kl_error"] for line in log.values()) < 1e-8
    assert log[1]["train/reward"] < 0.4
    assert fmean(log[STEPS - back]["train/reward"] for back in range(4)) > 0.7


@pytest.mark.slow
def test_replay_holds_over_turns_in_asynchronous_rollouts(tmp_path):
    config = tiny.write_config(tmp_path, tiny.save_model(tmp_path / "model", "qwen3_moe"))
    still = ("policy.optimizer.kwargs.lr=0", "grpo.max_num_steps=5")
    features = (*write_two_turn_environment(tmp_path), *overlapping(2, in_flight=True))
    grpo(config, "policy.router_replay.enabled=true", *features, *still, mismatch="routing")
    for line in metrics(tmp_path).values():
        assert max(line["train/gen_kl_error"], line.get("train/stale_kl_error", 0)) < 1e-8


@pytest.mark.parametrize(
    "case",
    [
        setup("transformers", "qwen3_moe", IN_PROCESS),
        setup("vllm", "qwen3_moe", VLLM, slow=True),
        setup("vllm-nemotron", "nemotron_h", VLLM, slow=True),
        setup("gpu-vllm", "qwen3_moe", VLLM, EAGER, *GPU, gpus=1, slow=True),
    ],
)
def test_an_interrupted_sample_has_each_tokens_own_experts(tmp_path, case):
    """They are compared with those of the whole sample as a prompt, under the same weights."""
    family, overrides = case
    overrides += ("policy={router_replay: {enabled: true}, max_total_sequence_length: 320}",)
    with open_rig(tmp_path, tiny.save_model(tmp_path / "model", family), overrides) as rig:
        rig.roll([prompt(3)])
        interrupted = rig.roll_across_a_sync([prompt(100, seed) for seed in range(4)])
        whole = [
            np.concatenate([rollout.prompt.tokens, reply(rollout).tokens])
            for rollout in interrupted
        ]
        rig.run.policy.version += 1  # The sync empties the prefix cache, which holds experts too.
        again = rig.roll([Prompt(tokens, "", "", "python") for tokens in whole], samples=1)
    agree = [
        (np.sort(reply(first).experts) == np.sort(reply(second).experts[: len(tokens) - 1])).all(-1)
        for first, second, tokens in zip(interrupted, again, whole, strict=True)
    ]
    replies = np.concatenate([matches[100:] for matches in agree])
    print(f"{replies.mean():.3f} of the {replies.size} choices in replies agree")
    assert replies.size > 100 and replies.mean() > 0.9 and np.concatenate(agree).mean() > 0.9
    chosen = np.sort(reply(again[0]).experts)
    assert (chosen[1:] == chosen[:-1]).all(-1).mean() < 0.6, "a shift by a token would not show"
