"""MXFP8 on any device, with torchao's quantisation: E4M3 values, and a scale for each 32."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torchao.prototype.mx_formats.mx_tensor import ScaleCalculationMode, to_dtype, to_mx

from nemo_rl.kernels.compiling import graph_break

BLOCK = 32
_ELEMENT = torch.float8_e4m3fn


def quantize(values: Tensor) -> tuple[Tensor, Tensor]:
    """[..., n] to bytes [..., n] and [..., n / 32]. Scales are rounded up, so nothing clips."""
    scales, elements = to_mx(values.contiguous(), _ELEMENT, BLOCK, ScaleCalculationMode.RCEIL)
    return elements.view(torch.uint8), scales.view(torch.uint8)


def dequantize(elements: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    typed = elements.contiguous().view(_ELEMENT), scales.contiguous().view(torch.float8_e8m0fnu)
    values: Tensor = to_dtype(*typed, _ELEMENT, BLOCK, dtype)
    return values


@graph_break
def linear(rows: Tensor, weight: Tensor) -> Tensor:
    """[rows, in] by [out, in], with the operands of all three matmuls rounded as on Blackwell."""
    output: Tensor = _Linear.apply(rows, weight)
    return output


@graph_break
def grouped_linear(rows: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
    return torch.cat([*map(_Linear.apply, rows.split(counts.tolist()), weights)])


def _product(left: Tensor, right: Tensor) -> Tensor:
    """left @ right.T, with blocks along the dimension that is summed over."""
    padded = (F.pad(it, (0, -it.shape[1] % BLOCK)) for it in (left, right))
    return F.linear(*(dequantize(*quantize(it), it.dtype) for it in padded))


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(rows, weight)
        return _product(rows, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        rows, weight = ctx.saved_tensors
        return _product(grad, weight.T), _product(grad.T, rows.T)
