"""Proof that a sync replaced every weight: fill them with NaN before it, and find none after."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn


def poison(model: nn.Module) -> None:
    torch._foreach_mul_([*_floating(model).values()], torch.nan)


@contextmanager
def poisoned_allocations() -> Iterator[None]:
    """Make `torch.empty` give NaN, for a loader that builds a layer anew from its parts."""
    was_on = torch.are_deterministic_algorithms_enabled()
    only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(was_on, warn_only=only_warned)


def still_poisoned(model: nn.Module) -> list[str]:
    weights = _floating(model)
    poisoned = torch.stack(torch._foreach_norm([*weights.values()])).isnan().tolist()
    return [name for name, bad in zip(weights, poisoned, strict=True) if bad]


def checksums(model: nn.Module) -> dict[str, int]:
    return {name: _checksum(it) for name, it in model.state_dict().items() if it.numel()}


def _checksum(tensor: torch.Tensor) -> int:
    values = tensor.flatten().cpu()
    if values.is_floating_point():
        values = values.float() + 0  # This turns -0 into 0, as merging an adapter does.
    return zlib.crc32(values.numpy().data)


def _floating(model: nn.Module) -> dict[str, torch.Tensor]:
    return {
        name: parameter.data
        for name, parameter in model.named_parameters()
        if parameter.is_floating_point() and parameter.itemsize > 1 and parameter.numel()
    }
