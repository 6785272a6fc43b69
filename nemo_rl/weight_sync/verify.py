"""This module checks that a sync replaced an engine's weights, and computes their checksums.

The parameters are filled with NaN ("poisoned") before the sync, and none may be NaN after it. This
check does not cover buffers, or integer and FP8 parameters.
"""

import math
import zlib
from collections.abc import Collection

import torch
from torch import nn


def poison(model: nn.Module, names: Collection[str] | None = None) -> None:
    """Fill the model's floating-point parameters with NaN, or only those with these `names`.

    Buffers, and parameters of one byte per value such as FP8 ones, are left as they are.
    """
    weights = _float_parameters(model)
    if chosen := [weights[name] for name in (weights if names is None else names)]:
        torch._foreach_mul_(chosen, torch.nan)


def still_poisoned(model: nn.Module) -> list[str]:
    """Return the names of the parameters that hold a NaN, among those that `poison` fills."""
    return [name for name, norm in norms(model).items() if math.isnan(norm)]


def norms(model: nn.Module, names: Collection[str] | None = None) -> dict[str, float]:
    """Return the norm of each parameter that `poison` would fill, by name."""
    weights = _float_parameters(model)
    chosen = weights.keys() if names is None else names
    values = torch.stack(torch._foreach_norm([weights[name] for name in chosen])).tolist()
    return dict(zip(chosen, values, strict=True))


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
