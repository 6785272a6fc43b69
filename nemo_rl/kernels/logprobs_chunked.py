"""This module fuses the head with the log-softmax, and works on one chunk of tokens at a time.

No [tokens, vocab] tensor outlives its chunk, because the backward pass computes the logits again.
Below, "lse" is a log-sum-exp, and the "nucleus" is the set of tokens that top-k and top-p keep.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from nemo_rl.kernels.logits import (
    NEVER,
    HeadSlice,
    chunks_of,
    fuses_head,
    gradients_by_chunk,
    log_sum_exp,
    logits_of,
)
from nemo_rl.kernels.selection import compile_on_cuda
from nemo_rl.sampling import Sampling

_RANKING_COPIES = 4  # Top-p sorts the logits, so a chunk must have room for this many copies.


class Logprobs(NamedTuple):
    """These are the log-probabilities of target tokens, at the sampling temperature."""

    sampled: Tensor
    """[targets] These are normalized over the nucleus, the tokens that top-k and top-p keep.

    Each is the target's logit minus the log-sum-exp of the nucleus's logits. So a target outside
    the nucleus gets a finite value too, although it could not be sampled.
    """
    unfiltered: Tensor
    """[targets] These are normalized over the whole vocabulary."""
    in_nucleus: Tensor
    """[targets] This is true where top-k and top-p keep the target."""

    @classmethod
    def of(cls, scores: Tensor, nucleus_threshold: Tensor) -> "Logprobs":
        """Build `Logprobs` from the results of `head_scores`, combined over all the shards."""
        target_logit, lse, nucleus_lse = scores.unbind(1)
        # "Not below" is true for a NaN, unlike `>=`. A NaN must count as inside the nucleus, so
        # that it reaches the gradient and is noticed.
        return cls(
            sampled=target_logit - nucleus_lse,
            unfiltered=target_logit - lse,
            in_nucleus=~(target_logit < nucleus_threshold[:, 0]),
        )


def head_scores(
    hidden: Tensor,
    head: Tensor,
    targets: Tensor,
    sampling: Sampling,
    chunk_size: int | None,
    head_slice: HeadSlice,
) -> tuple[Tensor, Tensor]:
    """Return the terms of each target's log-probability, for one shard of the vocabulary.

    `hidden` [targets, width] predicts the ids `targets` [targets] through `head` [shard, width],
    with logits = hidden @ head.T / temperature. The results are:

        scores [targets, 3]
            0: the target's logit, or `NEVER` if the target is in another shard
            1: the lse of the shard's logits
            2: the lse of the shard's logits that are in the nucleus
        nucleus_threshold [targets, 1]
            the lowest logit in the nucleus, or `NEVER` without top-k and top-p

    A log-sum-exp over the shards' scores gives the scores of the whole vocabulary. Without top-k
    and top-p, scores 1 and 2 are equal. If top-k or top-p is on, this calls `head_slice.join`, so
    the ranks of all shards must call it together. A chunk has `chunk_size` targets, or with None
    the number that `tokens_per_chunk` gives.
    """
    logits_per_token = _RANKING_COPIES * head_slice.vocab_size if sampling.filters else len(head)
    chunks = chunks_of(hidden, logits_per_token, chunk_size)
    if fuses_head(hidden, head) and not sampling.filters:
        from nemo_rl.kernels.logprobs_fused import FusedScores  # Only Linux has Triton.

        scores = FusedScores.apply(hidden, head, targets, sampling.temperature, chunks, head_slice)
        return torch.cat([scores, scores[:, 1:]], 1), scores.new_full((len(scores), 1), NEVER)
    scores, nucleus_threshold = _HeadScores.apply(
        hidden, head, targets, sampling, chunks, head_slice
    )
    return scores, nucleus_threshold


@compile_on_cuda
def _lse(logits: Tensor, nucleus_threshold: Tensor | None) -> Tensor:
    """Return the lse [tokens, 1] of the logits that reach the threshold, or of all of them."""
    if nucleus_threshold is None:
        return log_sum_exp(logits)
    return log_sum_exp(logits.masked_fill(logits < nucleus_threshold, NEVER))


@compile_on_cuda
def _logits_grad(
    logits: Tensor,
    columns: Tensor,
    both_lse: Tensor,
    nucleus_threshold: Tensor | None,
    grad_output: Tensor,
    out: Tensor,
) -> None:
    """Write the gradient of `logits` [tokens, shard] into `out`.

    `grad_output` [tokens, 3] is the gradient of the three scores. The derivative of the target's
    logit is one-hot, and that of an lse is the softmax over the logits that it sums.
    """
    lse, nucleus_lse = both_lse.split(1, dim=1)
    target_grad, lse_grad, nucleus_grad = grad_output.split(1, dim=1)
    if nucleus_threshold is None:
        dlogits = (logits - lse).exp() * (lse_grad + nucleus_grad)
    else:
        nucleus_probs = (logits - nucleus_lse).exp().masked_fill(logits < nucleus_threshold, 0)
        dlogits = (logits - lse).exp() * lse_grad + nucleus_probs * nucleus_grad
    is_target = torch.arange(logits.shape[1], device=logits.device) == columns
    out.copy_(torch.where(is_target, dlogits + target_grad, dlogits))


class _HeadScores(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        head: Tensor,
        targets: Tensor,
        sampling: Sampling,
        chunks: list[slice],
        head_slice: HeadSlice,
    ) -> tuple[Tensor, Tensor]:
        columns = targets[:, None] - head_slice.first_id
        in_shard = (columns >= 0) & (columns < len(head))
        # A target in another shard reads column 0, and is masked below.
        columns = columns * in_shard
        target_logit, lse, nucleus_lse, nucleus_threshold = (
            hidden.new_full((len(hidden), 1), NEVER, dtype=torch.float32) for _ in range(4)
        )
        for chunk in chunks:
            logits = logits_of(hidden[chunk], head, sampling.temperature, head_slice)
            target_logit[chunk] = logits.gather(-1, columns[chunk])
            lse[chunk] = nucleus_lse[chunk] = _lse(logits, None)
            if sampling.filters:
                nucleus_threshold[chunk] = sampling.nucleus_threshold(head_slice.join(logits))
                nucleus_lse[chunk] = _lse(logits, nucleus_threshold[chunk])
            del logits
        both_lse = torch.cat([lse, nucleus_lse], dim=1)
        ctx.save_for_backward(hidden, head, columns, both_lse, nucleus_threshold)
        ctx.sampling = sampling
        ctx.chunks = chunks
        ctx.head_slice = head_slice
        ctx.mark_non_differentiable(nucleus_threshold)
        target_logit.masked_fill_(~in_shard, NEVER)
        return torch.cat([target_logit, lse, nucleus_lse], dim=1), nucleus_threshold

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        hidden, head, columns, both_lse, nucleus_threshold = ctx.saved_tensors
        sampling = ctx.sampling
        grad_output = grads[0] / sampling.temperature

        def dlogits_of(chunk: slice) -> Tensor:
            logits = logits_of(hidden[chunk], head, sampling.temperature, ctx.head_slice)
            threshold = nucleus_threshold[chunk] if sampling.filters else None
            dlogits = torch.empty_like(logits, dtype=head.dtype)
            _logits_grad(
                logits, columns[chunk], both_lse[chunk], threshold, grad_output[chunk], dlogits
            )
            return dlogits

        found = gradients_by_chunk(hidden, head, ctx.chunks, dlogits_of, ctx.needs_input_grad[1])
        return *found, None, None, None, None
