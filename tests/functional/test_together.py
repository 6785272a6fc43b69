"""These tests turn on all the optional parts of GRPO at once."""

from statistics import fmean

import pytest

from tests.functional.command import metrics
from tests.functional.jobs import overlapping, write_image_prompts
from tests.functional.launching import IN_PROCESS, doctor, grpo

STEPS = 16
LORA = "policy.dtensor_cfg.lora_cfg.enabled=true"
ENVIRONMENT = """from nemo_rl.environments import Observation

class Digits:
    def __init__(self, prompt, answer): pass
    def step(self, reply): return Observation("again", sum(map(str.isdigit, reply)) / 8)
"""


@pytest.mark.slow
def test_reward_rises_across_a_resume_with_every_part_on(tmp_path):
    (tmp_path / "digits.py").write_text(ENVIRONMENT)
    settings = (
        *write_image_prompts(tmp_path, "qwen3_5_moe"),
        *overlapping(1, in_flight=True),
        LORA,
        "cluster.gpus_per_node=3",
        "policy.dtensor_cfg={context_parallel_size: 2, expert_parallel_size: 2}",
        "policy={router_replay: {enabled: true}, generation: {temperature: 0.4}}",
        "policy={train_global_batch_size: 16, max_total_sequence_length: 96}",
        "policy.optimizer.kwargs.lr=4e-3",
        "env={_override_: true, digits: {class_path: 'digits.py:Digits', num_workers: 1}}",
        "data.default.env_name=digits",
        "grpo={max_rollout_turns: 2, num_generations_per_prompt: 8}",
        "grpo={use_dynamic_sampling: true, batch_multiplier: 2}",
        "loss_fn={sequence_level_importance_ratios: true, token_level_loss: false}",
        "loss_fn={truncated_importance_sampling_ratio: 2, reference_policy_kl_penalty: 0.001}",
        "loss_fn.truncated_importance_sampling_ratio_min=0.5",
    )
    for steps in (STEPS // 2, STEPS):
        grpo(*settings, f"grpo.max_num_steps={steps}", mismatch="routing")
    log = metrics(tmp_path, 1) | metrics(tmp_path, 2)
    rewards = [line["train/reward"] for line in log.values()]
    assert list(metrics(tmp_path, 2)) == [*range(STEPS // 2 + 1, STEPS + 1)]
    assert rewards[0] < 0.4 and fmean(rewards[-3:]) > 0.6
    assert max(line["train/max_trajectory_age"] for line in log.values()) == 1
    assert all(line["train/avg_turns_per_sample"] == 2 for line in log.values())
    assert all(line["train/gen_kl_error"] < 1e-8 for line in log.values())


def test_the_doctor_examines_adapters_and_images(tmp_path):
    done = doctor(*write_image_prompts(tmp_path, "gemma3"), LORA, IN_PROCESS)
    assert "Cause: rounding" in done.stdout and "adapters start at zero" in done.stdout
