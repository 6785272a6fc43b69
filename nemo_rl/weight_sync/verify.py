"""This module checks that a sync replaced an engine's weights, and computes their checksums.

The parameters are filled with NaN ("poisoned") before the sync, and none may be NaN after it. This
check does not cover buffers, or integer and FP8 parameters.
"""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn


def poison(model: nn.Module) -> None:
    """Fill the model's floating-point parameters with NaN.

    Buffers, and parameters of one byte per value such as FP8 ones, are left as they are.
    """
    torch._foreach_mul_([*_float_parameters(model).values()], torch.nan)


@contextmanager
def poisoned_allocations() -> Iterator[None]:
    """Make `torch.empty` fill a floating-point result with NaN, inside the `with` statement.

    This is for a loader that rebuilds a layer from its parts: a part that it does not load stays
    NaN, where `still_poisoned` finds it. It works by turning on torch's deterministic mode, which
    has that side effect.
    """
    was_on = torch.are_deterministic_algorithms_enabled()
    only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(was_on, warn_only=only_warned)


def still_poisoned(model: nn.Module) -> list[str]:
    """Return the names of the parameters that hold a NaN, among those that `poison` fills."""
    weights = _float_parameters(model)
    poisoned = torch.stack(torch._foreach_norm([*weights.values()])).isnan().tolist()
    return [name for name, has_nan in zip(weights, poisoned, strict=True) if has_nan]


def checksums(model: nn.Module) -> dict[str, int]:
    """Return a CRC-32 of each nonempty tensor in the model's state dict, by name.

    Floating-point values are hashed as float32, so the same values in a narrower dtype give the
    same checksum.
    """
    return {
        name: _checksum(tensor) for name, tensor in model.state_dict().items() if tensor.numel()
    }


def _checksum(tensor: torch.Tensor) -> int:
    values = tensor.flatten().cpu()
    if values.is_floating_point():
        values = values.float() + 0  # This turns -0 into 0, as merging an adapter does.
    return zlib.crc32(values.numpy().data)


def _float_parameters(model: nn.Module) -> dict[str, torch.Tensor]:
    return {
        name: parameter.data
        for name, parameter in model.named_parameters()
        if parameter.is_floating_point() and parameter.itemsize > 1 and parameter.numel()
    }
