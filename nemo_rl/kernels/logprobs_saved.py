"""The head and the log-softmax for a rank that has the whole vocabulary and memory to spare.

It keeps the gradient of the logits, two bytes for each target and row of the head. The backward
pass is then two matmuls, where `head_scores` needs three and a pass over the logits.
"""

from typing import Any

import torch
from torch import Tensor

from nemo_rl.kernels.logits import HeadSlice, chunks_of, log_sum_exp, logits_of, matmul_float32
from nemo_rl.kernels.selection import compile_on_cuda


def kept_logprobs(
    hidden: Tensor, head: Tensor, targets: Tensor, temperature: float, vocab_size: int
) -> Tensor:
    """[targets] `hidden` [targets, width] predicts `targets` through `head` [rows, width]."""
    logprobs: Tensor = _KeptHead.apply(hidden, head, targets, temperature, vocab_size)
    return logprobs


@compile_on_cuda
def _logprobs_and_slopes(logits: Tensor, targets: Tensor, slopes: Tensor) -> Tensor:
    """One minus a probability is taken before rounding, or a likely target's would be lost."""
    total = log_sum_exp(logits)
    is_target = torch.arange(logits.shape[1], device=logits.device) == targets
    slopes.copy_(is_target.float() - (logits - total).exp())
    return logits.gather(1, targets) - total


class _KeptHead(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, head: Tensor, targets: Tensor, temperature: float, vocab_size: int
    ) -> Tensor:
        logprobs = hidden.new_empty(len(hidden), 1, dtype=torch.float32)
        slopes = hidden.new_empty(len(hidden), len(head))
        for rows in chunks_of(hidden, len(head)):
            logprobs[rows] = _logprobs_and_slopes(
                logits_of(hidden[rows], head, temperature, HeadSlice(0, vocab_size)),
                targets[rows, None],
                slopes[rows],
            )
        ctx.save_for_backward(hidden, head, slopes)
        ctx.temperature = temperature
        return logprobs[:, 0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, head, slopes = ctx.saved_tensors
        pull = grad[:, None] / ctx.temperature
        hidden_grad = (pull * matmul_float32(slopes, head)).to(hidden.dtype)
        if not ctx.needs_input_grad[1]:
            return hidden_grad, None, None, None, None
        return hidden_grad, slopes.T @ (pull * hidden).to(hidden.dtype), None, None, None
