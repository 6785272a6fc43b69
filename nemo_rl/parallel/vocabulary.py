"""This module has the vocabulary-parallel embedding and head: TP shards a padded vocabulary."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nemo_rl.batch.packing import PackedRow
from nemo_rl.kernels import selection
from nemo_rl.kernels.logits import HeadSlice
from nemo_rl.kernels.logprobs_chunked import (
    Logprobs,
    combined_scores,
    head_scores,
    needs_only_softmax,
)
from nemo_rl.kernels.logprobs_saved import saved_logprobs
from nemo_rl.parallel.collectives import counted_once
from nemo_rl.parallel.layout import Layout
from nemo_rl.parallel.mesh import Mesh
from nemo_rl.parallel.shards import ShardSpecs, shard_parameter
from nemo_rl.parallel.tensor import gather_sequence, reduce_over_tp
from nemo_rl.sampling import Sampling

VOCAB_ALIGNMENT = 8  # Matmuls on tensor cores need a multiple of this.


def split_vocabulary(table: nn.Module, mesh: Mesh) -> ShardSpecs:
    """Shard `table.weight` [vocab, width] over TP, padded so that all ranks have equal shards."""
    shards = mesh.fsdp_mesh(mesh.tp).shape[-1]
    specs = shard_parameter(table, "weight", 0, mesh.tp, multiple=math.lcm(shards, VOCAB_ALIGNMENT))
    if isinstance(table, nn.Embedding) and table.padding_idx is not None:
        local_id = table.padding_idx - mesh.tp.rank * len(table.weight)
        table.padding_idx = local_id if 0 <= local_id < len(table.weight) else None
    return specs


def embed(table: nn.Embedding, tokens: Tensor, mesh: Mesh) -> Tensor:
    """Embed the `tokens` of a CP slice, and return [tokens, width].

    Under SP the result has only this TP rank's chunk of those tokens.
    """
    if mesh.tp.size == 1:
        embedded: Tensor = table(tokens)
        return embedded
    local_ids = tokens - mesh.tp.rank * len(table.weight)
    is_local = (local_ids >= 0) & (local_ids < len(table.weight))
    return reduce_over_tp(table(local_ids * is_local) * is_local[:, None], mesh)


def keeps_logit_gradients(layout: Layout, device: torch.device, chunk_size: int | None) -> bool:
    """Return whether the head may keep the gradient of its logits for the backward pass.

    Keeping it spares the matmul that would recompute the logits, but costs memory. So it is allowed
    only in bfloat16 on a GPU, and only without TP, CP, activation checkpointing, CPU offload or a
    `chunk_size`. Even then, `row_logprobs` does not keep it under top-k or top-p, with the entropy,
    with capped logits, or with gradients off.
    """
    fast = selection.has_fast_kernels(device, getattr(torch, layout.precision))
    return fast and layout.cp_tp_size == 1 and not (layout.saves_memory or chunk_size)


def predictor_states(hidden: Tensor, row: PackedRow, mesh: Mesh) -> Tensor:
    """Return the hidden states [slice's targets, width] that predict this CP slice's targets.

    `hidden` [tokens, width] is in the between-module layout that tensor.py describes. All TP ranks
    get the same result.
    """
    hidden = gather_sequence(hidden, mesh)
    in_slice = row.targets_in_slice(mesh.cp.rank, mesh.cp.size)
    return hidden.index_select(0, row.predictors[in_slice] - mesh.cp.rank * len(hidden))


def join_targets(values: Tensor, row: PackedRow, mesh: Mesh) -> Tensor:
    """Join the CP slices' `values` [slice's targets, n] into the packed row's [targets, n].

    All TP ranks must bring the same values. Every CP and TP rank may go on to compute the same loss
    from the result. The gradient is scaled so that this loss counts once, and not once for each
    rank.
    """
    in_slice = row.targets_in_slice(mesh.cp.rank, mesh.cp.size)
    placed = F.pad(values, (0, 0, in_slice.start, len(row.targets) - in_slice.stop))
    return counted_once(mesh.cp.all_reduce(placed), mesh.cp_tp)


def row_logprobs(
    hidden: Tensor,
    head: Tensor,
    vocab_size: int,
    row: PackedRow,
    mesh: Mesh,
    sampling: Sampling,
    chunk_size: int | None,
    cap: float | None = None,
) -> Logprobs:
    """Return the log-probabilities of all targets of `row`, on every rank that works on it.

    `hidden` [tokens, width] is in the between-module layout that tensor.py describes. `head`
    [local vocabulary, width] is this TP rank's shard of the output embedding, and `vocab_size` is
    the size of the whole vocabulary, without padding. `cap` is that of `HeadSlice`.
    """
    tp = mesh.tp
    hidden = predictor_states(hidden, row, mesh)
    keeps = keeps_logit_gradients(mesh.layout, hidden.device, chunk_size)
    if keeps and needs_only_softmax(sampling) and hidden.requires_grad and not cap:
        logprobs = saved_logprobs(hidden, head, row.targets, sampling.temperature, vocab_size)
        in_nucleus = torch.ones_like(logprobs, dtype=torch.bool)
        return Logprobs(logprobs, logprobs, in_nucleus, logprobs.new_empty(len(logprobs), 0))
    targets = row.targets[row.targets_in_slice(mesh.cp.rank, mesh.cp.size)]
    head_slice = HeadSlice(
        tp.rank * len(head), vocab_size, lambda logits: tp.all_gather(logits.T).T, cap
    )
    scores, nucleus_threshold = head_scores(hidden, head, targets, sampling, chunk_size, head_slice)
    if tp.size > 1:
        scores = combined_scores(tp.all_gather(scores[None]))
    joined = join_targets(torch.cat([scores, nucleus_threshold], 1), row, mesh)
    return Logprobs.of(*joined.split([scores.shape[1], 1], dim=1))
