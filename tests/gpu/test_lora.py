"""This test trains LoRA at the real models' layer shapes, and sends vLLM the adapters."""

import pytest

from tests.functional.command import metrics
from tests.functional.launching import grpo
from tests.gpu.jobs import SHAPES, write_job

STEPS = {"GEMMA3_1B": 12, "QWEN3_5_SLICE": 12, "NEMOTRON_SLICE": 32}


@pytest.mark.slow
@pytest.mark.parametrize("shape", SHAPES)
def test_the_generator_follows_the_adapters_away_from_the_reference(tmp_path, shape):
    done = grpo(
        *write_job(tmp_path, shape),
        "policy.dtensor_cfg.lora_cfg.enabled=true",
        f"policy.router_replay.enabled={shape != 'GEMMA3_1B'}",
        f"grpo.max_num_steps={STEPS[shape]}",
        "grpo={num_prompts_per_step: 8, num_generations_per_prompt: 8}",
        "policy={train_global_batch_size: 64, max_total_sequence_length: 256}",
        "policy.sequence_packing={train_mb_tokens: 4096, logprob_mb_tokens: 4096}",
        "policy.optimizer.kwargs.lr=3e-4",
        "policy.generation.max_new_tokens=96",
        "policy.generation.vllm_cfg.gpu_memory_utilization=0.2",
        "policy.generation.vllm_kwargs={kv_cache_memory_bytes: 3000000000, max_num_seqs: 64}",
    )
    log = metrics(tmp_path)
    errors, distances, rewards = (
        [step[f"train/{name}"] for step in log.values()]
        for name in ("gen_kl_error", "kl_penalty", "reward")
    )
    print(errors, distances, rewards, sep="\n")
    assert max(errors) < 0.02
    # The reference routes for itself, so in a mixture of experts it starts some way off.
    moved = distances[-1] - distances[0]
    assert moved > 0.01
    # A generator that had kept its first weights would have fallen as far behind.
    assert errors[-1] < moved / 3
    assert "torch reference" not in done.stderr
