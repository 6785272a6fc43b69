"""The head and the log-softmax in one, a chunk of tokens at a time.

No [tokens, vocab] tensor outlives its chunk: the backward pass computes the logits again.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from nemo_rl.kernels.logits import (
    NEVER,
    HeadSlice,
    chunks_of,
    log_sum_exp,
    logits_of,
    matmul_float32,
)
from nemo_rl.kernels.selection import compile_on_cuda
from nemo_rl.sampling import Sampling

_RANKING_COPIES = 4  # Top-p sorts the logits.


class Logprobs(NamedTuple):
    """[targets] each, at the sampling temperature."""

    sampled: Tensor
    """Normalised over the tokens that top-k and top-p keep; finite for the others too."""
    unfiltered: Tensor
    """Normalised over the whole vocabulary."""
    in_nucleus: Tensor
    """Whether top-k and top-p keep the target."""

    @classmethod
    def of(cls, scores: Tensor, floor: Tensor) -> "Logprobs":
        """From `head_scores` over the whole vocabulary."""
        picked, total, kept = scores.unbind(1)
        # Not `>=`: a NaN must count as inside, so that it reaches the gradient and is noticed.
        return cls(picked - kept, picked - total, ~(picked < floor[:, 0]))


def head_scores(
    hidden: Tensor,
    head: Tensor,
    targets: Tensor,
    sampling: Sampling,
    chunk_size: int | None,
    part: HeadSlice,
) -> tuple[Tensor, Tensor]:
    """`hidden` [targets, width] predicts `targets` [targets] through `head` [rows, width].

    The first result [targets, 3] is the log-sum-exp, among these rows, of the target's logit, of
    all logits, and of those in the nucleus. The second [targets, 1] is the lowest of the nucleus.
    """
    width = _RANKING_COPIES * part.vocab_size if sampling.filters else len(head)
    chunks = chunks_of(hidden, width, chunk_size)
    scores, floor = _HeadScores.apply(hidden, head, targets, sampling, chunks, part)
    return scores, floor


@compile_on_cuda
def _total(logits: Tensor, floor: Tensor | None) -> Tensor:
    return log_sum_exp(logits if floor is None else logits.masked_fill(logits < floor, NEVER))


@compile_on_cuda
def _logits_grad(
    logits: Tensor, columns: Tensor, totals: Tensor, floor: Tensor | None, pull: Tensor, out: Tensor
) -> None:
    (total, kept), (by_picked, by_total, by_kept) = totals.split(1, dim=1), pull.split(1, dim=1)
    if floor is None:
        grad = (logits - total).exp() * (by_total + by_kept)
    else:
        nucleus = (logits - kept).exp().masked_fill(logits < floor, 0)
        grad = (logits - total).exp() * by_total + nucleus * by_kept
    is_target = torch.arange(logits.shape[1], device=logits.device) == columns
    out.copy_(torch.where(is_target, grad + by_picked, grad))


class _HeadScores(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        head: Tensor,
        targets: Tensor,
        sampling: Sampling,
        chunks: list[slice],
        part: HeadSlice,
    ) -> tuple[Tensor, Tensor]:
        columns = targets[:, None] - part.first_id
        here = (columns >= 0) & (columns < len(head))
        columns = columns * here
        picked, total, kept, floor = (
            hidden.new_full((len(hidden), 1), NEVER, dtype=torch.float32) for _ in range(4)
        )
        for rows in chunks:
            logits = logits_of(hidden[rows], head, sampling.temperature, part)
            picked[rows] = logits.gather(-1, columns[rows])
            total[rows] = kept[rows] = _total(logits, None)
            if sampling.filters:
                floor[rows] = sampling.nucleus_floor(part.join(logits))
                kept[rows] = _total(logits, floor[rows])
            del logits
        ctx.save_for_backward(hidden, head, columns, torch.cat([total, kept], dim=1), floor)
        ctx.sampling, ctx.chunks, ctx.part = sampling, chunks, part
        ctx.mark_non_differentiable(floor)
        return torch.cat([picked.masked_fill_(~here, NEVER), total, kept], dim=1), floor

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        hidden, head, columns, totals, floor = ctx.saved_tensors
        sampling, pull = ctx.sampling, grads[0] / ctx.sampling.temperature
        hidden_grad = torch.empty_like(hidden)
        head_grad = torch.zeros_like(head, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        for rows in ctx.chunks:
            logits = logits_of(hidden[rows], head, sampling.temperature, ctx.part)
            lowest = floor[rows] if sampling.filters else None
            grad = torch.empty_like(logits, dtype=head.dtype)
            _logits_grad(logits, columns[rows], totals[rows], lowest, pull[rows], grad)
            hidden_grad[rows] = grad @ head
            if head_grad is not None:
                matmul_float32(grad.T, hidden[rows], onto=head_grad)
            del logits, grad
        head_grad = None if head_grad is None else head_grad.to(head.dtype)
        return hidden_grad, head_grad, None, None, None, None
