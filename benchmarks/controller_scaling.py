"""This benchmark measures the controller's CPU time and memory as a GRPO step grows.

uv run python -m benchmarks.controller_scaling [--samples N ...] [--new-tokens N]

It uses a tiny model, and needs no GPU.
"""

import argparse
import subprocess
import sys
import tempfile
from itertools import pairwise
from pathlib import Path
from statistics import median

import psutil

from fixtures import tiny

SIZES = (512, 1280, 2560, 5120)
GROUP = 16
NEW_TOKENS = 64
STEPS = 5


def measure(folder: Path, samples: int, new_tokens: int) -> tuple[list[float], float]:
    """Return the CPU seconds of each step but the first, and the most resident MiB after a step."""
    config = tiny.write_config(folder, folder / "model")
    prompts = max(*SIZES, samples) // GROUP
    rows = [{"input": f"say {number}", "output": "-"} for number in range(prompts)]
    tiny.write_rows(folder / "train.jsonl", rows)
    overrides = [
        f"grpo={{num_prompts_per_step: {samples // GROUP}, num_generations_per_prompt: {GROUP}}}",
        # The run takes one more step, so that the process is still there to be read.
        f"grpo.max_num_steps={STEPS + 1}",
        f"policy={{train_global_batch_size: {samples}, max_total_sequence_length: 96}}",
        f"policy.generation={{max_new_tokens: {new_tokens}, stop_token_ids: []}}",
        "policy.train_micro_batch_size=64",
        "policy.optimizer.kwargs.lr=0",
        "checkpointing.enabled=false",
    ]
    command = [sys.executable, "-m", "nemo_rl", "grpo", "--config", str(config), *overrides]
    clock, resident = [], []
    with psutil.Popen(command, stdout=subprocess.PIPE, text=True) as controller:
        for line in controller.stdout:
            if line.startswith("step") and len(clock) < STEPS:
                clock.append(sum(controller.cpu_times()[:2]))
                resident.append(controller.memory_info().rss / 2**20)
    if controller.returncode:
        sys.exit(f"the run of {samples} samples failed")
    return [after - before for before, after in pairwise(clock)], max(resident)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, nargs="+", default=SIZES)
    parser.add_argument("--new-tokens", type=int, default=NEW_TOKENS)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        tiny.save_model(Path(scratch, "model"), num_hidden_layers=1)
        for size in arguments.samples:
            seconds, memory = measure(Path(scratch), size, arguments.new_tokens)
            print(
                f"{size} samples: {median(seconds):.2f} CPU s a step ({min(seconds):.2f} to "
                f"{max(seconds):.2f}), {memory:.0f} MiB",
                flush=True,
            )
