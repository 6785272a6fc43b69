"""This benchmark times Gated DeltaNet's kernels, forward and backward, with Qwen3.5's heads.

uv run python -m benchmarks.delta_rule

The times include whatever each library needs done to its inputs.
"""

import statistics
import time

import torch

from nemo_rl.kernels.compiling import keep_caches
from nemo_rl.kernels.delta_rule import DeltaRule, Library
from nemo_rl.kernels.recurrence import Documents

KEY_HEADS, HEADS, HEAD_DIM = 16, 32, 128
ROWS = ([4096], [16_384], [4096] * 4, [1000] * 16, [250] * 64)
WARM_UP, TIMED = 3, 20


def milliseconds(library: Library, lengths: list[int]) -> list[float]:
    tokens = sum(lengths)
    with torch.device("cuda"):
        states = [
            torch.randn(tokens, n, HEAD_DIM).bfloat16() for n in (KEY_HEADS, KEY_HEADS, HEADS)
        ]
        inputs = [*states, -torch.rand(tokens, HEADS), torch.rand(tokens, HEADS).bfloat16()]
    rule = DeltaRule(*(tensor.requires_grad_() for tensor in inputs), library)
    documents = Documents.of(lengths, torch.device("cuda"))
    times = []
    for _ in range(WARM_UP + TIMED):
        start = time.perf_counter()
        torch.autograd.grad(rule.scan(documents), inputs, rule.value)
        torch.cuda.synchronize()
        times.append(1000 * (time.perf_counter() - start))
    return times[WARM_UP:]


if __name__ == "__main__":
    keep_caches()
    print(torch.cuda.get_device_name())
    for lengths in ROWS:
        for library in ("fla", "cudnn"):
            times = milliseconds(library, lengths)
            print(
                f"{len(lengths)} x {lengths[0]} tokens, {library}: "
                f"{statistics.median(times):.2f} ms ({min(times):.2f} to {max(times):.2f})",
                flush=True,
            )
