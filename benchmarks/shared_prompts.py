"""Time a group's passes on one GPU, with its prompt computed once or for each sample.

uv run python -m benchmarks.shared_prompts GEMMA3_1B --prompts 128 2048
"""

import argparse
import statistics
import time

import torch

from benchmarks.training_pass import config_of, group_of_one, our_model
from nemo_rl.models.causal_lm import CausalLM

SAMPLES, RESPONSE, WARM_UP, TIMED = 16, 256, 2, 5


def seconds(model: CausalLM, prompt_length: int) -> list[float]:
    prompt, times = torch.randint(49_000, (prompt_length,)), []
    samples = [torch.cat([prompt, torch.randint(49_000, (RESPONSE,))]) for _ in range(SAMPLES)]
    masks = [torch.arange(prompt_length + RESPONSE) >= prompt_length] * SAMPLES
    for _ in range(WARM_UP + TIMED):
        start = time.perf_counter()
        model(model.pack(samples, masks)).logprobs.sampled.mean().backward()
        model.zero_grad()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return times[WARM_UP:]


def main(options: argparse.Namespace) -> None:
    model = our_model(config_of(options.shape), options.checkpointed)
    ways = {"apart": None, "shared": model.min_shared_prefix}
    for prompt_length in options.prompts:
        for way, shortest in ways.items():
            model.min_shared_prefix = shortest
            times = [1000 * duration for duration in seconds(model, prompt_length)]
            print(
                f"{prompt_length} prompt tokens, {way}: "
                f"{statistics.median(times):.0f} ms ({min(times):.0f} to {max(times):.0f})"
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=["GEMMA3_1B", "QWEN3_5_SLICE", "NEMOTRON_SLICE"])
    parser.add_argument("--prompts", type=int, nargs="+", default=[4096], help="their lengths")
    parser.add_argument("--checkpointed", action="store_true")
    arguments = parser.parse_args()
    with group_of_one():
        main(arguments)
