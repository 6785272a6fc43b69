"""This module fuses the head with the log-softmax, and spends memory to avoid a matmul.

It is for a rank that has the whole vocabulary and memory to spare, and it applies no top-k or
top-p. The forward pass computes and keeps the gradient of the logits, which in bfloat16 takes two
bytes per target and vocabulary entry. The backward pass is then two matmuls, where
`logprobs_chunked.head_scores` needs three and a pass over the logits.
"""

from typing import Any

import torch
from torch import Tensor

from nemo_rl.kernels.logits import HeadSlice, chunks_of, log_sum_exp, logits_of, matmul_float32
from nemo_rl.kernels.selection import compile_on_cuda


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


class _SavedLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, head: Tensor, targets: Tensor, temperature: float, vocab_size: int
    ) -> Tensor:
        logprobs = hidden.new_empty(len(hidden), dtype=torch.float32)
        dlogits = hidden.new_empty(len(hidden), len(head))
        for chunk in chunks_of(hidden, len(head)):
            logprobs[chunk, None] = _logprobs_and_dlogits(
                logits_of(hidden[chunk], head, temperature, HeadSlice(0, vocab_size)),
                targets[chunk, None],
                dlogits[chunk],
            )
        ctx.save_for_backward(hidden, head, dlogits)
        ctx.temperature = temperature
        return logprobs

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        hidden, head, dlogits = ctx.saved_tensors
        scaled_grad = grad_output[:, None] / ctx.temperature
        hidden_grad = (scaled_grad * matmul_float32(dlogits, head)).to(hidden.dtype)
        if not ctx.needs_input_grad[1]:
            return hidden_grad, None, None, None, None
        return hidden_grad, dlogits.T @ (scaled_grad * hidden).to(hidden.dtype), None, None, None
