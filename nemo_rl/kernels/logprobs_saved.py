"""This module fuses the head with the log-softmax, and spends memory to avoid a matmul.

It is for a rank that has the whole vocabulary and memory to spare, and it applies no top-k or
top-p. The forward pass computes and keeps the gradient of the logits, which in bfloat16 takes two
bytes per target and vocabulary entry. The backward pass is then two matmuls, where
`logprobs_chunked.head_scores` needs three and a pass over the logits.
"""

from typing import Any

import torch
from torch import Tensor

from nemo_rl.kernels.logits import (
    HeadSlice,
    chunks_of,
    fuses_head,
    log_sum_exp,
    logits_of,
    matmul_float32,
)
from nemo_rl.kernels.selection import compile_on_cuda

# `_fused` keeps rows that are up to e to this power times the gradient. The rest of bfloat16's
# range is left for the loss's gradient and the hidden states, which are divided by as much.
_MOST_SCALING = 40


def saved_logprobs(
    hidden: Tensor, head: Tensor, targets: Tensor, temperature: float, vocab_size: int
) -> Tensor:
    """Return log_softmax(hidden @ head.T / temperature) at each target id, as [targets].

    `hidden` is [targets, width], `targets` is [targets], and `head` is [vocab, width]. Rows of
    `head` from `vocab_size` on are padding.
    """
    logprobs: Tensor = _SavedLogprobs.apply(hidden, head, targets, temperature, vocab_size)
    return logprobs


@compile_on_cuda
def _logprobs_and_dlogits(logits: Tensor, targets: Tensor, dlogits: Tensor) -> Tensor:
    """Return the log-probabilities [tokens, 1], and fill `dlogits` [tokens, vocab].

    dlogits = one_hot(target) - softmax(logits). The subtraction comes before the rounding to the
    dtype of `dlogits`, or the small gradient of a likely target would be lost.
    """
    lse = log_sum_exp(logits)
    is_target = torch.arange(logits.shape[1], device=logits.device) == targets
    dlogits.copy_(is_target.float() - (logits - lse).exp())
    return logits.gather(1, targets) - lse


def _in_chunks(
    hidden: Tensor, head: Tensor, targets: Tensor, temperature: float, vocab_size: int, kept: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the log-probabilities, and the `factors` for which dlogits = factors * `kept`."""
    logprobs = hidden.new_empty(len(hidden), dtype=torch.float32)
    for chunk in chunks_of(hidden, len(head)):
        logprobs[chunk, None] = _logprobs_and_dlogits(
            logits_of(hidden[chunk], head, temperature, HeadSlice(0, vocab_size)),
            targets[chunk, None],
            kept[chunk],
        )
    return logprobs, torch.ones_like(logprobs)


def _fused(
    hidden: Tensor, head: Tensor, targets: Tensor, temperature: float, vocab_size: int, kept: Tensor
) -> tuple[Tensor, Tensor]:
    """Do the same in one kernel, which must write a row before the row's normalizer is known.

    So it keeps exp(logit - offset), where the offset is about the target's logit. If a target is
    so unlikely that this grows too large, the kernel runs again with the normalizer as the offset.
    """
    from nemo_rl.kernels.head_triton import Logits  # Only Linux has Triton.

    logits = Logits(hidden, head, targets, temperature, vocab_size)
    offsets = (hidden * head.index_select(0, targets)).sum(1, dtype=torch.float32) / temperature
    target_logit, others_lse = logits.scores(kept, offsets)
    lse = torch.logaddexp(target_logit, others_lse)
    is_far = (lse - offsets).abs() > _MOST_SCALING
    offsets = torch.where(is_far, lse, offsets)
    logits.write_exps(kept, offsets, only_if=is_far.any())
    # The target's gradient is the others' probability, which 1 - its own would lose if it is small.
    kept.scatter_(1, targets[:, None], -(others_lse - offsets).exp().to(kept.dtype)[:, None])
    return target_logit - lse, -(offsets - lse).exp()


class _SavedLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, head: Tensor, targets: Tensor, temperature: float, vocab_size: int
    ) -> Tensor:
        kept = hidden.new_empty(len(hidden), len(head))
        compute = _fused if fuses_head(hidden, head) else _in_chunks
        logprobs, factors = compute(hidden, head, targets, temperature, vocab_size, kept)
        ctx.save_for_backward(hidden, head, kept, factors / temperature)
        return logprobs

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        hidden, head, kept, factors = ctx.saved_tensors
        scaled_grad = (grad_output * factors)[:, None]
        hidden_grad = (scaled_grad * matmul_float32(kept, head)).to(hidden.dtype)
        if not ctx.needs_input_grad[1]:
            return hidden_grad, None, None, None, None
        return hidden_grad, kept.T @ (scaled_grad * hidden).to(hidden.dtype), None, None, None
