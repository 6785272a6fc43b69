"""This helper writes a GRPO run with vLLM, on random weights at a real model's layer shapes."""

from fixtures import real_shapes, tiny

SHAPES = ["GEMMA3_1B", "QWEN3_5_SLICE", "NEMOTRON_SLICE"]
REWARD = """def even(prompt, response, answer):
    numbers = [int(word) for word in response.split()]
    return sum(number % 2 == 0 for number in numbers) / max(len(numbers), 1)
"""


def write_job(folder, shape):
    """Return the config file, and the overrides that go with it."""
    real_shapes.save_random_model(folder / "model", getattr(real_shapes, shape))
    config = tiny.write_config(folder, folder / "model")
    (folder / "reward.py").write_text(REWARD)
    prompts = (" ".join(map(str, range(first, 3 * first))) for first in range(10, 42))
    rows = [{"input": prompt, "output": "-"} for prompt in prompts]
    tiny.write_rows(folder / "train.jsonl", rows)
    return (
        config,
        f"env.python.reward={folder}/reward.py:even",
        "policy={precision: bfloat16, generation: {backend: vllm}}",
        "checkpointing.enabled=false",
        "cluster.device=cuda",
    )
