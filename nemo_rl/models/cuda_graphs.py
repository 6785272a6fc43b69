"""The parts of a model that can run as CUDA graphs. Rows are padded to a few sizes for that."""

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
from nemo_rl.parallel.experts import RoutedExperts, sort_by_expert
from nemo_rl.parallel.tensor import AttentionTP

_SEGMENT_TENSORS = ("query_bounds", "key_bounds", "key_index")


def use_graphs(model: CausalLM, scopes: Collection[str], compiles: bool) -> None:
    """Only a module's own forward pass is captured; its hooks, with any collectives, are not."""
    for module in model.modules():
        forward = module.forward
        if "attn" in scopes and isinstance(model.splits.get(module), AttentionTP):
            forward = compiled(forward, tokens_at=1) if compiles else forward
            module.forward = graph_break(_attention(module, forward), tokens_at=1)
        elif "moe_router" in scopes and module in model.routers:
            module.forward = graph_break(
                _router(module, compiled(forward) if compiles else forward)
            )
        elif "moe_preprocess" in scopes and isinstance(module, RoutedExperts):
            module.sort = graph_break(_sorting())


def _attention(module: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]:
    graphs = Graphs()

    def run(hidden_states: Tensor, *, row: PackedMetadata, **others: Any) -> Any:
        if row.bidirectional:  # Its shapes differ from row to row.
            return forward(hidden_states=hidden_states, row=row, **others)
        segments, rotations = _bucketed(row.segments), others.get("position_embeddings") or ()
        by_token = [
            _padded(it, 1, sum(segments.query_lengths)) for it in (hidden_states, *rotations)
        ]
        weights = dict(module.named_parameters())

        def attend(*tensors: Tensor) -> list[Tensor]:
            given, view = iter(tensors), copy.copy(row)
            hidden, *angles = (next(given) for _ in by_token)
            view.segments = copy.copy(segments)
            vars(view.segments).update(zip(_SEGMENT_TENSORS, given, strict=False))
            mark_dynamic([getattr(view.segments, it) for it in _SEGMENT_TENSORS], 0)
            with _reparametrize_module(module, dict(zip(weights, given, strict=True))):
                options = {"position_embeddings": tuple(angles), "attention_mask": None}
                return [forward(hidden_states=hidden, row=view, **options)[0]]

        layout = [getattr(segments, name) for name in _SEGMENT_TENSORS]
        longest = tuple(segments.longest.tolist())
        (output,) = graphs.run(attend, [*by_token, *layout, *weights.values()], longest)
        return output[:, : hidden_states.shape[1]], None

    return run


@lru_cache(maxsize=1)  # Every layer asks for the same.
def _bucketed(segments: Segments) -> Segments:
    """With one more segment for the padding, and then empty ones."""
    queries, keys = sum(segments.query_lengths), len(segments.key_index)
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
    padded.longest = torch.tensor([bucket(it, steps=1) for it in padded.longest.tolist()])
    return padded


def _router(module: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]:
    graphs = Graphs()

    def run(hidden_states: Tensor) -> tuple[Tensor, ...]:
        hidden = hidden_states.flatten(0, -2)
        state = dict(module.named_parameters()) | dict(module.named_buffers())

        def route(hidden: Tensor, *tensors: Tensor) -> Any:
            with _reparametrize_module(module, dict(zip(state, tensors, strict=True))):
                return forward(hidden)

        outputs = graphs.run(route, [_padded(hidden, 0, bucket(len(hidden))), *state.values()])
        return tuple(it[: len(hidden)] for it in outputs)

    return run


def _sorting() -> Callable[[Tensor, int], tuple[Tensor, Tensor, Tensor]]:
    graphs = Graphs()

    def run(experts: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
        """The padding chooses one expert more, and so sorts last."""
        size = len(experts)
        padded = F.pad(experts, (0, bucket(size) - size), value=count)
        counts, order, back = graphs.run(lambda it: sort_by_expert(it, count + 1), [padded], count)
        return counts[:count], order[:size], back[:size]

    return run


def _padded(tensor: Tensor, dim: int, size: int) -> Tensor:
    """`dim` is the last but one."""
    return (
        F.pad(tensor, (0, 0, 0, size - tensor.shape[dim])) if size > tensor.shape[dim] else tensor
    )
