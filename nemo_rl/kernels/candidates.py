"""This module finds a head's likeliest tokens, and scores given ones, a chunk of tokens at a time.

A target's candidates are a few ids that might stand in its place, such as a teacher's top k. No
[tokens, vocab] tensor outlives its chunk. Below, "lse" is a log-sum-exp.
"""

from typing import Any

import torch
from torch import Tensor

from nemo_rl.kernels.logits import (
    NEVER,
    HeadSlice,
    chunks_of,
    gradients_by_chunk,
    log_sum_exp,
    logits_of,
    slope_of_cap,
)
from nemo_rl.kernels.selection import compile_on_cuda


@torch.no_grad()
def top_logits(
    hidden: Tensor,
    head: Tensor,
    targets: Tensor,
    k: int,
    id_limit: int,
    temperature: float,
    chunk_size: int | None,
    head_slice: HeadSlice,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the `k` highest logits [targets, k] of one shard, their ids, and the targets' scores.

    Only ids below `id_limit` can be chosen. If the shard has too few of those, the logits that
    remain are `NEVER`. A shard of fewer than `k` rows returns them all. The scores [targets, 2] are
    each target's logit, or `NEVER` if it is in another shard, and the lse of the shard's logits.
    """
    own, elsewhere = _columns_of(targets[:, None], head, head_slice)
    shape = len(hidden), min(k, len(head))
    values = hidden.new_empty(shape, dtype=torch.float32)
    columns = hidden.new_empty(shape, dtype=torch.long)
    target_logit, lse = values.new_empty(2, len(hidden), 1)
    for chunk in chunks_of(hidden, len(head), chunk_size):
        logits = logits_of(hidden[chunk], head, temperature, head_slice)
        target_logit[chunk], lse[chunk] = logits.gather(1, own[chunk]), _lse(logits)
        logits[:, max(id_limit - head_slice.first_id, 0) :] = NEVER
        values[chunk], columns[chunk] = logits.topk(shape[1], sorted=False)
        del logits
    scores = torch.cat([target_logit.masked_fill(elsewhere, NEVER), lse], 1)
    return values, columns + head_slice.first_id, scores


def candidate_scores(
    hidden: Tensor,
    head: Tensor,
    ids: Tensor,
    temperature: float,
    chunk_size: int | None,
    head_slice: HeadSlice,
) -> Tensor:
    """Return differentiable scores [targets, n + 2] of `ids` [targets, n], for one shard.

    The first n are the ids' logits, or `NEVER` for an id in another shard. Then come the lse of the
    shard's logits, and the entropy of the softmax over those alone.
    """
    chunks = chunks_of(hidden, len(head), chunk_size)
    scores: Tensor = _CandidateScores.apply(hidden, head, ids, temperature, chunks, head_slice)
    return scores


def over_all_shards(by_shard: Tensor) -> Tensor:
    """Turn `candidate_scores` [shards, targets, n + 2] into [targets, n + 1] for the vocabulary.

    These are the ids' log-probabilities, and then the entropy.
    """
    logits, shard_lse, shard_entropy = by_shard[..., :-2], by_shard[..., -2:-1], by_shard[..., -1:]
    log_shares = shard_lse.log_softmax(0)
    # A token is drawn by choosing a shard and then a token in it, and the two entropies add up.
    entropy = (log_shares.exp() * (shard_entropy - log_shares)).sum(0)
    return torch.cat([logits.amax(0) - shard_lse.logsumexp(0), entropy], 1)


def _columns_of(ids: Tensor, head: Tensor, head_slice: HeadSlice) -> tuple[Tensor, Tensor]:
    """Return where `ids` are among a shard's logits, and which are in another shard and get 0."""
    columns = ids - head_slice.first_id
    elsewhere = (columns < 0) | (columns >= len(head))
    return columns.masked_fill(elsewhere, 0), elsewhere


_lse = compile_on_cuda(log_sum_exp)
_slope_of_cap = compile_on_cuda(slope_of_cap)


@compile_on_cuda
def _lse_and_entropy(logits: Tensor) -> Tensor:
    lse = log_sum_exp(logits)
    logprobs = logits - lse
    return torch.cat([lse, -(logprobs.exp() * logprobs).sum(-1, keepdim=True)], 1)


@compile_on_cuda
def _replace_by_gradient(logits: Tensor, lse_and_entropy: Tensor, their_grads: Tensor) -> None:
    """Overwrite `logits` [tokens, shard] with the gradient that the lse and the entropy give them.

    The derivative of the lse is p, and that of the entropy is -p (log p + entropy).
    """
    lse, entropy = lse_and_entropy.split(1, dim=1)
    lse_grad, entropy_grad = their_grads.split(1, dim=1)
    logprobs = logits - lse
    # The clamp keeps a padding id's factor finite, so that its probability of 0 cancels it.
    logits.copy_(logprobs.exp() * (lse_grad - entropy_grad * (logprobs.clamp(min=-1e4) + entropy)))


class _CandidateScores(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        head: Tensor,
        ids: Tensor,
        temperature: float,
        chunks: list[slice],
        head_slice: HeadSlice,
    ) -> Tensor:
        columns, elsewhere = _columns_of(ids, head, head_slice)
        chosen = hidden.new_empty(ids.shape, dtype=torch.float32)
        lse_and_entropy = chosen.new_empty(len(hidden), 2)
        for chunk in chunks:
            logits = logits_of(hidden[chunk], head, temperature, head_slice)
            chosen[chunk] = logits.gather(1, columns[chunk])
            lse_and_entropy[chunk] = _lse_and_entropy(logits)
            del logits
        ctx.save_for_backward(hidden, head, columns, elsewhere, lse_and_entropy)
        ctx.temperature, ctx.chunks, ctx.head_slice = temperature, chunks, head_slice
        return torch.cat([chosen.masked_fill_(elsewhere, NEVER), lse_and_entropy], 1)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        hidden, head, columns, elsewhere, lse_and_entropy = ctx.saved_tensors
        grad = grads[0] / ctx.temperature
        chosen_grad, their_grads = grad[:, :-2].masked_fill(elsewhere, 0), grad[:, -2:].contiguous()

        def dlogits_of(chunk: slice) -> Tensor:
            dlogits = logits_of(hidden[chunk], head, ctx.temperature, ctx.head_slice)
            cap = ctx.head_slice.cap
            slopes = _slope_of_cap(dlogits, ctx.temperature, cap) if cap else None
            _replace_by_gradient(dlogits, lse_and_entropy[chunk], their_grads[chunk])
            # The two parts nearly cancel once a student is close, so they are added in float32.
            dlogits.scatter_add_(1, columns[chunk], chosen_grad[chunk])
            return (dlogits if slopes is None else dlogits.mul_(slopes)).to(head.dtype)

        found = gradients_by_chunk(hidden, head, ctx.chunks, dlogits_of, ctx.needs_input_grad[1])
        return *found, None, None, None, None
