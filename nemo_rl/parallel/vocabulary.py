"""The embedding and the head, with the vocabulary padded and cut over TP."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nemo_rl.batch.packing import PackedRow
from nemo_rl.kernels import selection
from nemo_rl.kernels.logits import HeadSlice
from nemo_rl.kernels.logprobs_chunked import Logprobs, head_scores
from nemo_rl.kernels.logprobs_saved import kept_logprobs
from nemo_rl.parallel.collectives import counted_once
from nemo_rl.parallel.layout import Layout
from nemo_rl.parallel.mesh import Mesh
from nemo_rl.parallel.shards import ShardSpecs, shard_parameter
from nemo_rl.parallel.tensor import all_tokens, summed
from nemo_rl.sampling import Sampling

_ROW_ALIGNMENT = 8  # Matmuls on tensor cores need it.


def split_vocabulary(table: nn.Module, mesh: Mesh) -> ShardSpecs:
    """Pad `table.weight` [vocab, width] so that all ranks have equal shards."""
    shards = mesh.holders(mesh.tp).shape[-1]
    pieces = shard_parameter(table, "weight", 0, mesh.tp, multiple=math.lcm(shards, _ROW_ALIGNMENT))
    if isinstance(table, nn.Embedding) and table.padding_idx is not None:
        row = table.padding_idx - mesh.tp.rank * len(table.weight)
        table.padding_idx = row if 0 <= row < len(table.weight) else None
    return pieces


def embed(table: nn.Embedding, tokens: Tensor, mesh: Mesh) -> Tensor:
    """[tokens, width] for the `tokens` of a CP slice, as they are held between modules."""
    if mesh.tp.size == 1:
        embedded: Tensor = table(tokens)
        return embedded
    rows = tokens - mesh.tp.rank * len(table.weight)
    here = (rows >= 0) & (rows < len(table.weight))
    return summed(table(rows * here) * here[:, None], mesh)


def keeps_logits(layout: Layout, device: torch.device, chunk_size: int | None) -> bool:
    """Whether the head trades memory for a matmul. It does not if asked to save memory."""
    fast = selection.has_fast_kernels(device, getattr(torch, layout.precision))
    return fast and layout.cp_tp_size == 1 and not (layout.saves_memory or chunk_size)


def row_logprobs(
    hidden: Tensor,
    head: Tensor,
    vocab_size: int,
    row: PackedRow,
    mesh: Mesh,
    sampling: Sampling,
    chunk_size: int | None,
) -> Logprobs:
    """For all targets of `row`, on every rank that works on it."""
    hidden, tp = all_tokens(hidden, mesh), mesh.tp
    mine = row.targets_in_slice(mesh.cp.rank, mesh.cp.size)
    hidden = hidden.index_select(0, row.predictors[mine] - mesh.cp.rank * len(hidden))
    keeps = keeps_logits(mesh.layout, hidden.device, chunk_size) and not sampling.filters
    if keeps and hidden.requires_grad:
        logprobs = kept_logprobs(hidden, head, row.targets, sampling.temperature, vocab_size)
        return Logprobs(logprobs, logprobs, torch.ones_like(logprobs, dtype=torch.bool))
    part = HeadSlice(tp.rank * len(head), vocab_size, lambda logits: tp.all_gather(logits.T).T)
    scores, floor = head_scores(hidden, head, row.targets[mine], sampling, chunk_size, part)
    # A target's logit is on one rank, and the others give the logarithm of zero in its place.
    scores = tp.all_gather(scores[None]).logsumexp(0) if tp.size > 1 else scores
    placed = F.pad(torch.cat([scores, floor], 1), (0, 0, mine.start, len(row.targets) - mine.stop))
    return Logprobs.of(*counted_once(mesh.cp.all_reduce(placed), mesh.cp_tp).split([3, 1], dim=1))
