"""This module runs parts of a model as CUDA graphs, with their inputs padded to a few sizes."""

import copy
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.stateless import _reparametrize_module

from nemo_rl.kernels.attention import Segments
from nemo_rl.kernels.compiling import compiled, graph_break, mark_dynamic
from nemo_rl.kernels.cuda_graphs import Graphs, bucket, is_in_a_graph
from nemo_rl.models.causal_lm import CausalLM
from nemo_rl.models.layers.attention import kernel_of
from nemo_rl.models.layers.packed_metadata import PackedMetadata
from nemo_rl.parallel.context import ulysses_attention
from nemo_rl.parallel.dispatch.all_to_all import AllToAllDispatcher, sort_by_expert
from nemo_rl.parallel.experts import RoutedExperts
from nemo_rl.parallel.tensor import AttentionTP

_SEGMENT_TENSORS = ("cu_seqlens_q", "cu_seqlens_k", "key_index")


def use_graphs(model: CausalLM, scopes: Collection[str], compiles: bool) -> None:
    """Make the parts of `model` that `scopes` names run as CUDA graphs.

    "attn" names the attention modules, "moe_router" the routers, and "moe_preprocess" the sorting
    of tokens by expert. With `compiles`, attention and the routers are compiled before they are
    captured. No collective is captured: TP's are in a module's hooks, which stay outside its graph,
    and CP's run between graphs.
    """
    for module in model.modules():
        forward = module.forward
        if "attn" in scopes and isinstance(model.splits.get(module), AttentionTP):
            forward = compiled(forward, tokens_at=1) if compiles else forward
            module.forward = graph_break(_graphed_attention(module, forward), tokens_at=1)
        elif "moe_router" in scopes and module in model.routers:
            module.forward = graph_break(
                _graphed_router(module, compiled(forward) if compiles else forward)
            )
        elif "moe_preprocess" in scopes and isinstance(module, RoutedExperts):
            module.dispatcher = AllToAllDispatcher(graph_break(_graphed_sort()))


