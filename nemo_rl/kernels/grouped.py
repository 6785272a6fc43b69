"""This module computes one matmul for each expert, over matrix rows that are sorted by expert."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_rl.kernels.selection import has_fast_kernels


def grouped_linear(rows: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
    """Multiply each expert's `rows` by the transpose of its weight, and return [rows, out].

    `rows` is [rows, in], `weights` is [experts, out, in], and `counts` is [experts]. The first
    `counts[0]` rows belong to expert 0, the next `counts[1]` to expert 1, and so on.
    """
    if has_fast_kernels(rows.device, rows.dtype):
        ends = counts.cumsum(0, dtype=torch.int32)
        is_stored_transposed = weights.stride(2) != 1
        if weights.requires_grad and is_stored_transposed:
            output: Tensor = _ByTransposedWeights.apply(rows, weights.mT, ends)
            return output
        return F.grouped_mm(rows, weights.mT, offs=ends)
    groups = zip(rows.split(counts.tolist()), weights, strict=True)
    return torch.cat([F.linear(group, weight) for group, weight in groups])


class _ByTransposedWeights(torch.autograd.Function):
    """This is the grouped matmul for weights that are stored as [experts, in, out].

    Their gradient takes `rows.T`, and the kernel can cut that into groups of any size only while it
    is a view. Where torch 2.14's Inductor recomputes `rows`, it would write them out transposed. So
    the transposition happens inside an operation that Inductor cannot see into.
    """

    @staticmethod
    def forward(ctx: Any, rows: Tensor, stored: Tensor, ends: Tensor) -> Tensor:
        ctx.save_for_backward(rows, stored, ends)
        return F.grouped_mm(rows, stored, offs=ends)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        rows, stored, ends = ctx.saved_tensors
        grad = grad.contiguous()
        return F.grouped_mm(grad, stored.mT, offs=ends), _grouped_products(rows, grad, ends), None


def _products_by_group(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    """Return each group's `left.T @ right` [groups, m, n], of `left` [rows, m] and [rows, n]."""
    return F.grouped_mm(left.contiguous().T, right.contiguous(), offs=ends)


_grouped_products = torch.library.custom_op(
    "nemo_rl::grouped_products", _products_by_group, mutates_args=()
)
_grouped_products.register_fake(_products_by_group)


def grouped_bias(biases: Tensor, counts: Tensor, rows: int) -> Tensor:
    """Repeat each expert's row of `biases` [experts, out] `counts` times, to make [rows, out].

    It is a matmul, so that the gradient is summed in float32 and in a fixed order. That of an
    indexing would be summed by atomic adds, in the dtype of `biases`.
    """
    ends = counts.cumsum(0)
    numbers = torch.arange(rows, device=counts.device)[:, None]
    return ((numbers >= ends - counts) & (numbers < ends)).to(biases.dtype) @ biases


def aligned_groups(rows: Tensor, counts: Tensor, multiple: int) -> tuple[Tensor, Tensor, Tensor]:
    """Pad each expert's part of `rows` [rows, width] with zeros, to a multiple of `multiple` rows.

    Return the padded rows, the padded counts [experts], and the new index of each original row
    [rows].

    The total number of padded rows is enough for the worst case, so that it can be computed without
    copying `counts` to the CPU. Some rows may therefore be spare. The last expert gets the spare
    rows, because a grouped matmul would not write the output of rows that belong to no expert.
    """
    total = (len(rows) // multiple + len(counts)) * multiple
    padding = -counts % multiple
    shifts = (padding.cumsum(0) - padding).repeat_interleave(counts, output_size=len(rows))
    indices = torch.arange(len(rows), device=rows.device) + shifts
    new_counts = (counts + padding)[:-1]
    new_counts = torch.cat([new_counts, total - new_counts.sum(0, keepdim=True)])
    return rows.new_zeros(total, rows.shape[1]).index_copy(0, indices, rows), new_counts, indices
