"""The auxiliary loss pushes routers to load their experts evenly.

It is computed for each sample and layer, so that no packing or layout changes it.
"""

from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from nemo_rl.batch.packing import PackedRow
from nemo_rl.models.moe.routers import Routing
from nemo_rl.parallel.collectives import Axis, counted_once


def router_aux_loss(routings: list[Routing], row: PackedRow, cp_tp: Axis, layers: int) -> Tensor:
    """Return the sum, over the samples of `row`, of (load-balancing loss * number of targets).

    For one sample and layer, the loss is experts * sum_e (fraction of tokens that chose expert e) *
    (mean probability of e), which is top_k if the load is even. The fraction and the mean are taken
    over all the sample's input tokens, and not only its targets, and a sigmoid router's scores for
    each token are first normalized to sum to 1. A sample's loss is the mean over the model's
    routed `layers`, of which a pipeline stage has `routings` for only some.
    """
    lengths = row.segments.cu_seqlens_q.diff()
    owners = cp_tp.local_chunk(torch.repeat_interleave(lengths, output_size=len(row.tokens)))
    sums = torch.stack([_sums(routing, owners, len(lengths)) for routing in routings], dim=1)
    fractions, probabilities = (cp_tp.all_reduce(sums) / lengths[:, None, None, None]).unbind(2)
    losses = fractions.shape[-1] * (fractions * probabilities).sum(-1).sum(1) / layers
    targets = np.diff(row.targets_before[[0, *accumulate(row.segments.query_lengths)]])
    return counted_once(losses @ losses.new_tensor(targets), cp_tp)


def _sums(routing: Routing, owners: Tensor, samples: int) -> Tensor:
    """Sum the choices and probabilities of each sample's local tokens: [samples, 2, experts]."""
    logits = routing.logits.float()
    if routing.scoring == "sigmoid":
        logits = torch.nn.functional.logsigmoid(logits)
    elif routing.scoring == "probabilities":
        logits = logits.clamp(min=torch.finfo(logits.dtype).tiny).log()
    choices = torch.zeros_like(logits).scatter_(1, routing.chosen, 1)
    both = torch.stack([choices, logits.softmax(-1)], dim=1)
    return both.new_zeros(samples, *both.shape[1:]).index_add(0, owners, both)
