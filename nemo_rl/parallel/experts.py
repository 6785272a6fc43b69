"""Expert parallelism (EP) takes each token to the ranks of its experts, and brings it back."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nemo_rl.kernels.compiling import graph_break
from nemo_rl.parallel.collectives import ALONE, Axis
from nemo_rl.parallel.shards import ShardSpecs, shard_parameter


class RoutedExperts(nn.Module):
    """This layer dispatches tokens to their experts, and combines the experts' outputs.

    Every parameter is [experts, ...]. A subclass says what the experts compute.
    """

    count: int
    """This is the number of experts on all ranks together."""
    ep: Axis = ALONE

    def __init__(self) -> None:
        super().__init__()
        self.sort: Callable[[Tensor, int], tuple[Tensor, Tensor, Tensor]] = sort_by_expert

    def compute(self, tokens: Tensor, counts: Tensor) -> Tensor:
        """Apply this rank's experts to `tokens` [sum(counts), width], which are sorted by expert.

        Local expert e has `counts[e]` of them, and at least one.
        """
        raise NotImplementedError

    def shard_over(self, ep: Axis) -> ShardSpecs:
        """Keep only this rank's experts, and return how each parameter was sharded."""
        self.ep = ep
        specs: ShardSpecs = {}
        for name in dict(self.named_parameters()):
            specs |= shard_parameter(self, name, 0, ep)
        return specs

    def forward(self, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """Send `hidden` [tokens, width] to the experts `chosen` [tokens, top_k].

        Return the sum of their outputs [tokens, width], each multiplied by its entry of `weights`.
        """
        top_k = chosen.shape[1]
        # A few all-zero tokens visit every expert, since a grouped matmul may leave the result of
        # an empty group unwritten.
        fillers = -(-self.count // top_k)
        filler_experts = torch.arange(fillers * top_k, device=chosen.device) % self.count
        experts = torch.cat([chosen.flatten(), filler_experts])
        counts, order, inverse = self.sort(experts, self.count)
        tokens = _Permute.apply(F.pad(hidden, (0, 0, 0, fillers)), order, inverse, top_k)
        outputs = (
            self.compute(tokens, counts) if self.ep.size == 1 else self._dispatch(tokens, counts)
        )
        outputs = _Permute.apply(outputs, inverse, order, 1).unflatten(0, (-1, top_k))[:-fillers]
        mixed: Tensor = (outputs * weights[..., None].to(outputs.dtype)).sum(1)
        return mixed

    @graph_break
    def _dispatch(self, tokens: Tensor, counts: Tensor) -> Tensor:
        """Send sorted `tokens` to their experts' ranks by all-to-all, compute, and send back."""
        ep = self.ep
        arriving = ep.all_to_all(counts).view(ep.size, -1)  # [senders, local experts]
        sent, received = torch.stack([counts.view(ep.size, -1), arriving]).sum(-1).tolist()
        local_experts = torch.arange(arriving.shape[1], device=tokens.device).repeat(ep.size)
        experts = local_experts.repeat_interleave(arriving.flatten(), output_size=sum(received))
        order, inverse = _sorting(experts)
        tokens = _Permute.apply(ep.all_to_all(tokens, sent, received), order, inverse, 1)
        outputs = _Permute.apply(self.compute(tokens, arriving.sum(0)), inverse, order, 1)
        return ep.all_to_all(outputs, received, sent)


def sort_by_expert(experts: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Sort `experts` [choices], which holds ids below `count`.

    Return how often each id occurs [count], the indices that sort the ids stably [choices], and the
    indices that undo that sort [choices].
    """
    counts = experts.new_zeros(count).index_add_(0, experts, torch.ones_like(experts))
    return counts, *_sorting(experts)


def _sorting(keys: Tensor) -> tuple[Tensor, Tensor]:
    """Return the order that sorts `keys`, and its inverse."""
    order = keys.argsort(stable=True)
    positions = torch.arange(len(keys), device=keys.device)
    return order, torch.empty_like(order).scatter_(0, order, positions)


class _Permute(torch.autograd.Function):
    """This repeats each token and reorders the copies.

    Its backward pass is a gather and a sum, where that of plain indexing would use atomic adds.
    """

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, order: Tensor, inverse: Tensor, repeats: int) -> Tensor:
        ctx.save_for_backward(inverse)
        ctx.repeats = repeats
        return tokens.index_select(0, order // repeats)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad = grad.index_select(0, ctx.saved_tensors[0])
        grad = grad.unflatten(0, (-1, ctx.repeats)).sum(1) if ctx.repeats > 1 else grad
        return grad, None, None, None
