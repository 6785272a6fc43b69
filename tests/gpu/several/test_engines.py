"""These tests sync sharded weights to vLLM at TP 2, both by CUDA IPC and over NCCL."""

from statistics import fmean

import pytest

from fixtures import tiny
from nemo_rl.sampling import Sampling
from tests.functional.command import metrics
from tests.functional.jobs import overlapping
from tests.functional.launching import grpo
from tests.functional.rig import open_rig, prompt, reply
from tests.gpu.several.setups import (
    DRY_RUN,
    EAGER,
    EAGER_TRAINER,
    TWO_WIDE,
    grpo_on,
    no_dry_run,
    save_model,
)

pytestmark = pytest.mark.slow

FP8 = "policy.generation.vllm_cfg.precision=fp8"
TRAINER_EP = "policy.dtensor_cfg.expert_parallel_size=2"
ENGINE_EP = "policy.generation.vllm_cfg.expert_parallel_size=2"
PROMPTS = [prompt(length, seed=length) for length in (3, 9, 20)]


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        pytest.param("llama", (), id="dense-graphs"),
        pytest.param("qwen3_moe", (EAGER, TRAINER_EP), id="experts"),
        pytest.param("qwen3_moe", (EAGER, TRAINER_EP, ENGINE_EP), id="engine-ep"),
        # The trainer shards each expert here, and the engine holds whole ones.
        pytest.param("qwen3_moe", (EAGER, ENGINE_EP, FP8), id="engine-ep-fp8", marks=no_dry_run),
        pytest.param("gemma3_text", (EAGER, FP8), id="dense-fp8", marks=no_dry_run),
        pytest.param("qwen3_moe", (EAGER, TRAINER_EP, FP8), id="experts-fp8", marks=no_dry_run),
    ],
)
def test_greedy_tokens_survive_sleeps_and_syncs_and_follow_an_update(tmp_path, family, settings):
    """Each `roll` wakes the engine, syncs, samples, and puts the engine to sleep again."""
    overrides = (*grpo_on(2), TWO_WIDE, EAGER_TRAINER, "policy.optimizer.kwargs.lr=1e-2", *settings)
    overrides += ("loss_fn.use_importance_sampling_correction=true",)  # FP8 engines need it.
    tolerance = 0.1 if FP8 in settings else 0.02
    with open_rig(tmp_path, save_model(tmp_path, family), overrides) as rig:
        assert rig.run.collector.generator.spec.allocation.sleeps or DRY_RUN
        first, *later = (rig.roll(PROMPTS, Sampling(0), samples=1) for _ in range(4))
        for rollouts in later:
            for before, after in zip(first, rollouts, strict=True):
                assert reply(after).tokens.tolist() == reply(before).tokens.tolist()
                assert reply(after).logprobs == pytest.approx(reply(before).logprobs, abs=0.02)

        sampled = rig.roll(PROMPTS)
        fresh = rig.gaps(sampled).mean()
        rig.train(sampled)
        stale, synced = rig.gaps(sampled).mean(), rig.gaps(rig.roll(PROMPTS)).mean()
        print(f"mean gap {fresh:.4f}, after an update {stale:.4f}, and after its sync {synced:.4f}")
        assert max(fresh, synced) < tolerance < stale / 2


def test_asynchronous_rollouts_learn_with_weights_that_arrive_in_flight(tmp_path):
    """Two ranks train, and an engine of two more GPUs samples meanwhile."""
    grpo(
        tiny.write_config(tmp_path, save_model(tmp_path, "llama")),
        *overlapping(1, in_flight=True),
        *grpo_on(4),
        "policy.generation.colocated.resources.gpus_per_node=2",
        *(TWO_WIDE, EAGER, EAGER_TRAINER),
        "grpo.max_num_steps=24",
        "checkpointing.enabled=false",
    )
    log = list(metrics(tmp_path).values())
    assert log[0]["train/reward"] < 0.4 and fmean(line["train/reward"] for line in log[-6:]) > 0.7
    assert [line["train/max_trajectory_age"] for line in log] == [0, *[1] * 23]
    assert max(line["train/token_mult_prob_error"] for line in log) < 1.05
