"""These matmuls overlap with the all-gather before them, or with the reduce-scatter after them.

torch's fused operations multiply one rank's chunk of the tokens while the next chunk travels
through symmetric memory. They have no backward pass, but each is the adjoint of the other. On a CPU
torch's fallbacks take their place, which compute the same and overlap nothing.
"""

import math
from collections.abc import Sequence
from socket import gethostname
from typing import Any

import torch
import torch.distributed._symmetric_memory as symmetric_memory
from torch import Tensor
from torch.autograd import Function

from nemo_rl.emulation import allow_symmetric_memory
from nemo_rl.errors import UserError
from nemo_rl.parallel.collectives import Axis
from nemo_rl.parallel.mesh import Mesh

WORKSPACE_BYTES = 2**28


def reserve_workspace(mesh: Mesh, device: torch.device) -> None:
    """Allocate the symmetric memory of this rank's TP group. All the model's ranks must call this.

    torch would enlarge it in mid-step for each longer row, outside its caching allocator, which by
    then may hold all the memory. So it has a fixed size, and long rows go through it in pieces.
    """
    hosts, size = mesh.all_stages.gather_objects(gethostname()), mesh.tp.size
    for first in range(0, len(hosts), size):
        if len(spanned := sorted(set(hosts[first : first + size]))) > 1:
            raise UserError(
                f"async_tensor_parallel=true needs each TP group on one node, and ranks {first} to "
                f"{first + size - 1} are on {' and '.join(spanned)}; set it to false, or choose a "
                "tensor_parallel_size that divides the policy workers of each node"
            )
    if device.type == "cuda":
        allow_symmetric_memory()
        with torch.cuda.device(device):
            symmetric_memory.get_symm_mem_workspace(_name(mesh.tp), WORKSPACE_BYTES)


def all_gather_linear(shard: Tensor, weights: list[Tensor], tp: Axis) -> Tensor:
    """Return `F.linear(tp.all_gather(shard), torch.cat(weights))`, for `shard` [n, inputs]."""
    output: Tensor = _AllGatherLinear.apply(tp, shard, *weights)
    return output


def linear_reduce_scatter(hidden: Tensor, weight: Tensor, tp: Axis) -> Tensor:
    """Return `tp.reduce_scatter(F.linear(hidden, weight))`, for `hidden` [size * n, inputs]."""
    output: Tensor = _LinearReduceScatter.apply(tp, hidden, weight)
    return output


class _AllGatherLinear(Function):
    @staticmethod
    def forward(ctx: Any, tp: Axis, shard: Tensor, *weights: Tensor) -> Tensor:
        gathered, output = _all_gather_matmul(shard, _joined(weights).T, tp)
        ctx.tp = tp
        # FSDP frees the weights until the backward pass, and could not free a joined copy.
        ctx.save_for_backward(gathered if any(ctx.needs_input_grad[2:]) else None, *weights)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gathered, *weights = ctx.saved_tensors
        _, shard_needs_grad, *weights_need_grad = ctx.needs_input_grad
        dshard = None
        if shard_needs_grad:
            dshard = _matmul_reduce_scatter(grad, _joined(weights), ctx.tp)
        parts = grad.split([len(weight) for weight in weights], dim=1)
        dweights = [
            part.T @ gathered if needs_grad else None
            for part, needs_grad in zip(parts, weights_need_grad, strict=True)
        ]
        return None, dshard, *dweights


class _LinearReduceScatter(Function):
    @staticmethod
    def forward(ctx: Any, tp: Axis, hidden: Tensor, weight: Tensor) -> Tensor:
        ctx.tp = tp
        ctx.save_for_backward(hidden if ctx.needs_input_grad[2] else None, weight)
        return _matmul_reduce_scatter(hidden, weight.T, tp)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, Tensor | None]:
        hidden, weight = ctx.saved_tensors
        gathered, dhidden = _all_gather_matmul(grad, weight, ctx.tp)
        return None, dhidden, None if hidden is None else gathered.T @ hidden


def _all_gather_matmul(shard: Tensor, matrix: Tensor, tp: Axis) -> tuple[Tensor, Tensor]:
    """Return every rank's `shard` [n, inputs] as [size * n, inputs], and that times `matrix`."""
    fused: Any = symmetric_memory._fused_all_gather_matmul_fallback
    if shard.is_cuda:
        fused = torch.ops.symm_mem.fused_all_gather_matmul
    pieces = _pieces(len(shard), shard.shape[1] * shard.itemsize)
    if len(pieces) == 1:
        gathered, (product,) = fused(shard.contiguous(), [matrix], 0, _name(tp))
        return gathered, product
    gathered, product = (shard.new_empty(tp.size, len(shard), width) for width in matrix.shape)
    for piece in pieces:
        of_piece, (product_of_piece,) = fused(shard[piece].contiguous(), [matrix], 0, _name(tp))
        gathered[:, piece] = of_piece.unflatten(0, (tp.size, -1))
        product[:, piece] = product_of_piece.unflatten(0, (tp.size, -1))
    return gathered.flatten(0, 1), product.flatten(0, 1)


def _matmul_reduce_scatter(hidden: Tensor, matrix: Tensor, tp: Axis) -> Tensor:
    """Return this rank's chunk of the sum of every rank's `hidden` @ `matrix`."""
    fused: Any = symmetric_memory._fused_matmul_reduce_scatter_fallback
    if hidden.is_cuda:
        fused = torch.ops.symm_mem.fused_matmul_reduce_scatter
    chunks = hidden.unflatten(0, (tp.size, -1))
    # The workspace holds two chunks of the product: a peer reads one while the next is computed.
    pieces = _pieces(chunks.shape[1], 2 * matrix.shape[1] * hidden.itemsize)
    return _joined(
        [fused(chunks[:, piece].flatten(0, 1), matrix, "sum", 0, _name(tp)) for piece in pieces]
    )


def _pieces(tokens: int, bytes_per_token: int) -> list[slice]:
    """Cut a rank's `tokens` into the fewest nearly equal pieces that each fit the workspace."""
    count = math.ceil(tokens / (WORKSPACE_BYTES // bytes_per_token))
    step = math.ceil(tokens / count)
    return [slice(start, start + step) for start in range(0, tokens, step)]


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors))


def _name(tp: Axis) -> Any:
    assert tp.group is not None
    return tp.group.group_name
