"""GRPO with real vLLM, colocated, on random weights at the real models' layer shapes."""

import pytest

from tests import real_shapes, tiny
from tests.functional.command import WITHHOLDING_SYNCS, grpo, metrics

SYNCS = 8
REWARD = """def even(prompt, response, answer):
    numbers = [int(word) for word in response.split()]
    return sum(number % 2 == 0 for number in numbers) / max(len(numbers), 1)
"""


def run_until_a_sync_is_withheld(folder, shape, *overrides):
    """Checks the steps that had a sync. Returns the process, and each step's gen_kl_error."""
    real_shapes.save_random_model(folder / "model", getattr(real_shapes, shape))
    config = tiny.write_config(folder, folder / "model")
    (folder / "reward.py").write_text(REWARD)
    prompts = (" ".join(map(str, range(first, 3 * first))) for first in range(10, 42))
    tiny.write_rows(folder / "train.jsonl", [{"input": it, "output": "-"} for it in prompts])
    done = grpo(
        config,
        f"grpo.max_num_steps={SYNCS + 8}",
        "grpo={num_prompts_per_step: 8, num_generations_per_prompt: 8}",
        "grpo.max_gen_kl_error=0.02",
        f"env.python.reward={folder}/reward.py:even",
        "policy={train_global_batch_size: 64, max_total_sequence_length: 256, precision: bfloat16}",
        "policy.sequence_packing={train_mb_tokens: 4096, logprob_mb_tokens: 4096}",
        "policy.optimizer.kwargs.lr=3e-5",
        "policy.generation={backend: vllm, max_new_tokens: 96}",
        "policy.generation.vllm_cfg.gpu_memory_utilization=0.1",
        "policy.generation.vllm_kwargs={kv_cache_memory_bytes: 3000000000, max_num_seqs: 64}",
        "checkpointing.enabled=false",
        "cluster.device=cuda",
        *overrides,
        command=(*WITHHOLDING_SYNCS, SYNCS),
        status=1,
    )
    log = metrics(folder)
    errors = [step["train/gen_kl_error"] for step in log.values()]
    assert max(errors[:SYNCS]) < min(0.02, 2 * errors[0])
    # A generator that had kept its first weights would be this far off.
    assert log[SYNCS]["train/kl_penalty"] > 0.04
    assert "past grpo.max_gen_kl_error" in done.stderr
    assert "torch reference" not in done.stderr
    return done, errors


@pytest.mark.slow
@pytest.mark.parametrize("shape", ["GEMMA3_1B", "QWEN3_5_SLICE", "NEMOTRON_SLICE"])
def test_the_generator_follows_the_trainer_until_a_sync_is_withheld(tmp_path, shape):
    done, errors = run_until_a_sync_is_withheld(tmp_path, shape)
    # An engine that stays awake falls behind by one update a step, and passes the limit later.
    assert "stay awake" in done.stderr
    assert errors[SYNCS] > max(errors[:SYNCS])


@pytest.mark.slow
def test_a_generator_that_sleeps_gets_its_weights_back_from_each_sync(tmp_path):
    """S1, S2, S3."""
    sleeping = "policy.generation.colocated.always_sleep=true"
    done, _ = run_until_a_sync_is_withheld(tmp_path, "NEMOTRON_SLICE", sleeping)
    assert f"stopped at step {SYNCS + 1}" in done.stderr
