"""This module computes one matmul for each expert, over matrix rows that are sorted by expert."""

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
        return F.grouped_mm(rows, weights.mT, offs=counts.cumsum(0, dtype=torch.int32))
    groups = zip(rows.split(counts.tolist()), weights, strict=True)
    return torch.cat([F.linear(group, weight) for group, weight in groups])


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
