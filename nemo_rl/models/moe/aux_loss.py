"""The loss that pushes routers to load their experts evenly.

It is taken for each sample and layer, so that no packing or layout changes it.
"""

from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from nemo_rl.batch.packing import PackedRow
from nemo_rl.models.moe.routers import Routing
from nemo_rl.parallel.collectives import Axis, counted_once


def router_aux_loss(routings: list[Routing], row: PackedRow, axis: Axis) -> Tensor:
    """The sum over the targets of their sample's loss, which is top_k if its load is even.

    A layer's loss is experts * sum_e (share of tokens that chose e) * (mean probability of e).
    """
    lengths = row.segments.cu_seqlens_q.diff()
    owners = axis.local_chunk(torch.repeat_interleave(lengths, output_size=len(row.tokens)))
    sums = torch.stack([_sums(routing, owners, len(lengths)) for routing in routings], dim=1)
    shares, probabilities = (axis.all_reduce(sums) / lengths[:, None, None, None]).unbind(2)
    losses = shares.shape[-1] * (shares * probabilities).sum(-1).mean(1)
    targets = np.diff(row.targets_before[[0, *accumulate(row.segments.query_lengths)]])
    return counted_once(losses @ losses.new_tensor(targets), axis)


def _sums(routing: Routing, owners: Tensor, samples: int) -> Tensor:
    """[samples, 2, experts] Choices and probabilities, summed over each sample's tokens here."""
    logits = routing.logits.float()
    if routing.scoring == "sigmoid":
        logits = torch.nn.functional.logsigmoid(logits)
    choices = torch.zeros_like(logits).scatter_(1, routing.chosen, 1)
    both = torch.stack([choices, logits.softmax(-1)], dim=1)
    return both.new_zeros(samples, *both.shape[1:]).index_add(0, owners, both)
