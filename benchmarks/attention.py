"""This benchmark times torch's flash attention and FlashAttention-4, forward and backward.

uv run python -m benchmarks.attention

It needs a Hopper GPU. The times include gathering a shared prompt's keys.
"""

import math
import statistics
import time
from unittest.mock import patch

import torch

from nemo_rl.batch.packing import pack
from nemo_rl.kernels import flash_hopper
from nemo_rl.kernels.attention import Segments, packed_attention

# Each has its query heads, its key heads, the size of a head, and any window.
LAYERS = {
    "Gemma3-1B, local": (4, 1, 256, 512),
    "Gemma3-1B, global": (4, 1, 256, None),
    "Qwen3.5-35B-A3B": (16, 2, 256, None),
    "Nemotron-3-Nano": (32, 2, 128, None),
}
# Each has its samples, the tokens of the prompt that they share, and the further tokens of each.
ROWS = ((32, 0, 512), (8, 0, 2048), (1, 0, 16_384), (16, 4096, 256))
WARM_UP, TIMED = 3, 10


def segments_of(count: int, shared: int, own: int) -> Segments:
    prompt = torch.arange(shared)
    samples = [torch.cat([prompt, torch.full((own,), shared + number)]) for number in range(count)]
    masks = [torch.arange(shared + own) >= shared] * count
    return pack(samples, masks, torch.device("cuda")).segments


def milliseconds(layer: str, segments: Segments) -> list[float]:
    heads, key_heads, head_dim, window = LAYERS[layer]
    tokens = sum(segments.query_lengths)
    states = [
        torch.randn(tokens, count, head_dim, device="cuda").bfloat16().requires_grad_()
        for count in (heads, key_heads, key_heads)
    ]
    times = []
    for _ in range(WARM_UP + TIMED):
        start = time.perf_counter()
        output = packed_attention(*states, segments, head_dim**-0.5, window)
        torch.autograd.grad(output, states, states[0])
        torch.cuda.synchronize()
        times.append(1000 * (time.perf_counter() - start))
    return times[WARM_UP:]


def main() -> None:
    print(torch.cuda.get_device_name())
    for layer in LAYERS:
        for row in ROWS:
            results = []
            for kernel, min_keys in (("torch", math.inf), ("FlashAttention-4", 0)):
                with patch.object(flash_hopper, "MIN_KEYS", min_keys):
                    times = milliseconds(layer, segments_of(*row))
                spread = f"{min(times):.2f} to {max(times):.2f}"
                results.append(f"{kernel} {statistics.median(times):.2f} ms ({spread})")
            print(f"{layer}, {row[0]} x ({row[1]} + {row[2]}): {', '.join(results)}", flush=True)


if __name__ == "__main__":
    main()
