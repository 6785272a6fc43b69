"""The fused dispatcher sends a token once to each rank that needs it.

The host does not wait to learn how many rows a rank's experts get, but allocates for the most that
they could. So no token is dropped, and no routing needs more memory. It holds those rows for only
one layer at a time, and computes them again in the backward pass.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from nemo_rl.errors import UserError
from nemo_rl.kernels.compiling import graph_break
from nemo_rl.kernels.expert_rows import activate, activation_gradients
from nemo_rl.parallel.dispatch.base import LocalExperts, SplitBackward
from nemo_rl.parallel.dispatch.exchange import Exchange, Transfer
from nemo_rl.parallel.dispatch.route import Route
from nemo_rl.parallel.mesh import Mesh


class Started:
    """This holds a dispatch that has begun, until it is taken. Compiled code cannot see inside."""

    def __init__(self, route: Route, rows: Transfer) -> None:
        self.pending = [(route, rows)]


class FusedDispatcher:
    """This `Dispatcher` serves all of a model's `blocks`. Every rank must create it together."""

    def __init__(self, mesh: Mesh, blocks: Sequence[nn.Module], device: torch.device) -> None:
        if "cpu" not in dist.get_backend_config(mesh.ep.group):
            raise UserError(
                "the fused dispatcher's hosts agree on sizes through the CPU; "
                'call init_process_group("cpu:gloo,cuda:nccl")'
            )
        self._mesh = mesh
        self._exchange = Exchange(mesh, device, mesh.layout.dispatcher_num_sms)
        self._most_tokens = 0
        self._most_by_row: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
        for block in blocks:
            block.register_forward_pre_hook(self._read_row, with_kwargs=True)

    @graph_break
    def start(self, experts: LocalExperts, hidden: Tensor, chosen: Tensor) -> Started:
        return Started(*self._start(experts, hidden, chosen, self._most_tokens))

    @graph_break
    def run(
        self,
        experts: LocalExperts,
        hidden: Tensor,
        chosen: Tensor,
        weights: Tensor,
        started: Started | None,
    ) -> Tensor:
        most_tokens = self._most_tokens  # Another micro-batch may run before a recomputation.
        pending = started.pending if started else []
        used = 0

        def mix(hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
            nonlocal used
            route, rows = (
                pending.pop() if pending else self._start(experts, hidden, chosen, most_tokens)
            )
            row_weights = route.for_each_row(self._pooled(weights.float(), most_tokens, 0))
            trip = _Trip(self._exchange, route)
            if mlp := experts.as_mlp():
                outputs = _DispatchedMlp.apply(hidden, row_weights, *mlp, trip, rows)
            else:
                # Other kernels work on every row that they are given, so the host must wait for
                # the count. It keeps that for the recomputation.
                used = used or int(route.ends[-1])
                outputs = _outputs_of_other_kernels(experts, trip, hidden, rows, used)
                outputs = outputs * row_weights[:used, None].to(outputs.dtype)
            mixed: Tensor = _Combine.apply(outputs, trip, len(hidden))
            return mixed

        if self._mesh.layout.activation_checkpointing:  # The whole block is computed again.
            return mix(hidden, chosen, weights)
        mixed: Tensor = checkpoint(
            mix, hidden, chosen, weights, use_reentrant=False, preserve_rng_state=False
        )
        return mixed

    def _start(
        self, experts: LocalExperts, hidden: Tensor, chosen: Tensor, most_tokens: int
    ) -> tuple[Route, Transfer]:
        ep = self._mesh.ep
        all_chosen = self._pooled(chosen.int(), most_tokens, -1)
        route = Route.of(all_chosen, experts.count // ep.size, ep.rank)
        return route, self._exchange.dispatch(hidden, route, route.most_rows)

    def _pooled(self, own: Tensor, most_tokens: int, padding: int) -> Tensor:
        """Gather `own` [tokens, top_k] into [ranks of a node, tokens of a pool, top_k]."""
        assert len(own) <= most_tokens
        padded = F.pad(own, (0, 0, 0, most_tokens - len(own)), value=padding)
        gathered = self._mesh.ep.all_gather(padded)
        grid = gathered.view(-1, self._exchange.node.size, most_tokens, own.shape[1])
        return grid.transpose(0, 1).flatten(1, 2)

    def _read_row(self, block: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        """Find the most tokens that any EP rank has. The hosts agree on it once for each row."""
        row = kwargs["row"]
        if row not in self._most_by_row:
            tokens = torch.tensor(row.tree.slice_length)
            dist.all_reduce(tokens, dist.ReduceOp.MAX, self._mesh.ep.group)
            self._most_by_row[row] = int(tokens)
        self._most_tokens = self._most_by_row[row]


class _Trip(NamedTuple):
    """This is what the backward pass needs in order to move gradients the way that tokens came."""

    exchange: Exchange
    route: Route

    def save(self, ctx: Any, *tensors: Tensor) -> None:
        """Save the route as tensors, so that a recomputation replaces it along with the others."""
        ctx.exchange = self.exchange
        ctx.save_for_backward(*self.route, *tensors)

    @classmethod
    def load(cls, ctx: Any) -> tuple[Any, ...]:
        """Return the trip, and then the other tensors that `save` was given."""
        saved, size = ctx.saved_tensors, len(Route._fields)
        return cls(ctx.exchange, Route(*saved[:size])), *saved[size:]


def _outputs_of_other_kernels(
    experts: LocalExperts, trip: _Trip, hidden: Tensor, rows: Transfer, used: int
) -> Tensor:
    """Return the experts' output for the first `used` of the `rows` that `hidden` became."""
    counts = trip.route.ends.long() - trip.route.fillers
    if split := experts.with_split_backward():
        return split(_Dispatch.apply(hidden, trip, rows, used, split, *split.weights), counts)
    return experts.compute(_Dispatch.apply(hidden, trip, rows, used, None), counts)


class _Dispatch(torch.autograd.Function):
    """This gives the first `used` of the `rows` that are arriving, as a function of `hidden`.

    If `split` is to compute on them, the backward pass also gives the gradients of its `weights`.
    It computes those while the gradients of the tokens travel home.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        trip: _Trip,
        rows: Transfer,
        used: int,
        split: SplitBackward | None,
        *weights: Tensor,
    ) -> Tensor:
        trip.save(ctx)
        ctx.tokens, ctx.split = len(hidden), split
        return rows.wait()[:used]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        ((exchange, route),) = _Trip.load(ctx)
        returning = exchange.combine(grad.contiguous(), route, ctx.tokens)
        of_weights = ctx.split.weight_gradients() if ctx.split else ()
        return returning.wait(), None, None, None, None, *of_weights


class _Combine(torch.autograd.Function):
    """This adds up the expert rows of each of this rank's `tokens`."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, trip: _Trip, tokens: int) -> Tensor:
        trip.save(ctx)
        ctx.rows = len(rows)
        return trip.exchange.combine(rows.contiguous(), trip.route, tokens).wait()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        ((exchange, route),) = _Trip.load(ctx)
        return exchange.dispatch(grad, route, ctx.rows).wait(), None, None


class _DispatchedMlp(torch.autograd.Function):
    """This runs an `Mlp` on the `rows` that are arriving, as a function of `hidden`.

    Its backward pass computes the weights' gradients while those of the tokens travel home.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        row_weights: Tensor,
        first: Tensor,
        activation: Any,
        second: Tensor,
        trip: _Trip,
        rows: Transfer,
    ) -> Tensor:
        ends = trip.route.ends
        inputs = rows.wait()
        inner = F.grouped_mm(inputs, first.mT, offs=ends)
        units = activate(inner, row_weights, ends[-1], activation)
        trip.save(ctx, inputs, inner, units, row_weights, first, second)
        ctx.tokens, ctx.activation = len(hidden), activation
        return F.grouped_mm(units, second.mT, offs=ends)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (exchange, route), inputs, inner, units, row_weights, first, second = _Trip.load(ctx)
        ends = route.ends
        grad_inner, grad_row_weights = activation_gradients(
            inner, row_weights, ends[-1], ctx.activation, F.grouped_mm(grad, second, offs=ends)
        )
        returning = exchange.combine(F.grouped_mm(grad_inner, first, offs=ends), route, ctx.tokens)
        grad_first = grad_second = None
        if ctx.needs_input_grad[2]:  # LoRA freezes both weights.
            grad_first = F.grouped_mm(grad_inner.T, inputs, offs=ends)
            grad_second = F.grouped_mm(grad.T, units, offs=ends)
        return returning.wait(), grad_row_weights, grad_first, None, grad_second, None, None
