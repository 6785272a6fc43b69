"""Tensor and sequence parallelism: the ways in which a family can declare a module to be split.

Between such modules a rank has all tokens of its CP slice, or under SP its share of them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from nemo_rl.kernels.compiling import graph_break
from nemo_rl.parallel.collectives import ALONE, Axis
from nemo_rl.parallel.lora import AdaptedLinear, Adapter
from nemo_rl.parallel.mesh import Mesh
from nemo_rl.parallel.shards import ShardSpecs, shard_parameter


@dataclass(frozen=True)
class AttentionTP:
    """Attention. A rank has some query heads, and the key-value heads that they read."""

    def apply(self, module: nn.Module, mesh: Mesh, kv_heads: int) -> ShardSpecs:
        copies = mesh.neighbors(max(mesh.tp.size // kv_heads, 1))
        pieces = _split_outputs(module, ("k_proj", "v_proj"), mesh.tp, copies)
        return pieces | MlpTP(("q_proj",), "o_proj").apply(module, mesh, kv_heads)


@dataclass(frozen=True)
class MlpTP:
    """An MLP. A rank has some of its hidden units."""

    inputs: tuple[str, ...] = ("gate_proj", "up_proj")
    output: str = "down_proj"

    def apply(self, module: nn.Module, mesh: Mesh, kv_heads: int) -> ShardSpecs:
        output = RowParallelLinear(module.get_submodule(self.output), mesh.tp)
        module.set_submodule(self.output, output)
        _wrap(module, mesh, all_tokens, summed)
        pieces = _split_outputs(module, self.inputs, mesh.tp) | shard_parameter(
            output, "weight", 1, mesh.tp
        )
        return pieces | (output.adapter.split_inputs(mesh.tp) if output.adapter else {})


@dataclass(frozen=True)
class SequenceSharded:
    """A recurrent mixer or a mixture of experts. A rank has some tokens, and all weights."""

    def apply(self, module: nn.Module, mesh: Mesh, kv_heads: int) -> ShardSpecs:
        if not mesh.layout.sequence_parallel:
            _wrap(
                module,
                mesh,
                lambda it, _: mesh.tp.local_chunk(it),
                lambda it, _: mesh.tp.all_gather(it),
            )
        return {}


Split = AttentionTP | MlpTP | SequenceSharded


def all_tokens(hidden: Tensor, mesh: Mesh) -> Tensor:
    """From how `hidden` [tokens, width] is held between modules, to the whole CP slice."""
    return mesh.tp.all_gather(hidden) if mesh.layout.sequence_parallel else hidden


def summed(term: Tensor, mesh: Mesh) -> Tensor:
    """From each rank's term for the whole CP slice, to their sum as it is held between modules."""
    return (
        mesh.tp.reduce_scatter(term) if mesh.layout.sequence_parallel else mesh.tp.all_reduce(term)
    )


class RowParallelLinear(nn.Module):
    """A linear layer whose outputs are summed over `tp`, so that one rank adds the bias."""

    def __init__(self, whole: Any, tp: Axis) -> None:
        super().__init__()
        self.weight, self.bias, self._adds_bias = whole.weight, whole.bias, tp.rank == 0
        self._linear = getattr(whole, "linear", F.linear)  # The layer may have its own kernel.
        self.adapter: Adapter | None = getattr(whole, "adapter", None)

    def forward(self, hidden: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias * self._adds_bias
        output: Tensor = self._linear(hidden, self.weight, bias)
        return output if self.adapter is None else output + self.adapter(hidden)


def _split_outputs(
    module: nn.Module, names: tuple[str, ...], tp: Axis, copies: Axis = ALONE
) -> ShardSpecs:
    pieces: ShardSpecs = {}
    for linear in map(module.get_submodule, names):
        for name in dict(linear.named_parameters(recurse=False)):
            pieces |= shard_parameter(linear, name, 0, tp, copies)
        if isinstance(linear, AdaptedLinear):
            pieces |= linear.adapter.split_outputs(tp, copies)
    return pieces


_Move = Callable[[Tensor, Mesh], Tensor]


def _wrap(module: nn.Module, mesh: Mesh, enter: _Move, leave: _Move) -> None:
    """Move the hidden states [1, tokens, width] on their way into `module`, and out of it."""

    def before(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if args:
            return (enter(args[0].squeeze(0), mesh)[None], *args[1:]), kwargs
        hidden = enter(kwargs["hidden_states"].squeeze(0), mesh)[None]
        return args, kwargs | {"hidden_states": hidden}

    def after(_: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
        if isinstance(output, tuple):
            return leave(output[0].squeeze(0), mesh)[None], *output[1:]
        return leave(output.squeeze(0), mesh)[None]

    module.register_forward_pre_hook(graph_break(before, tokens_at=1), with_kwargs=True)
    module.register_forward_hook(graph_break(after, tokens_at=1))
