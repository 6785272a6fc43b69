"""This module replaces FSDP's all-gather with one that sends FP8 layers' weights as MXFP8.

MXFP8 gives one scale to each 32 consecutive values. Those lie within one matrix row of one shard,
so no rank needs another's scale. The weights arrive in the compute dtype again, for any kernel to
use.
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
    """Make FSDP all-gather the matrices of `layers` in FP8. `model` must already be sharded.

    A matrix is still sent unquantized if the length of its rows, after any split by TP, is not a
    multiple of 32. If FSDP keeps a unit in a single shard, it does no all-gather, so the unit's
    weights are not quantized.
    """
    for unit in model.modules():
        weights = fsdp_params(unit)
        in_fp8 = [
            weight._module_info.module in layers and _has_whole_blocks(weight) for weight in weights
        ]
        if any(in_fp8):
            unit.set_custom_all_gather(_Fp8AllGather(weights, in_fp8))  # type: ignore[operator]


def _has_whole_blocks(weight: Any) -> bool:
    is_bias = weight._module_info.param_name.endswith("bias")  # Experts' have two dimensions.
    is_matrix = len(weight.sharded_size) > 1 and not is_bias
    return is_matrix and weight.sharded_size[-1] % mxfp8.BLOCK == 0


class _Fp8AllGather:
    """This quantizes one unit's shards, all-gathers them, and dequantizes the result.

    FSDP calls it on its all-gather stream, so both conversions overlap the previous block's work.
    """

    def __init__(self, weights: list[Any], in_fp8: list[bool]) -> None:
        self._weights = weights
        self._in_fp8 = in_fp8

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
        for shard, dtype, in_fp8 in zip(shards, dtypes, self._in_fp8, strict=True):
            parts += _quantize(shard.view(dtype).view(-1, mxfp8.BLOCK)) if in_fp8 else [shard]
        sent = torch.cat([part.flatten() for part in parts])
        received = sent.new_empty(group.size(), len(sent))
        dist.all_gather_single(received.view(-1), sent, group=group)

        arrived = iter(received.split([part.numel() for part in parts], dim=1))
        outputs = output_tensor.view(torch.uint8).view(group.size(), -1).split(sizes, dim=1)
        for output, dtype, in_fp8 in zip(outputs, dtypes, self._in_fp8, strict=True):
            if in_fp8:
                blocks = next(arrived).reshape(-1, mxfp8.BLOCK), next(arrived).reshape(-1, 1)
                output.view(dtype).copy_(_dequantize(*blocks, dtype).view(group.size(), -1))
            else:
                output.copy_(next(arrived))


_quantize = compile_on_cuda(mxfp8.quantize)
_dequantize = compile_on_cuda(mxfp8.dequantize)
