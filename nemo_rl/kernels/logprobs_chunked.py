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
    slope_of_cap,
)
from nemo_rl.kernels.selection import compile_on_cuda
from nemo_rl.sampling import Sampling, SamplingWithEntropy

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
    entropy: Tensor = torch.empty(0)
    """[targets] This is the entropy of the distribution that `sampled` is taken from, in nats.

    Only a `SamplingWithEntropy` asks for it. Otherwise it has no elements: it is [targets, 0].
    """

    @classmethod
    def of(cls, scores: Tensor, nucleus_threshold: Tensor) -> "Logprobs":
        """Build `Logprobs` from the results of `head_scores`, combined over all the shards."""
        target_logit, lse, nucleus_lse, *entropy = scores.unbind(1)
        # "Not below" is true for a NaN, unlike `>=`. A NaN must count as inside the nucleus, so
        # that it reaches the gradient and is noticed.
        return cls(
            sampled=target_logit - nucleus_lse,
            unfiltered=target_logit - lse,
            in_nucleus=~(target_logit < nucleus_threshold[:, 0]),
            # FSDP warns of an output that is a view.
            entropy=entropy[0].clone() if entropy else scores.new_empty(len(scores), 0),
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

        scores [targets, 3], or [targets, 4] for a `SamplingWithEntropy`
            0: the target's logit, or `NEVER` if the target is in another shard
            1: the lse of the shard's logits
            2: the lse of the shard's logits that are in the nucleus
            3: the entropy of the softmax over those logits alone
        nucleus_threshold [targets, 1]
            the lowest logit in the nucleus, or `NEVER` without top-k and top-p

    `combined_scores` turns the shards' scores into those of the whole vocabulary. Without top-k
    and top-p, scores 1 and 2 are equal. If top-k or top-p is on, this calls `head_slice.join`, so
    the ranks of all shards must call it together. A chunk has `chunk_size` targets, or with None
    the number that `tokens_per_chunk` gives.
    """
    logits_per_token = _RANKING_COPIES * head_slice.vocab_size if sampling.filters else len(head)
    chunks = chunks_of(hidden, logits_per_token, chunk_size)
    if fuses_head(hidden, head) and needs_only_softmax(sampling) and not head_slice.cap:
        from nemo_rl.kernels.logprobs_fused import FusedScores  # Only Linux has Triton.

        scores = FusedScores.apply(hidden, head, targets, sampling.temperature, chunks, head_slice)
        return torch.cat([scores, scores[:, 1:]], 1), scores.new_full((len(scores), 1), NEVER)
    scores, nucleus_threshold = _HeadScores.apply(
        hidden, head, targets, sampling, chunks, head_slice
    )
    return scores, nucleus_threshold


def needs_only_softmax(sampling: Sampling) -> bool:
    """Return whether the faster heads can serve `sampling`. They have no nucleus and no entropy."""
    return not (sampling.filters or isinstance(sampling, SamplingWithEntropy))


def combined_scores(by_shard: Tensor) -> Tensor:
    """Return the vocabulary's scores [targets, n], from `head_scores` [shards, targets, n].

    A target's logit is in one shard, and the others give the logarithm of zero in its place. The
    entropy is that of choosing a shard, plus the expected entropy within the chosen one.
    """
    if by_shard.shape[-1] == 3:
        return by_shard.logsumexp(0)
    logs, within = by_shard.split([3, 1], dim=-1)
    log_shares = logs[..., 2:].log_softmax(0)
    entropy = (log_shares.exp() * (within - log_shares)).sum(0)
    return torch.cat([logs.logsumexp(0), entropy], dim=1)


@compile_on_cuda
def _lse(logits: Tensor, nucleus_threshold: Tensor | None) -> Tensor:
    """Return the lse [tokens, 1] of the logits that reach the threshold, or of all of them."""
    if nucleus_threshold is None:
        return log_sum_exp(logits)
    return log_sum_exp(logits.masked_fill(logits < nucleus_threshold, NEVER))


def _nucleus_logprobs(
    logits: Tensor, nucleus_lse: Tensor, nucleus_threshold: Tensor | None
) -> Tensor:
    """Return the log-softmax [tokens, shard] over the nucleus, with about `NEVER` outside it."""
    if nucleus_threshold is not None:
        logits = logits.masked_fill(logits < nucleus_threshold, NEVER)
    return logits - nucleus_lse


@compile_on_cuda
def _entropy(logits: Tensor, nucleus_lse: Tensor, nucleus_threshold: Tensor | None) -> Tensor:
    """Return the entropy [tokens, 1] of the softmax over the nucleus."""
    logprobs = _nucleus_logprobs(logits, nucleus_lse, nucleus_threshold)
    return -(logprobs.exp() * logprobs).sum(-1, keepdim=True)


@compile_on_cuda
def _logits_grad(
    logits: Tensor,
    columns: Tensor,
    both_lse: Tensor,
    nucleus_threshold: Tensor | None,
    entropy: Tensor | None,
    grad_output: Tensor,
    out: Tensor,
    capping: tuple[float, float] | None,
) -> None:
    """Write the gradient of `logits` [tokens, shard] into `out`.

    `grad_output` [tokens, n] is the gradient of the scores. The derivative of the target's logit
    is one-hot, that of an lse is the softmax p over the logits that it sums, and that of the
    entropy H is -p (log p + H). `capping` is the temperature and the cap, if there is a cap.
    """
    lse, nucleus_lse = both_lse.split(1, dim=1)
    target_grad, lse_grad, nucleus_grad, *entropy_grad = grad_output.split(1, dim=1)
    if nucleus_threshold is None:
        dlogits = (logits - lse).exp() * (lse_grad + nucleus_grad)
    else:
        nucleus_probs = (logits - nucleus_lse).exp().masked_fill(logits < nucleus_threshold, 0)
        dlogits = (logits - lse).exp() * lse_grad + nucleus_probs * nucleus_grad
    if entropy is not None:
        logprobs = _nucleus_logprobs(logits, nucleus_lse, nucleus_threshold)
        dlogits = dlogits - logprobs.exp() * (logprobs + entropy) * entropy_grad[0]
    is_target = torch.arange(logits.shape[1], device=logits.device) == columns
    dlogits = torch.where(is_target, dlogits + target_grad, dlogits)
    out.copy_(dlogits if capping is None else dlogits * slope_of_cap(logits, *capping))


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
        entropy = torch.empty_like(lse) if isinstance(sampling, SamplingWithEntropy) else None
        for chunk in chunks:
            logits = logits_of(hidden[chunk], head, sampling.temperature, head_slice)
            target_logit[chunk] = logits.gather(-1, columns[chunk])
            lse[chunk] = nucleus_lse[chunk] = _lse(logits, None)
            if sampling.filters:
                nucleus_threshold[chunk] = sampling.nucleus_threshold(head_slice.join(logits))
                nucleus_lse[chunk] = _lse(logits, nucleus_threshold[chunk])
            if entropy is not None:
                threshold = nucleus_threshold[chunk] if sampling.filters else None
                entropy[chunk] = _entropy(logits, nucleus_lse[chunk], threshold)
            del logits
        both_lse = torch.cat([lse, nucleus_lse], dim=1)
        ctx.save_for_backward(hidden, head, columns, both_lse, nucleus_threshold, entropy)
        ctx.sampling = sampling
        ctx.chunks = chunks
        ctx.head_slice = head_slice
        ctx.mark_non_differentiable(nucleus_threshold)
        target_logit.masked_fill_(~in_shard, NEVER)
        scores = [target_logit, lse, nucleus_lse]
        return torch.cat(scores if entropy is None else [*scores, entropy], 1), nucleus_threshold

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        hidden, head, columns, both_lse, nucleus_threshold, entropy = ctx.saved_tensors
        sampling = ctx.sampling
        grad_output = grads[0] / sampling.temperature
        capping = (sampling.temperature, ctx.head_slice.cap) if ctx.head_slice.cap else None

        def dlogits_of(chunk: slice) -> Tensor:
            logits = logits_of(hidden[chunk], head, sampling.temperature, ctx.head_slice)
            threshold = nucleus_threshold[chunk] if sampling.filters else None
            dlogits = torch.empty_like(logits, dtype=head.dtype)
            saved = both_lse[chunk], threshold, None if entropy is None else entropy[chunk]
            _logits_grad(logits, columns[chunk], *saved, grad_output[chunk], dlogits, capping)
            return dlogits

        found = gradients_by_chunk(hidden, head, ctx.chunks, dlogits_of, ctx.needs_input_grad[1])
        return *found, None, None, None, None
