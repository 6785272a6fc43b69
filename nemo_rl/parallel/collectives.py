"""An `Axis` runs differentiable collectives on the first dimension of plain tensors.

A collective is a linear map, and its backward pass is the adjoint (the transpose) of that map. For
example, the backward pass of an all-gather is a reduce-scatter. So when several ranks hold copies
of a tensor, its true gradient is the sum of the copies' gradients. That is so for weights and
activations alike, and no layer needs a special case.

Every rank must keep every collective in its autograd graph, or the backward pass hangs.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor
from torch.autograd import Function

GROUP_TIMEOUT = timedelta(days=7)
"""Process groups wait this long, since the controller ends a hang at `hang_timeout_seconds`."""

T = TypeVar("T")
_Collective = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Axis:
    """An axis is a group of ranks that includes this one, such as its TP or CP ranks.

    By default it is this rank alone, and its collectives do nothing.
    """

    size: int = 1
    rank: int = 0
    group: dist.ProcessGroup | None = None

    def local_chunk(self, full: Tensor) -> Tensor:
        """Return this rank's chunk [n, ...] of `full` [size * n, ...], with no communication."""
        return full if self.size == 1 else full.unflatten(0, (self.size, -1))[self.rank]

    def all_gather(self, shard: Tensor) -> Tensor:
        """Concatenate every rank's `shard` [n, ...] into [size * n, ...], on every rank."""
        return self._differentiable(shard, self._all_gather, self._reduce_scatter)

    def all_reduce(self, term: Tensor) -> Tensor:
        """Return the sum of every rank's `term`, on every rank."""
        return self._differentiable(term, self._all_reduce, self._all_reduce)

    def reduce_scatter(self, term: Tensor) -> Tensor:
        """Return `local_chunk(all_reduce(term))`, for half the traffic."""
        return self._differentiable(term, self._reduce_scatter, self._all_gather)

    def all_to_all(
        self, tensor: Tensor, sent: list[int] | None = None, received: list[int] | None = None
    ) -> Tensor:
        """Send rank r the next `sent[r]` entries of `tensor`, and get `received[r]` from it.

        By default every rank sends and gets equal chunks.
        """
        there = partial(self._all_to_all, sent, received)
        back = partial(self._all_to_all, received, sent)
        return self._differentiable(tensor, there, back)

    def gather_objects(self, value: T) -> list[T]:
        """Return every rank's `value`, which must be small and can be pickled, on every rank."""
        gathered: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(gathered, value, group=self.group)
        return gathered

    def start_transfers(
        self, sent: Sequence[tuple[Tensor, int]], received: Sequence[tuple[Tensor, int]]
    ) -> list[dist.Work]:
        """Start to send and to receive tensors. Each is paired with the rank at the other end.

        Keep the tensors until the results have been waited for. No gradient flows through them.
        """
        return dist.batch_isend_irecv(
            [
                dist.P2POp(operation, tensor, group=self.group, group_peer=peer)
                for operation, transfers in ((dist.isend, sent), (dist.irecv, received))
                for tensor, peer in transfers
            ]
        )

    def swap(self, own: Tensor, peers: Sequence[int]) -> list[Tensor]:
        """Send `own` to each of `peers`, and return what each sends back by the same call."""
        received = [(own.new_empty(own.shape), peer) for peer in peers]
        for transfer in self.start_transfers([(own, peer) for peer in peers], received):
            transfer.wait()
        return [tensor for tensor, _ in received]

    def _differentiable(
        self, tensor: Tensor, collective: _Collective, adjoint: _Collective
    ) -> Tensor:
        result: Tensor = (
            tensor if self.size == 1 else _WithAdjoint.apply(tensor, collective, adjoint)
        )
        return result

    def _all_gather(self, shard: Tensor) -> Tensor:
        full = shard.new_empty(self.size * len(shard), *shard.shape[1:])
        dist.all_gather_single(full, shard, group=self.group)
        return full

    def _all_reduce(self, term: Tensor) -> Tensor:
        total = term.clone()
        dist.all_reduce(total, group=self.group)
        return total

    def _reduce_scatter(self, term: Tensor) -> Tensor:
        shard = term.new_empty(len(term) // self.size, *term.shape[1:])
        dist.reduce_scatter_single(shard, term, group=self.group)
        return shard

    def _all_to_all(
        self, sent: list[int] | None, received: list[int] | None, tensor: Tensor
    ) -> Tensor:
        arrived = tensor.new_empty(
            len(tensor) if received is None else sum(received), *tensor.shape[1:]
        )
        dist.all_to_all_single(arrived, tensor, received, sent, group=self.group)
        return arrived


ALONE = Axis()


class _WithAdjoint(Function):
    """This applies a linear map in the forward pass, and a given adjoint in the backward pass."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, collective: _Collective, adjoint: _Collective) -> Tensor:
        ctx.adjoint = adjoint
        return collective(tensor.contiguous())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.adjoint(grad.contiguous()), None, None


def counted_once(result: Tensor, axis: Axis) -> Tensor:
    """Return `result`, but divide its gradient by the size of `axis`.

    Use it where every rank of `axis` goes on to compute the same loss from `result`. Their
    gradients are summed, so the loss would otherwise count once for each rank.
    """
    copy: Tensor = _WithAdjoint.apply(result, Tensor.clone, lambda grad: grad / axis.size)
    return copy
