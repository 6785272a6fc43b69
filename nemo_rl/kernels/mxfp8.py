"""This module emulates MXFP8 on any device, with torchao's quantization.

MXFP8 stores values as E4M3, with one power-of-two scale for each block of 32.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torchao.prototype.mx_formats.mx_tensor import ScaleCalculationMode, to_dtype, to_mx

from nemo_rl.kernels.compiling import graph_break

BLOCK = 32
_ELEMENT = torch.float8_e4m3fn


def quantize(values: Tensor) -> tuple[Tensor, Tensor]:
    """Quantize `values` [..., n] into elements [..., n] and scales [..., n / 32], as bytes.

    n must be a multiple of 32. Scales are rounded up, so that no value is clipped.
    """
    scales, elements = to_mx(values.contiguous(), _ELEMENT, BLOCK, ScaleCalculationMode.RCEIL)
    return elements.view(torch.uint8), scales.view(torch.uint8)


def dequantize(elements: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the values [..., n] that the results of `quantize` stand for."""
    typed = elements.contiguous().view(_ELEMENT), scales.contiguous().view(torch.float8_e8m0fnu)
    values: Tensor = to_dtype(*typed, _ELEMENT, BLOCK, dtype)
    return values


@graph_break
def linear(rows: Tensor, weight: Tensor) -> Tensor:
    """Return rows @ weight.T, for `rows` [rows, in] and `weight` [out, in].

    The operands of this matmul, and of the two matmuls in the backward pass, are rounded to MXFP8
    as on a Blackwell GPU.
    """
    output: Tensor = _Linear.apply(rows, weight)
    return output


@graph_break
def grouped_linear(rows: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
    """Compute `grouped.grouped_linear`, with each expert's operands rounded as in `linear`."""
    return torch.cat([*map(_Linear.apply, rows.split(counts.tolist()), weights)])


def _product(left: Tensor, right: Tensor) -> Tensor:
    """Return left @ right.T, with both quantized in blocks along the summed dimension."""
    padded = (F.pad(matrix, (0, -matrix.shape[1] % BLOCK)) for matrix in (left, right))
    return F.linear(*(dequantize(*quantize(matrix), matrix.dtype) for matrix in padded))


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(rows, weight)
        return _product(rows, weight)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor]:
        rows, weight = ctx.saved_tensors
        return _product(grad_output, weight.T), _product(grad_output.T, rows.T)