def _graphed_attention(module: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap attention's `forward`. Weights and segment bounds become inputs of the graphs.

    If the model lets an image's tokens all attend to each other, as Gemma3 does, a row that has
    images runs without a graph.
    """
    graphs, sliced = Graphs(), _UlyssesGraphs(module, forward)

    def attend(row: PackedMetadata, *per_token: Tensor) -> Any:
        return call_on_row(forward, row, *per_token)[:1]

    def run(hidden_states: Tensor, *, row: PackedMetadata, **others: Any) -> Any:
        # The images' shapes differ from row to row, so no graph fits them.
        if row.bidirectional or is_in_a_graph():
            return forward(hidden_states=hidden_states, row=row, **others)
        per_token = [hidden_states, *(others.get("position_embeddings") or ())]
        if row.is_whole:
            weights = dict(module.named_parameters())
            (output,) = replay_on_row(graphs, attend, module, weights, row, per_token)
        else:
            output = sliced(row, per_token)
        return output[:, : hidden_states.shape[1]], None

    return run


def replay_on_row(
    graphs: Graphs,
    function: Callable[..., Sequence[Tensor]],
    module: nn.Module,
    state: Mapping[str, Tensor],
    row: PackedMetadata,
    per_token: Sequence[Tensor],
) -> Any:
    """Return the outputs of `function(row, *per_token)` for a padded row, by replaying a graph.

    `per_token` has the hidden states and any rotary angles, each [1, tokens, width]. `state` has
    the tensors of `module` that `function` reads, by name.
    """
    segments = _bucketed(row.segments)
    per_token = [_padded(tensor, 1, sum(segments.query_lengths)) for tensor in per_token]

    def run(*tensors: Tensor) -> Sequence[Tensor]:
        given = iter(tensors)
        padded_row = copy.copy(row)
        inputs = [next(given) for _ in per_token]
        padded_row.segments = _with_tensors(segments, given)
        with _reparametrize_module(module, dict(zip(state, given, strict=True))):
            return function(padded_row, *inputs)

    inputs = [*per_token, *_tensors_of(segments), *state.values()]
    return graphs.run(run, inputs, tuple(segments.max_seqlens.tolist()))


class _UlyssesGraphs:
    """Under CP, attention runs as three graphs, with the all-to-alls between them.

    The first graph runs the module up to its query, key and value, the second runs the kernel on
    the whole row, and the third runs `o_proj`. Between the kernel and `o_proj`, a module may only
    multiply by a gate, as Qwen3.5's does. The first graph finds that gate by running the module to
    its end, with ones for the kernel's output and with no `o_proj`.
    """

    def __init__(self, module: Any, forward: Callable[..., Any]) -> None:
        self._module = module
        self._forward = forward
        self._before, self._kernel, self._after = Graphs(), Graphs(), Graphs()
        self._scale_and_window: tuple[Any, ...] = ()

    def __call__(self, row: PackedMetadata, per_token: Sequence[Tensor]) -> Tensor:
        """Return the module's padded output, for this rank's slice of the row."""
        tokens = per_token[0].shape[1]
        gate, *states = self._project_in(row, [_padded(it, 1, bucket(tokens)) for it in per_token])
        query, key, value = (padded[:tokens] for padded in states[:3])
        attend = partial(self._attend, _bucketed(row.segments))
        attended = ulysses_attention(attend, query, key, value, row.mesh.cp, *states[3:])
        return self._project_out(_padded(attended, 0, bucket(tokens)).reshape(gate.shape), gate)

    def _project_in(self, row: PackedMetadata, per_token: Sequence[Tensor]) -> Any:
        """Return the gate [1, tokens, heads * head_dim], the query, key, value and any sinks."""
        module = self._module
        weights = {
            name: weight
            for name, weight in module.named_parameters()
            if not name.startswith("o_proj.")
        }

        def project(*tensors: Tensor) -> list[Tensor]:
            given = iter(tensors)
            deferring = copy.copy(row)
            deferring.defers_attention = True
            inputs = [next(given) for _ in per_token]
            o_proj, module.o_proj = module.o_proj, nn.Identity()
            try:
                with _reparametrize_module(module, dict(zip(weights, given, strict=True))):
                    gate, (scale, window, *states) = call_on_row(self._forward, deferring, *inputs)
            finally:
                module.o_proj = o_proj
            self._scale_and_window = scale, window
            return [gate, *states]

        return self._before.run(project, [*per_token, *weights.values()])

    def _attend(self, segments: Segments, *states: Tensor) -> Tensor:
        """Run the kernel on the whole row's query, key and value [tokens, heads, head_dim].

        Any sinks follow those three in `states`.
        """

        def attend(query: Tensor, key: Tensor, value: Tensor, *others: Tensor) -> list[Tensor]:
            given = iter(others)
            settings = _with_tensors(segments, given), *self._scale_and_window
            return [kernel_of(self._module)(query, key, value, *settings, *given)]

        inputs = [_padded(tensor, 0, sum(segments.query_lengths)) for tensor in states[:3]]
        inputs += [*_tensors_of(segments), *states[3:]]
        output: Tensor = self._kernel.run(attend, inputs, tuple(segments.max_seqlens.tolist()))[0]
        return output[: len(states[0])]

    def _project_out(self, attended: Tensor, gate: Tensor) -> Tensor:
        o_proj = self._module.o_proj
        weights = dict(o_proj.named_parameters())

        def project(attended: Tensor, gate: Tensor, *tensors: Tensor) -> list[Tensor]:
            with _reparametrize_module(o_proj, dict(zip(weights, tensors, strict=True))):
                return [o_proj(attended * gate)]

        output: Tensor = self._after.run(project, [attended, gate, *weights.values()])[0]
        return output


def call_on_row(
    forward: Callable[..., Any], row: PackedMetadata, hidden: Tensor, *angles: Tensor
) -> Any:
    """Call the `forward` of an attention module or of a block, with only the inputs it reads."""
    # With no rotary embedding, pass None: packed attention refuses an empty tuple.
    options = {"position_embeddings": angles or None, "attention_mask": None}
    return forward(hidden_states=hidden, row=row, **options)


def _tensors_of(segments: Segments) -> list[Tensor]:
    return [getattr(segments, name) for name in _SEGMENT_TENSORS]


def _with_tensors(segments: Segments, tensors: Iterator[Tensor]) -> Segments:
    """Return a copy of `segments` that has the next of `tensors` in place of its own."""
    replaced = copy.copy(segments)
    vars(replaced).update({name: next(tensors) for name in _SEGMENT_TENSORS})
    mark_dynamic(_tensors_of(replaced), 0)
    return replaced


@lru_cache(maxsize=1)  # Every layer of a pass asks for the same segments.
def _bucketed(segments: Segments) -> Segments:
    """Pad `segments` up to one of a few fixed sizes, so that packed rows can share a graph.

    One added segment holds the padding tokens, and empty segments round up the number of segments.
    """
    queries = sum(segments.query_lengths)
    keys = len(segments.key_index)
    # Shared prompts make more keys than queries. Keys of padding then need a query of padding.
    more_queries = bucket(queries + (keys > queries)) - queries
    more_keys = bucket(keys + more_queries) - keys if keys > queries else more_queries
    count = len(segments.query_lengths) + 1
    empty = [0] * (bucket(count, steps=1) - count)
    index = segments.key_index
    padding = torch.arange(more_keys, device=index.device) % max(more_queries, 1) + queries
    padded = Segments(
        [*segments.query_lengths, more_queries, *empty],
        [*segments.key_lengths, more_keys, *empty],
        torch.cat([index, padding]),
    )
    padded.max_seqlens = torch.tensor(
        [bucket(length, steps=1) for length in padded.max_seqlens.tolist()]
    )
    return padded


def _graphed_router(module: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a router's `forward`. Its weights, buffers and any `biases` are inputs of the graph."""
    graphs = Graphs()

    def run(hidden_states: Tensor, *biases: Tensor) -> tuple[Tensor, ...]:
        hidden = hidden_states.flatten(0, -2)
        state = dict(module.named_parameters()) | dict(module.named_buffers())

        def route(hidden: Tensor, *tensors: Tensor) -> Any:
            with _reparametrize_module(module, dict(zip(state, tensors, strict=False))):
                return forward(hidden, *tensors[len(state) :])

        outputs = graphs.run(
            route, [_padded(hidden, 0, bucket(len(hidden))), *state.values(), *biases]
        )
        return tuple(output[: len(hidden)] for output in outputs)

    return run


def _graphed_sort() -> Callable[[Tensor, int], tuple[Tensor, Tensor, Tensor]]:
    graphs = Graphs()

    def run(experts: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
        """Sort as `sort_by_expert` does. Padding goes to an extra expert, and so sorts last."""
        size = len(experts)
        padded = F.pad(experts, (0, bucket(size) - size), value=count)
        counts, order, inverse = graphs.run(
            lambda ids: sort_by_expert(ids, count + 1), [padded], count
        )
        return counts[:count], order[:size], inverse[:size]

    return run


def _padded(tensor: Tensor, dim: int, size: int) -> Tensor:
    """Pad `tensor` with zeros up to `size` along `dim`."""
    if size <= tensor.shape[dim]:
        return tensor
    later_dims = tensor.ndim - dim - 1
    return F.pad(tensor, (0, 0) * later_dims + (0, size - tensor.shape[dim]))
