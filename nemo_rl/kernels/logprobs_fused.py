"""This module computes `head_scores` with the kernel of `head_triton`, with no top-k or top-p."""

from typing import Any

import torch
from torch import Tensor

from nemo_rl.kernels.head_triton import Logits
from nemo_rl.kernels.logits import HeadSlice, gradients_by_chunk


class FusedScores(torch.autograd.Function):
    """This gives [targets, 2]: the target's logit or `NEVER`, and the shard's log-sum-exp."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        head: Tensor,
        targets: Tensor,
        temperature: float,
        chunks: list[slice],
        head_slice: HeadSlice,
    ) -> Tensor:
        columns = targets - head_slice.first_id
        ctx.settings = temperature, head_slice.vocab_size - head_slice.first_id
        by_chunk = (Logits(hidden[it], head, columns[it], *ctx.settings).scores() for it in chunks)
        target_logit, others_lse = map(torch.cat, zip(*by_chunk, strict=True))
        lse = torch.logaddexp(target_logit, others_lse)
        ctx.save_for_backward(hidden, head, columns, target_logit, lse)
        ctx.chunks = chunks
        return torch.stack([target_logit, lse], dim=1)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        hidden, head, columns, target_logit, lse = ctx.saved_tensors
        target_grad, lse_grad = (grad_output.T / ctx.settings[0]).contiguous()
        # The two terms nearly cancel for a likely target, so they are added before the rounding.
        # A target in another shard adds 0 to column 0.
        in_shard = (columns >= 0) & (columns < len(head))
        at_target = torch.where(in_shard, target_grad + lse_grad * (target_logit - lse).exp(), 0)
        places, at_target = (columns * in_shard)[:, None], at_target.to(head.dtype)[:, None]

        def dlogits_of(chunk: slice) -> Tensor:
            logits = Logits(hidden[chunk], head, columns[chunk], *ctx.settings)
            dlogits: Tensor = head.new_empty(len(logits.hidden), len(head))
            logits.write_exps(dlogits, lse[chunk], lse_grad[chunk])
            dlogits.scatter_add_(1, places[chunk], at_target[chunk])
            return dlogits

        found = gradients_by_chunk(hidden, head, ctx.chunks, dlogits_of, ctx.needs_input_grad[1])
        return *found, None, None, None, None
