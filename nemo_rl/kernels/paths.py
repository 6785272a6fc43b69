"""Which implementation of each hot operation runs."""

import torch

_FAST = {
    "attention": "varlen flash attention",
    "convolution": "fla",
    "Gated DeltaNet": "fla",
    "Mamba2": "compiled chunked scan",
    "experts": "grouped matmul",
}


def is_fast(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cuda" and dtype == torch.bfloat16


def describe(operations: set[str], device: torch.device, dtype: torch.dtype) -> str:
    fast = is_fast(device, dtype)
    chosen = ", ".join(
        f"{operation}: {path if fast else 'torch reference'}"
        for operation, path in _FAST.items()
        if operation in operations
    )
    if fast and "convolution" in operations:
        return f"{chosen}. On a new machine, the first step compiles and tunes these for minutes."
    return chosen
