"""GRPO with real vLLM, colocated, on random weights at the real models' layer shapes."""

import pytest

from tests import real_shapes, tiny
from tests.functional.command import WITHHOLDING_SYNCS, grpo, metrics

SYNCS = 8
REWARD = """def even(prompt, response, answer):
    numbers = [int(word) for word in response.split()]
    return sum(number % 2 == 0 for number in numbers) / max(len(numbers), 1)
"""


def run_until_a_sync_is_withheld(folder, *overrides):
    config = tiny.write_config(folder, folder / "model")
    (folder / "reward.py").write_text(REWARD)
    prompts = (" ".join(map(str, range(first, 3 * first))) for first in range(10, 42))
    tiny.write_rows(folder / "train.jsonl", [{"input": it, "output": "-"} for it in prompts])
    return grpo(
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


@pytest.mark.slow
@pytest.mark.parametrize("shape", ["GEMMA3_1B", "QWEN3_5_SLICE", "NEMOTRON_SLICE"])
def test_the_generator_follows_the_trainer_until_a_sync_is_withheld(tmp_path, shape):
    real_shapes.save_random_model(tmp_path / "model", getattr(real_shapes, shape))
    done = run_until_a_sync_is_withheld(tmp_path)
    log = metrics(tmp_path)
    errors = [log[step]["train/gen_kl_error"] for step in range(1, SYNCS + 1)]
    assert max(errors) < min(0.02, 2 * errors[0])
    # A generator that had kept its first weights would be this far off.
    assert log[SYNCS]["train/kl_penalty"] > 0.04
    # An engine that stays awake falls behind by one update a step, and passes the limit later.
    assert log[SYNCS + 1]["train/gen_kl_error"] > max(errors)
    assert "past grpo.max_gen_kl_error" in done.stderr
    assert "torch reference" not in done.stderr
