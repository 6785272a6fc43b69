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
    return ", ".join(
        f"{operation}: {fast if is_fast(device, dtype) else 'torch reference'}"
        for operation, fast in _FAST.items()
        if operation in operations
    )
