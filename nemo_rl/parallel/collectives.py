"""Collectives over one axis of the mesh, on the first dimension of plain tensors.

The backward pass of each is its exact adjoint. So the gradient of a tensor that several ranks hold
is the sum of theirs, whether it is a weight or an activation, and no layer needs a special case.

Every rank must keep every collective in its autograd graph, or the backward pass hangs.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.autograd import Function

_Move = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Axis:
    """The ranks that differ from this one along one axis. By default, this rank alone."""

    size: int = 1
    rank: int = 0
    group: dist.ProcessGroup | None = None

    def local_chunk(self, whole: Tensor) -> Tensor:
        """[size * n, ...] to this rank's [n, ...]."""
        return whole if self.size == 1 else whole.unflatten(0, (self.size, -1))[self.rank]

    def all_gather(self, part: Tensor) -> Tensor:
        """[n, ...] to everyone's [size * n, ...]."""
        return self._linear(part, self._all_gather, self._reduce_scatter)

    def all_reduce(self, term: Tensor) -> Tensor:
        return self._linear(term, self._all_reduce, self._all_reduce)

    def reduce_scatter(self, term: Tensor) -> Tensor:
        """`local_chunk(all_reduce(term))`, for half the traffic."""
        return self._linear(term, self._reduce_scatter, self._all_gather)

    def all_to_all(
        self, rows: Tensor, sent: list[int] | None = None, received: list[int] | None = None
    ) -> Tensor:
        """Send rank r the next `sent[r]` rows, and get `received[r]`. By default, equal shares."""
        there, back = (
            partial(self._all_to_all, *it) for it in ((sent, received), (received, sent))
        )
        return self._linear(rows, there, back)

    def _linear(self, tensor: Tensor, move: _Move, adjoint: _Move) -> Tensor:
        moved: Tensor = tensor if self.size == 1 else _Linear.apply(tensor, move, adjoint)
        return moved

    def _all_gather(self, part: Tensor) -> Tensor:
        whole = part.new_empty(self.size * len(part), *part.shape[1:])
        dist.all_gather_into_tensor(whole, part, group=self.group)
        return whole

    def _all_reduce(self, term: Tensor) -> Tensor:
        total = term.clone()
        dist.all_reduce(total, group=self.group)
        return total

    def _reduce_scatter(self, term: Tensor) -> Tensor:
        part = term.new_empty(len(term) // self.size, *term.shape[1:])
        dist.reduce_scatter_tensor(part, term, group=self.group)
        return part

    def _all_to_all(
        self, sent: list[int] | None, received: list[int] | None, rows: Tensor
    ) -> Tensor:
        arrived = rows.new_empty(len(rows) if received is None else sum(received), *rows.shape[1:])
        dist.all_to_all_single(arrived, rows, received, sent, group=self.group)
        return arrived


ALONE = Axis()


class _Linear(Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, move: _Move, adjoint: _Move) -> Tensor:
        ctx.adjoint = adjoint
        return move(tensor.contiguous())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.adjoint(grad.contiguous()), None, None


def counted_once(result: Tensor, axis: Axis) -> Tensor:
    """For a result from which every rank of `axis` goes on to compute the same loss."""
    shared: Tensor = _Linear.apply(result, Tensor.clone, lambda grad: grad / axis.size)
    return shared
