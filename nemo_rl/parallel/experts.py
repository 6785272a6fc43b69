"""Expert parallelism: taking each token to the experts that it chose, and bringing it back."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nemo_rl.parallel.collectives import ALONE, Axis
from nemo_rl.parallel.pieces import Pieces, cut


class RoutedExperts(nn.Module):
    """Every parameter is [experts, ...]. A subclass says what the experts compute."""

    count: int
    ep: Axis = ALONE

    def compute(self, rows: Tensor, counts: Tensor) -> Tensor:
        """`rows` has `counts[e]` rows, at least one, for each of this rank's experts in turn."""
        raise NotImplementedError

    def spread_over(self, ep: Axis) -> Pieces:
        self.ep = ep
        pieces: Pieces = {}
        for name in dict(self.named_parameters()):
            pieces |= cut(self, name, 0, ep)
        return pieces

    def forward(self, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """`hidden` [tokens, width] goes to the experts `chosen` [tokens, top_k]."""
        tokens, top_k = chosen.shape
        # A few zero tokens visit every expert: a grouped matmul need not write an empty group.
        fillers = -(-self.count // top_k)
        everyone = torch.arange(fillers * top_k, device=chosen.device) % self.count
        experts = torch.cat([chosen.flatten(), everyone])
        counts = experts.new_zeros(self.count).index_add_(0, experts, torch.ones_like(experts))
        rows = F.pad(hidden, (0, 0, 0, fillers))
        outputs = _sorted_by(experts, rows, lambda rows: self._dispatch(rows, counts))
        outputs = outputs.view(tokens + fillers, top_k, -1)[:tokens]
        return (outputs * weights[..., None].to(outputs.dtype)).sum(1)

    def _dispatch(self, rows: Tensor, counts: Tensor) -> Tensor:
        ep = self.ep
        if ep.size == 1:
            return self.compute(rows, counts)
        arriving = ep.exchange(counts).view(ep.size, -1)  # [senders, own experts]
        sent, received = torch.stack([counts.view(ep.size, -1), arriving]).sum(-1).tolist()
        own = torch.arange(arriving.shape[1], device=rows.device).repeat(ep.size)
        experts = own.repeat_interleave(arriving.flatten(), output_size=sum(received))
        rows = ep.exchange(rows, sent, received)
        outputs = _sorted_by(experts, rows, lambda rows: self.compute(rows, arriving.sum(0)))
        return ep.exchange(outputs, received, sent)


def _sorted_by(keys: Tensor, rows: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
    """`function` of `rows` in the order of `keys`, of which each row has the same number."""
    order = keys.argsort(stable=True)
    back = torch.empty_like(order).scatter_(0, order, torch.arange(len(keys), device=keys.device))
    outputs: Tensor = _Permute.apply(function(_Permute.apply(rows, order, back)), back, order)
    return outputs


class _Permute(torch.autograd.Function):
    """Repeat each row equally often, and reorder. Indexing would add its gradient atomically."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: Tensor, back: Tensor) -> Tensor:
        ctx.save_for_backward(back)
        ctx.repeats = len(order) // len(rows)
        return rows.index_select(0, order // ctx.repeats)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        grad = grad.index_select(0, ctx.saved_tensors[0])
        return grad.unflatten(0, (-1, ctx.repeats)).sum(1) if ctx.repeats > 1 else grad, None, None
