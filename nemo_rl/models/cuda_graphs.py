"""This module runs parts of a model as CUDA graphs, with their inputs padded to a few sizes."""

import copy
from collections.abc import Callable, Collection
from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.stateless import _reparametrize_module

from nemo_rl.kernels.attention import Segments
from nemo_rl.kernels.compiling import compiled, graph_break, mark_dynamic
from nemo_rl.kernels.cuda_graphs import Graphs, bucket
from nemo_rl.models.causal_lm import CausalLM
from nemo_rl.models.layers.packed_metadata import PackedMetadata
from nemo_rl.parallel.dispatch.all_to_all import AllToAllDispatcher, sort_by_expert
from nemo_rl.parallel.experts import RoutedExperts
from nemo_rl.parallel.tensor import AttentionTP

_SEGMENT_TENSORS = ("cu_seqlens_q", "cu_seqlens_k", "key_index")


def use_graphs(model: CausalLM, scopes: Collection[str], compiles: bool) -> None:
    """Make the parts of `model` that `scopes` names run as CUDA graphs.

    "attn" names the attention modules, "moe_router" the routers, and "moe_preprocess" the sorting
    of tokens by expert. With `compiles`, attention and the routers are compiled before they are
    captured. Only a module's own forward pass is captured. Its hooks, which hold any collectives,
    are not.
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
    """Wrap attention's `forward`. Weights and segment bounds become inputs of the graph.

    If the model lets an image's tokens all attend to each other, as Gemma3 does, a row that has
    images runs without a graph.
    """
    graphs = Graphs()

    def run(hidden_states: Tensor, *, row: PackedMetadata, **others: Any) -> Any:
        if row.bidirectional:  # The images' shapes differ from row to row, so no graph fits.
            return forward(hidden_states=hidden_states, row=row, **others)
        segments = _bucketed(row.segments)
        rotations = others.get("position_embeddings") or ()
        per_token = [
            _padded(tensor, 1, sum(segments.query_lengths))
            for tensor in (hidden_states, *rotations)
        ]
        weights = dict(module.named_parameters())

        def attend(*tensors: Tensor) -> list[Tensor]:
            given = iter(tensors)
            padded_row = copy.copy(row)
            hidden, *angles = (next(given) for _ in per_token)
            padded_row.segments = copy.copy(segments)
            vars(padded_row.segments).update(zip(_SEGMENT_TENSORS, given, strict=False))
            mark_dynamic([getattr(padded_row.segments, name) for name in _SEGMENT_TENSORS], 0)
            with _reparametrize_module(module, dict(zip(weights, given, strict=True))):
                # With no rotary embedding, pass None: packed attention refuses an empty tuple.
                options = {"position_embeddings": tuple(angles) or None, "attention_mask": None}
                return [forward(hidden_states=hidden, row=padded_row, **options)[0]]

        segment_tensors = [getattr(segments, name) for name in _SEGMENT_TENSORS]
        max_seqlens = tuple(segments.max_seqlens.tolist())
        (output,) = graphs.run(
            attend, [*per_token, *segment_tensors, *weights.values()], max_seqlens
        )
        return output[:, : hidden_states.shape[1]], None

    return run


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
    """Wrap a router's `forward`. Its weights and buffers become inputs of the graph."""
    graphs = Graphs()

    def run(hidden_states: Tensor) -> tuple[Tensor, ...]:
        hidden = hidden_states.flatten(0, -2)
        state = dict(module.named_parameters()) | dict(module.named_buffers())

        def route(hidden: Tensor, *tensors: Tensor) -> Any:
            with _reparametrize_module(module, dict(zip(state, tensors, strict=True))):
                return forward(hidden)

        outputs = graphs.run(route, [_padded(hidden, 0, bucket(len(hidden))), *state.values()])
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
    """Pad `tensor` with zeros up to `size` along `dim`, which must be its second to last."""
    if size <= tensor.shape[dim]:
        return tensor
    return F.pad(tensor, (0, 0, 0, size - tensor.shape[dim]))
