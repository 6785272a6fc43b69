"""Expert parallelism: taking each token to the experts that it chose, and bringing it back."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nemo_rl.kernels.compiling import graph_break
from nemo_rl.parallel.collectives import ALONE, Axis
from nemo_rl.parallel.shards import ShardSpecs, shard_parameter


class RoutedExperts(nn.Module):
    """Every parameter is [experts, ...]. A subclass says what the experts compute."""

    count: int
    ep: Axis = ALONE

    def __init__(self) -> None:
        super().__init__()
        self.sort: Callable[[Tensor, int], tuple[Tensor, Tensor, Tensor]] = sort_by_expert

    def compute(self, rows: Tensor, counts: Tensor) -> Tensor:
        """`rows` has `counts[e]` rows, at least one, for each of this rank's experts in turn."""
        raise NotImplementedError

    def spread_over(self, ep: Axis) -> ShardSpecs:
        self.ep = ep
        pieces: ShardSpecs = {}
        for name in dict(self.named_parameters()):
            pieces |= shard_parameter(self, name, 0, ep)
        return pieces

    def forward(self, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """`hidden` [tokens, width] goes to the experts `chosen` [tokens, top_k]."""
        top_k = chosen.shape[1]
        # A few zero tokens visit every expert: a grouped matmul need not write an empty group.
        fillers = -(-self.count // top_k)
        everyone = torch.arange(fillers * top_k, device=chosen.device) % self.count
        experts = torch.cat([chosen.flatten(), everyone])
        counts, order, back = self.sort(experts, self.count)
        rows = _Permute.apply(F.pad(hidden, (0, 0, 0, fillers)), order, back, top_k)
        outputs = self.compute(rows, counts) if self.ep.size == 1 else self._dispatch(rows, counts)
        outputs = _Permute.apply(outputs, back, order, 1).unflatten(0, (-1, top_k))[:-fillers]
        mixed: Tensor = (outputs * weights[..., None].to(outputs.dtype)).sum(1)
        return mixed

    @graph_break
    def _dispatch(self, rows: Tensor, counts: Tensor) -> Tensor:
        ep = self.ep
        arriving = ep.all_to_all(counts).view(ep.size, -1)  # [senders, own experts]
        sent, received = torch.stack([counts.view(ep.size, -1), arriving]).sum(-1).tolist()
        own = torch.arange(arriving.shape[1], device=rows.device).repeat(ep.size)
        experts = own.repeat_interleave(arriving.flatten(), output_size=sum(received))
        order, back = _sorting(experts)
        rows = _Permute.apply(ep.all_to_all(rows, sent, received), order, back, 1)
        outputs = _Permute.apply(self.compute(rows, arriving.sum(0)), back, order, 1)
        return ep.all_to_all(outputs, received, sent)


def sort_by_expert(experts: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """How often each of `count` experts is in `experts`, the order that sorts it, and back."""
    counts = experts.new_zeros(count).index_add_(0, experts, torch.ones_like(experts))
    return counts, *_sorting(experts)


def _sorting(keys: Tensor) -> tuple[Tensor, Tensor]:
    """The order that sorts `keys`, and its inverse."""
    order = keys.argsort(stable=True)
    places = torch.arange(len(keys), device=keys.device)
    return order, torch.empty_like(order).scatter_(0, order, places)


class _Permute(torch.autograd.Function):
    """Repeat each row, and reorder. Indexing would add its gradient atomically."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: Tensor, back: Tensor, repeats: int) -> Tensor:
        ctx.save_for_backward(back)
        ctx.repeats = repeats
        return rows.index_select(0, order // repeats)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad = grad.index_select(0, ctx.saved_tensors[0])
        grad = grad.unflatten(0, (-1, ctx.repeats)).sum(1) if ctx.repeats > 1 else grad
        return grad, None, None, None
