"""FSDP's all-gather, with the weights of FP8 layers sent as MXFP8.

A block of 32 lies within one row of one shard, so no rank needs another's scale, and no layout
changes the result. The weights arrive in the compute dtype again, for any kernel to use.
"""

from collections.abc import Sequence, Set
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from nemo_rl.kernels import mxfp8
from nemo_rl.kernels.selection import compile_on_cuda
from nemo_rl.parallel.fsdp import fsdp_params


def gather_in_fp8(model: nn.Module, layers: Set[nn.Module]) -> None:
    """For the matrices of `layers`, in a `model` that has been sharded."""
    for unit in model.modules():
        weights = fsdp_params(unit)
        narrow = [it._module_info.module in layers and _has_whole_blocks(it) for it in weights]
        if any(narrow):
            unit.set_custom_all_gather(_Gather(weights, narrow))  # type: ignore[operator]


def _has_whole_blocks(weight: Any) -> bool:
    return len(weight.sharded_size) > 1 and weight.sharded_size[-1] % mxfp8.BLOCK == 0


class _Gather:
    """FSDP calls it on its all-gather stream, so both conversions overlap the last block's work."""

    def __init__(self, weights: list[Any], narrow: list[bool]) -> None:
        self._weights, self._narrow = weights, narrow

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: Any, async_op: bool = False
    ) -> None:
        # The buffer is split as bytes, since some of a unit's weights may stay in float32.
        dtypes = [weight.param_dtype or weight.orig_dtype for weight in self._weights]
        sizes = [
            weight.padded_sharded_param_size.numel() * dtype.itemsize
            for weight, dtype in zip(self._weights, dtypes, strict=True)
        ]
        parts: list[Tensor] = []
        shards = input_tensor.view(torch.uint8).split(sizes)
        for shard, dtype, narrow in zip(shards, dtypes, self._narrow, strict=True):
            parts += _quantize(shard.view(dtype).view(-1, mxfp8.BLOCK)) if narrow else [shard]
        sent = torch.cat([it.flatten() for it in parts])
        received = sent.new_empty(group.size(), len(sent))
        dist.all_gather_into_tensor(received.view(-1), sent, group=group)

        arrived = iter(received.split([it.numel() for it in parts], dim=1))
        places = output_tensor.view(torch.uint8).view(group.size(), -1).split(sizes, dim=1)
        for place, dtype, narrow in zip(places, dtypes, self._narrow, strict=True):
            if narrow:
                blocks = next(arrived).reshape(-1, mxfp8.BLOCK), next(arrived).reshape(-1, 1)
                place.view(dtype).copy_(_dequantize(*blocks, dtype).view(group.size(), -1))
            else:
                place.copy_(next(arrived))


_quantize, _dequantize = compile_on_cuda(mxfp8.quantize), compile_on_cuda(mxfp8.dequantize)
