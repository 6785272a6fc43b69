"""The default dispatcher copies a token for each of its experts, and sends the copies by NCCL."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_rl.kernels.compiling import graph_break
from nemo_rl.parallel.dispatch.base import LocalExperts

Sort = Callable[[Tensor, int], tuple[Tensor, Tensor, Tensor]]


class AllToAllDispatcher:
    """This `Dispatcher` allocates only for the tokens that come, so the host waits for their count.

    With no EP it only sorts the tokens, and the host does not wait.
    """

    def __init__(self, sort: Sort | None = None) -> None:
        self._sort = sort or sort_by_expert

    def start(self, experts: LocalExperts, hidden: Tensor, chosen: Tensor) -> None:
        """Do nothing, since the host would have to wait before any token could be sent."""

    def run(
        self, experts: LocalExperts, hidden: Tensor, chosen: Tensor, weights: Tensor, started: None
    ) -> Tensor:
        top_k = chosen.shape[1]
        # A few all-zero tokens visit every expert, since a grouped matmul may leave the result of
        # an empty group unwritten.
        fillers = -(-experts.count // top_k)
        filler_ids = torch.arange(fillers * top_k, device=chosen.device) % experts.count
        counts, order, inverse = self._sort(
            torch.cat([chosen.flatten(), filler_ids]), experts.count
        )
        tokens = _Permute.apply(F.pad(hidden, (0, 0, 0, fillers)), order, inverse, top_k)
        if experts.ep.size == 1:
            outputs = experts.compute(tokens, counts)
        else:
            outputs = _compute_on_their_ranks(experts, tokens, counts)
        outputs = _Permute.apply(outputs, inverse, order, 1).unflatten(0, (-1, top_k))[:-fillers]
        mixed: Tensor = (outputs * weights[..., None].to(outputs.dtype)).sum(1)
        return mixed


@graph_break
def _compute_on_their_ranks(experts: LocalExperts, tokens: Tensor, counts: Tensor) -> Tensor:
    """Send sorted `tokens` to their experts' ranks by all-to-all, compute, and send back."""
    ep = experts.ep
    arriving = ep.all_to_all(counts).view(ep.size, -1)  # [senders, local experts]
    sent, received = torch.stack([counts.view(ep.size, -1), arriving]).sum(-1).tolist()
    local_ids = torch.arange(arriving.shape[1], device=tokens.device).repeat(ep.size)
    ids = local_ids.repeat_interleave(arriving.flatten(), output_size=sum(received))
    order, inverse = _sorting(ids)
    tokens = _Permute.apply(ep.all_to_all(tokens, sent, received), order, inverse, 1)
    outputs = _Permute.apply(experts.compute(tokens, arriving.sum(0)), inverse, order, 1)
    return ep.all_to_all(outputs, received, sent)


def sort_by_expert(experts: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Sort `experts` [choices], which holds ids below `count`.

    Return how often each id occurs [count], the indices that sort the ids stably [choices], and the
    indices that undo that sort [choices].
    """
    # The compiler adds 32-bit integers atomically. For 64 bits it would sort the ids once more.
    ones = torch.ones_like(experts, dtype=torch.int32)
    return ones.new_zeros(count).index_add_(0, experts, ones).long(), *_sorting(experts)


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
