"""One matmul for each expert, over rows that are sorted by expert."""

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_rl.kernels.selection import has_fast_kernels


def grouped_linear(rows: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
    """`weights[e]` [out, in] applies to the next `counts[e]` of `rows` [rows, in]."""
    if has_fast_kernels(rows.device, rows.dtype):
        return F.grouped_mm(rows, weights.mT, offs=counts.cumsum(0, dtype=torch.int32))
    groups = zip(rows.split(counts.tolist()), weights, strict=True)
    return torch.cat([F.linear(group, weight) for group, weight in groups])


def aligned_groups(rows: Tensor, counts: Tensor, multiple: int) -> tuple[Tensor, Tensor, Tensor]:
    """Pad each group with zero rows to a `multiple`. Returns rows, counts, and each row's place.

    The total is an upper bound, which needs no host sync. The last group takes up the slack, or
    a matmul would leave those rows unwritten.
    """
    total = (len(rows) // multiple + len(counts)) * multiple
    padding = -counts % multiple
    shifts = (padding.cumsum(0) - padding).repeat_interleave(counts, output_size=len(rows))
    places = torch.arange(len(rows), device=rows.device) + shifts
    padded = (counts + padding)[:-1]
    padded = torch.cat([padded, total - padded.sum(0, keepdim=True)])
    return rows.new_zeros(total, rows.shape[1]).index_copy(0, places, rows), padded, places
