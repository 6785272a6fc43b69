"""This module decides when the fast kernels, compilation and CUDA graphs can be used."""

import os
from collections.abc import Callable, Mapping
from functools import cache, wraps
from typing import ParamSpec, TypeVar

import torch

from nemo_rl.kernels.compiling import compiled

P = ParamSpec("P")
R = TypeVar("R")

_FAST = {
    "attention": "varlen flash attention",
    "convolution": "Triton",
    "Gated DeltaNet": "fla",
    "Mamba2": "Triton",
    "experts": "grouped matmul",
}


def has_fast_kernels(device: torch.device, dtype: torch.dtype) -> bool:
    """Return whether the fast kernels replace the plain torch code: only in bfloat16 on a GPU."""
    return device.type == "cuda" and dtype == torch.bfloat16


@cache
def is_hopper(device: torch.device) -> bool:
    """Return whether `device` is a GPU such as the H100, for which some kernels are written."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9


def compiles(device: torch.device) -> bool:
    """Return whether `compile_on_cuda` compiles functions for `device`."""
    return device.type == "cuda"


def captures_graphs(device: torch.device) -> bool:
    """Return whether CUDA graphs can be captured on `device`."""
    return device.type == "cuda"


def captures_grouped_matmuls(device: torch.device) -> bool:
    """Return whether a CUDA graph can hold torch's grouped matmul.

    Before Hopper, torch 2.14 reads the sizes of the groups on the host. Later GPUs are untried.
    """
    return is_hopper(device)


def compiles_blocks(device: torch.device, dtype: torch.dtype) -> bool:
    """Return whether the model's blocks are compiled.

    Blocks are compiled wherever the fast kernels run, unless the user has turned torch.compile off,
    such as with `TORCHDYNAMO_DISABLE=1`.
    """
    off = torch._dynamo.config.disable or os.environ.get("TORCHDYNAMO_DISABLE") == "1"
    return has_fast_kernels(device, dtype) and not off


def compile_on_cuda(function: Callable[P, R]) -> Callable[P, R]:
    """Wrap `function` so that it runs compiled when its first argument is on a GPU.

    That argument must be a tensor. On a CPU, or if torch.compile is turned off, `function` runs as
    it is. The first dimension of every tensor argument is dynamic, as `compiled` describes.
    """
    fast = cache(lambda: compiled(function))

    @wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        assert isinstance(args[0], torch.Tensor)
        return (fast() if compiles(args[0].device) else function)(*args, **kwargs)

    return run


def describe(
    operations: set[str], device: torch.device, dtype: torch.dtype, others: Mapping[str, str] = {}
) -> str:
    """Return a line for the log that names the implementation of each of `operations`.

    An operation that is not in `_FAST` is left out. `others` maps operations to implementations
    that the user chose. Every entry of `others` is listed, and replaces that operation's default
    implementation in the line. Where the fast kernels run, the line also warns that the first step
    is slow.
    """
    fast = has_fast_kernels(device, dtype)
    defaults = {
        operation: fast_path if fast else "torch reference"
        for operation, fast_path in _FAST.items()
        if operation in operations
    }
    chosen = ", ".join(f"{operation}: {path}" for operation, path in {**defaults, **others}.items())
    if fast:
        return f"{chosen}. On a new machine, the first step compiles and tunes for minutes."
    return chosen
