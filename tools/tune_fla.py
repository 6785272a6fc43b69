"""Tune fla's Gated DeltaNet kernels on this GPU, and write the winners to fla_configs.json.

uv run python tools/tune_fla.py [--heads KEY_HEADS,VALUE_HEADS ...]

The entries for other GPUs and heads are kept. Run this again after an upgrade of fla or Triton.
"""

import argparse
import json
import time
from collections import defaultdict
from collections.abc import Callable
from unittest.mock import patch

import torch
import triton.testing
from fla.ops import gated_delta_rule  # noqa: F401  This import defines the kernels.

from nemo_rl.kernels import fla_tuning
from nemo_rl.kernels.compiling import keep_caches
from nemo_rl.kernels.delta_rule import DeltaRule
from nemo_rl.kernels.recurrence import Documents

# These are the heads of Qwen3.5-35B-A3B, whole and under TP 2.
HEADS = ("16,32", "8,16")
HEAD_DIM = 128
# One long sample gives the kernels the least to do in parallel, so their configs matter most there.
TOKENS = 16_384


def least_time(kernel: Callable[[], None], **_: object) -> list[float]:
    """Time a config by its fastest run, which another job on the GPU is least likely to disturb."""
    return [triton.testing.do_bench(kernel, warmup=5, rep=30, return_mode="min")]


def run_pass(key_heads: int, value_heads: int) -> None:
    with torch.device("cuda"):
        query, key, value = (
            torch.randn(TOKENS, heads, HEAD_DIM).bfloat16()
            for heads in (key_heads, key_heads, value_heads)
        )
        log_decay, beta = -torch.rand(TOKENS, value_heads), torch.rand(TOKENS, value_heads)
    inputs = [tensor.requires_grad_() for tensor in (query, key, value, log_decay, beta.bfloat16())]
    output = DeltaRule(*inputs).scan(Documents.of([TOKENS], query.device))
    torch.autograd.grad(output, inputs, value)


def winners() -> dict[str, dict[str, str]]:
    configs: dict[str, dict[str, str]] = defaultdict(dict)
    for tuner in fla_tuning.autotuners():
        for key, config in tuner.cache.items():
            # A key has the values of `tuner.keys`, and then the dtypes of the tensors.
            arguments = dict(zip(tuner.keys, key, strict=False))
            configs[tuner.base_fn.__name__][fla_tuning.heads_of(tuner, arguments)] = str(config)
    return configs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--heads", nargs="+", default=HEADS)
    all_heads = parser.parse_args().heads
    keep_caches()
    for tuner in fla_tuning.autotuners():
        tuner.do_bench, tuner.cache_results = least_time, False
    with patch.object(fla_tuning, "shipped_configs", dict):
        for heads in all_heads:
            start = time.perf_counter()
            run_pass(*map(int, heads.split(",")))
            print(f"Tuned {heads} in {time.perf_counter() - start:.0f} s.", flush=True)
    configs = json.loads(fla_tuning.CONFIGS.read_text())
    for kernel, by_heads in winners().items():
        configs.setdefault(fla_tuning.capability(), {}).setdefault(kernel, {}).update(by_heads)
    fla_tuning.CONFIGS.write_text(json.dumps(configs, indent=2, sort_keys=True) + "\n")


if __name__ == "__main__":
    main()
