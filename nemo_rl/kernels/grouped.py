"""One matmul for each expert, over rows that are sorted by expert."""

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_rl.kernels.paths import is_fast


def grouped_linear(rows: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
    """`weights[e]` [out, in] applies to the next `counts[e]` of `rows` [rows, in]."""
    if is_fast(rows.device, rows.dtype):
        return F.grouped_mm(rows, weights.mT, offs=counts.cumsum(0, dtype=torch.int32))
    groups = zip(rows.split(counts.tolist()), weights, strict=True)
    return torch.cat([F.linear(group, weight) for group, weight in groups])
