"""Time a group's passes on one GPU, with its prompt computed once or for each sample.

uv run python -m benchmarks.shared_prompts
"""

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


def main() -> None:
    model = our_model(config_of("GEMMA3_1B"))
    for prompt_length in (128, 2048):
        for shares_prefixes in (False, True):
            model.shares_prefixes = shares_prefixes
            times = [1000 * duration for duration in seconds(model, prompt_length)]
            print(
                f"{prompt_length} prompt tokens, {'shared' if shares_prefixes else 'apart'}: "
                f"{statistics.median(times):.0f} ms ({min(times):.0f} to {max(times):.0f})"
            )


if __name__ == "__main__":
    with group_of_one():
        main()
