"""The head and the log-softmax in one, a chunk of tokens at a time.

No [tokens, vocab] tensor outlives its chunk: the backward pass computes the logits again.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nemo_rl.kernels.sampling import Sampling

_LOGITS_PER_CHUNK = 2**27
_NEVER = -1e30  # Its exponential is 0, but unlike -inf it gives no NaN when subtracted from itself.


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


@dataclass(frozen=True)
class HeadSlice:
    """Which rows of the head are at hand. Any past `vocab_size` are padding."""

    first_id: int
    vocab_size: int
    join: Callable[[Tensor], Tensor] = lambda logits: logits
    """From these rows' logits [tokens, rows] to all of them. Only top-k and top-p need that."""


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
    width = part.vocab_size if sampling.filters else len(head)
    chunk_size = chunk_size or max(1, _LOGITS_PER_CHUNK // width)
    scores, floor = _HeadScores.apply(hidden, head, targets, sampling, chunk_size, part)
    return scores, floor


def _matmul_float32(left: Tensor, right: Tensor) -> Tensor:
    """On a GPU the float32 accumulator is returned as it is, not rounded to bfloat16."""
    if left.is_cuda and left.dtype != torch.float32:
        return torch.mm(left, right, out_dtype=torch.float32)
    return torch.mm(left, right).float()


def _logits(hidden: Tensor, head: Tensor, temperature: float, part: HeadSlice) -> Tensor:
    logits = _matmul_float32(hidden, head.T)
    logits = logits if temperature == 1 else logits.div_(temperature)
    logits[:, max(part.vocab_size - part.first_id, 0) :] = _NEVER
    return logits


class _HeadScores(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        head: Tensor,
        targets: Tensor,
        sampling: Sampling,
        chunk_size: int,
        part: HeadSlice,
    ) -> tuple[Tensor, Tensor]:
        columns = targets[:, None] - part.first_id
        here = (columns >= 0) & (columns < len(head))
        columns = columns * here
        picked, total, kept, floor = (
            hidden.new_full((len(hidden), 1), _NEVER, dtype=torch.float32) for _ in range(4)
        )
        chunks = [slice(start, start + chunk_size) for start in range(0, len(hidden), chunk_size)]
        for rows in chunks:
            logits = _logits(hidden[rows], head, sampling.temperature, part)
            picked[rows] = logits.gather(-1, columns[rows])
            total[rows] = kept[rows] = logits.logsumexp(-1, keepdim=True)
            if sampling.filters:
                floor[rows] = sampling.nucleus_floor(part.join(logits))
                logits.masked_fill_(logits < floor[rows], _NEVER)
                kept[rows] = logits.logsumexp(-1, keepdim=True)
        ctx.save_for_backward(hidden, head, columns, total, kept, floor)
        ctx.sampling, ctx.chunks, ctx.part = sampling, chunks, part
        ctx.mark_non_differentiable(floor)
        return torch.cat([picked.masked_fill_(~here, _NEVER), total, kept], dim=1), floor

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        hidden, head, columns, total, kept, floor = ctx.saved_tensors
        by_picked, by_total, by_kept = (grads[0] / ctx.sampling.temperature).split(1, dim=1)
        hidden_grad = torch.empty_like(hidden)
        head_grad = torch.zeros_like(head, dtype=torch.float32)
        for rows in ctx.chunks:
            logits = _logits(hidden[rows], head, ctx.sampling.temperature, ctx.part)
            if ctx.sampling.filters:
                nucleus = (logits - kept[rows]).exp_().masked_fill_(logits < floor[rows], 0)
                grad = logits.sub_(total[rows]).exp_().mul_(by_total[rows])
                grad.addcmul_(nucleus, by_kept[rows])
            else:
                grad = logits.sub_(total[rows]).exp_().mul_(by_total[rows] + by_kept[rows])
            grad = grad.scatter_add_(-1, columns[rows], by_picked[rows]).to(head.dtype)
            hidden_grad[rows] = grad @ head
            head_grad += _matmul_float32(grad.T, hidden[rows])
        return hidden_grad, head_grad.to(head.dtype), None, None, None, None
