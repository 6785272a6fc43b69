"""The head and the log-softmax in one, a chunk of tokens at a time.

No [tokens, vocab] tensor outlives its chunk: the backward pass computes the logits again.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from nemo_rl.kernels.sampling import Sampling

_LOGITS_PER_CHUNK = 2**27


class Logprobs(NamedTuple):
    """[targets] each, at the sampling temperature."""

    sampled: Tensor
    """Normalised over the tokens that top-k and top-p keep; finite for the others too."""
    unfiltered: Tensor
    """Normalised over the whole vocabulary."""
    in_nucleus: Tensor
    """Whether top-k and top-p keep the target."""


def target_logprobs(
    hidden: Tensor, head: Tensor, targets: Tensor, sampling: Sampling, chunk_size: int | None = None
) -> Logprobs:
    """`hidden` [targets, width] predicts `targets` [targets] through `head` [vocab, width]."""
    chunk_size = chunk_size or max(1, _LOGITS_PER_CHUNK // len(head))
    return Logprobs(*_TargetLogprobs.apply(hidden, head, targets, sampling, chunk_size))


def _matmul_float32(left: Tensor, right: Tensor) -> Tensor:
    """On a GPU the float32 accumulator is returned as it is, not rounded to bfloat16."""
    if left.is_cuda and left.dtype != torch.float32:
        return torch.mm(left, right, out_dtype=torch.float32)
    return torch.mm(left, right).float()


def _logits(hidden: Tensor, head: Tensor, temperature: float) -> Tensor:
    logits = _matmul_float32(hidden, head.T)
    return logits if temperature == 1 else logits.div_(temperature)


class _TargetLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, head: Tensor, targets: Tensor, sampling: Sampling, chunk_size: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        picked, total, kept, floor = (
            hidden.new_full((len(hidden), 1), -torch.inf, dtype=torch.float32) for _ in range(4)
        )
        chunks = [slice(start, start + chunk_size) for start in range(0, len(hidden), chunk_size)]
        for rows in chunks:
            logits = _logits(hidden[rows], head, sampling.temperature)
            picked[rows] = logits.gather(-1, targets[rows, None])
            total[rows] = kept[rows] = logits.logsumexp(-1, keepdim=True)
            if sampling.filters:
                floor[rows] = sampling.nucleus_floor(logits)
                logits.masked_fill_(logits < floor[rows], -torch.inf)
                kept[rows] = logits.logsumexp(-1, keepdim=True)
        ctx.save_for_backward(hidden, head, targets, total, kept, floor)
        ctx.sampling, ctx.chunks = sampling, chunks
        # Not `>=`: a NaN must count as inside, so that it reaches the gradient and is noticed.
        in_nucleus = ~(picked < floor)[:, 0]
        ctx.mark_non_differentiable(in_nucleus)
        return (picked - kept)[:, 0], (picked - total)[:, 0], in_nucleus

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor, None, None, None]:
        hidden, head, targets, total, kept, floor = ctx.saved_tensors
        by_sampled, by_unfiltered = (grad[:, None] / ctx.sampling.temperature for grad in grads[:2])
        by_both = by_sampled + by_unfiltered
        hidden_grad = torch.empty_like(hidden)
        head_grad = torch.zeros_like(head, dtype=torch.float32)
        for rows in ctx.chunks:
            logits = _logits(hidden[rows], head, ctx.sampling.temperature)
            if ctx.sampling.filters:
                nucleus = (logits - kept[rows]).exp_().masked_fill_(logits < floor[rows], 0)
                grad = logits.sub_(total[rows]).exp_().mul_(-by_unfiltered[rows])
                grad.addcmul_(nucleus, -by_sampled[rows])
            else:
                grad = logits.sub_(total[rows]).exp_().mul_(-by_both[rows])
            grad = grad.scatter_add_(-1, targets[rows, None], by_both[rows]).to(head.dtype)
            hidden_grad[rows] = grad @ head
            head_grad += _matmul_float32(grad.T, hidden[rows])
        return hidden_grad, head_grad.to(head.dtype), None, None, None
