"""Tensor and sequence parallelism (TP, SP) split the modules that a model's family declares.

In attention and MLPs, column-parallel layers are followed by a row-parallel one, as in Megatron.
Other declared modules are split by tokens. Between the split modules, hidden states are in what is
called the between-module layout. Without SP, each TP rank then has all the tokens of its
context-parallel (CP) slice of the packed row. With SP, each has only its own chunk of those tokens.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from nemo_rl.kernels.compiling import graph_break
from nemo_rl.parallel.async_tensor import AsyncColumnLinear, AsyncRowLinear, gather_and_project
from nemo_rl.parallel.collectives import ALONE, Axis
from nemo_rl.parallel.lora import Adapter
from nemo_rl.parallel.mesh import Mesh
from nemo_rl.parallel.shards import ShardSpecs, shard_parameter


@dataclass(frozen=True)
class AttentionTP:
    """This splits attention by heads: q, k and v are column-parallel, and o is row-parallel.

    A rank has some query heads, and the key-value heads that they read. Those are replicated if
    there are more ranks than key-value heads.
    """

    per_head: tuple[str, ...] = ()
    """The module's own parameters of these names have an entry for each query head."""

    def query_layers(self, module: Any) -> tuple[str, ...]:
        """Name the linear layers of `module` that have outputs for each query head."""
        return ("q_proj",)

    def kv_layers(self, module: Any) -> tuple[str, ...]:
        """Name those that have outputs for each key-value head. Keys may serve as values too."""
        return ("k_proj",) if module.v_proj is None else ("k_proj", "v_proj")

    def apply(self, module: nn.Module, mesh: Mesh) -> ShardSpecs:
        """Split `module` in place, and return how its parameters were sharded."""
        copies = mesh.neighbors(max(mesh.tp.size // kv_heads_of(module), 1))
        inputs = dict.fromkeys(self.query_layers(module), ALONE)
        inputs |= dict.fromkeys(self.kv_layers(module), copies)
        specs = _split_linears(module, inputs, "o_proj", mesh)
        for name in self.per_head:
            specs |= shard_parameter(module, name, 0, mesh.tp)
        return specs


@dataclass(frozen=True)
class LatentAttentionTP(AttentionTP):
    """This splits DeepSeek's latent attention by heads.

    The layers that make heads are column-parallel. Every rank has a copy of the small ones before
    them, which make the latents. Async TP leaves this module as it is, since it has no large matmul
    for the all-gather to overlap with.
    """

    def query_layers(self, module: Any) -> tuple[str, ...]:
        return "q_b_proj" if module.q_proj is None else "q_proj", "kv_b_proj"

    def kv_layers(self, module: Any) -> tuple[str, ...]:
        return ()

    def apply(self, module: nn.Module, mesh: Mesh) -> ShardSpecs:
        for path in ("q_a_proj", "kv_a_proj_with_mqa"):
            if adapter := getattr(getattr(module, path), "adapter", None):
                adapter.make_replicated(mesh.tp)
        inputs = dict.fromkeys(self.query_layers(module), ALONE)
        return _split_linears(module, inputs, "o_proj", mesh, may_overlap=False)


@dataclass(frozen=True)
class MlpTP:
    """This splits an MLP by hidden units: `inputs` are column-parallel, `output` row-parallel."""

    inputs: tuple[str, ...] = ("gate_proj", "up_proj")
    output: str = "down_proj"

    def apply(self, module: nn.Module, mesh: Mesh) -> ShardSpecs:
        """Split `module` in place, and return how its parameters were sharded."""
        return _split_linears(module, dict.fromkeys(self.inputs, ALONE), self.output, mesh)


@dataclass(frozen=True)
class SequenceSharded:
    """This splits a module over the TP ranks by tokens, and not by weights.

    It suits a recurrent mixer or a mixture of experts. FSDP still shards the weights, and EP still
    splits any experts.
    """

    is_flat: bool = False
    """If it is true, the hidden states that the module takes first are [tokens, width]."""
    gathers: bool = True
    """It is false for a router whose results go only to experts that are split in the same way."""

    def apply(self, module: nn.Module, mesh: Mesh) -> ShardSpecs:
        """Make `module` compute only this TP rank's chunk of the tokens, and return no specs.

        Under SP it already gets only that chunk. Otherwise hooks cut its input and all-gather its
        output. No parameter is sharded.
        """
        if mesh.layout.sequence_parallel:
            return {}
        tp = mesh.tp
        if self.is_flat:
            cut = graph_break(lambda _, args: (tp.local_chunk(args[0]), *args[1:]))
            module.register_forward_pre_hook(cut)
            if self.gathers:
                module.register_forward_hook(graph_break(lambda _, args, out: tp.all_gather(out)))
        else:
            _redistribute_around(
                module,
                mesh,
                lambda hidden, _: tp.local_chunk(hidden),
                lambda hidden, _: tp.all_gather(hidden),
            )
        return {}


Split = AttentionTP | MlpTP | SequenceSharded


def kv_heads_of(attention: Any) -> int:
    """Count the key-value heads of an attention module that has a `k_proj`, and is still whole."""
    heads: int = len(attention.k_proj.weight) // attention.head_dim
    return heads


def gather_sequence(hidden: Tensor, mesh: Mesh) -> Tensor:
    """Return the whole CP slice of `hidden` [tokens, width]. Under SP that takes an all-gather."""
    return mesh.tp.all_gather(hidden) if mesh.layout.sequence_parallel else hidden


def reduce_over_tp(term: Tensor, mesh: Mesh) -> Tensor:
    """Sum the TP ranks' `term` [CP slice's tokens, width] into the between-module layout.

    That is a reduce-scatter under SP, and otherwise an all-reduce.
    """
    return (
        mesh.tp.reduce_scatter(term) if mesh.layout.sequence_parallel else mesh.tp.all_reduce(term)
    )


class RowParallelLinear(nn.Module):
    """A row-parallel layer holds this rank's slice of the input features.

    Its output is therefore a partial result, which the caller must sum over `tp`. Only the first
    rank adds the bias, so that the sum has it once.
    """

    def __init__(self, base: Any, tp: Axis) -> None:
        super().__init__()
        self.weight = base.weight
        self.bias = base.bias
        self._adds_bias = tp.rank == 0
        self._linear = getattr(base, "linear", F.linear)  # The layer may have its own kernel.
        self.adapter: Adapter | None = getattr(base, "adapter", None)

    def forward(self, hidden: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias * self._adds_bias
        output: Tensor = self._linear(hidden, self.weight, bias)
        return output if self.adapter is None else output + self.adapter(hidden)


def _split_linears(
    module: nn.Module, inputs: Mapping[str, Axis], output: str, mesh: Mesh, may_overlap: bool = True
) -> ShardSpecs:
    """Shard the linear layers `inputs` by their output features, and `output` by its inputs.

    `inputs` maps each layer's name to the ranks that hold the same shard of it. Hooks on `module`
    sum its output over the TP ranks, and under SP all-gather its input.
    """
    tp, is_async = mesh.tp, mesh.layout.overlaps_tp and may_overlap
    if is_async:
        _move_matmuls_to_hooks(module, inputs, output, mesh)
    else:
        module.set_submodule(output, RowParallelLinear(module.get_submodule(output), tp))
        _redistribute_around(module, mesh, gather_sequence, reduce_over_tp)
    specs: ShardSpecs = {}
    for path, copies in inputs.items():
        linear = module.get_submodule(path)
        for name in dict(linear.named_parameters(recurse=False)):
            specs |= shard_parameter(linear, name, 0, tp, copies)
        if adapter := getattr(linear, "adapter", None):
            specs |= adapter.make_column_parallel(tp, copies, input_is_gathered=not is_async)
    linear = module.get_submodule(output)
    specs |= shard_parameter(linear, "weight", 1, tp)
    if adapter := getattr(linear, "adapter", None):
        specs |= adapter.make_row_parallel(tp)
    return specs


def _move_matmuls_to_hooks(
    module: nn.Module, inputs: Mapping[str, Axis], output: str, mesh: Mesh
) -> None:
    """Give `module` the layers and hooks of async TP. Its weights must not yet be sharded."""
    layers, start = [], 0
    for path, copies in inputs.items():
        base = module.get_submodule(path)
        stop = start + len(base.get_parameter("weight")) * copies.size // mesh.tp.size
        layers.append(AsyncColumnLinear(base, range(start, stop)))
        module.set_submodule(path, layers[-1])
        start = stop
    last = AsyncRowLinear(module.get_submodule(output))
    module.set_submodule(output, last)
    _redistribute_around(
        module, mesh, partial(gather_and_project, layers), last.project_and_scatter
    )


_Redistribute = Callable[[Tensor, Mesh], Tensor]


def _redistribute_around(
    module: nn.Module, mesh: Mesh, enter: _Redistribute, leave: _Redistribute
) -> None:
    """Apply `enter` to the hidden states [1, tokens, width] before `module`, and `leave` after."""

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
