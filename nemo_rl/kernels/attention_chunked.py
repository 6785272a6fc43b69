"""This module computes the attention that flash attention cannot: wide heads, and capped scores.

It multiplies a chunk of a segment's queries with all the keys that they see. No scores outlive
their chunk, because the backward pass computes them again. So memory grows only with the length.
The wider a head is, the less the scores' trips to memory cost beside the matmuls.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_rl.kernels.compiling import graph_break

if TYPE_CHECKING:
    from nemo_rl.kernels.attention import Segments

_SCORES_PER_CHUNK = 2**26
_ALIGNMENT = 8  # Matmuls on tensor cores need a multiple of this many keys.
_MOST_QUERIES = 1024  # A longer chunk would compute many scores only to mask them.


class _Chunk(NamedTuple):
    """These are some queries of a causal segment, and the part of `key_index` that they see."""

    queries: slice
    keys: slice


class _Settings(NamedTuple):
    scale: float
    window: int | None
    cap: float | None


@graph_break
def chunked_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    segments: "Segments",
    scale: float,
    window: int | None,
    cap: float | None = None,
) -> Tensor:
    """Compute `packed_attention` for causal segments. A score becomes `cap * tanh(score / cap)`."""
    assert segments.causal
    chunks = list(chunks_of(segments.query_lengths, segments.key_lengths, query.shape[1], window))
    settings = _Settings(scale, window, cap)
    output: Tensor = _Attention.apply(query, key, value, segments.key_index, chunks, settings)
    return output


def chunks_of(
    query_lengths: list[int], key_lengths: list[int], heads: int, window: int | None
) -> Iterator[_Chunk]:
    """Cut the segments that have these numbers of queries and keys into chunks."""
    first_query = first_key = 0
    for queries, keys in zip(query_lengths, key_lengths, strict=True):
        size = min(max(_SCORES_PER_CHUNK // (heads * max(keys, 1)), 1), _MOST_QUERIES)
        for start in range(0, queries, size):
            stop, earlier = min(start + size, queries), keys - queries
            oldest = max(earlier + start - window + 1, 0) if window else 0
            yield _Chunk(
                slice(first_query + start, first_query + stop),
                slice(first_key + oldest, first_key + earlier + stop),
            )
        first_query, first_key = first_query + queries, first_key + keys


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_index: Tensor,
        chunks: list[_Chunk],
        settings: _Settings,
    ) -> Tensor:
        ctx.save_for_backward(query, key, value, key_index)
        ctx.chunks, ctx.settings = chunks, settings
        output = query.new_empty(*query.shape[:2], value.shape[2])
        for chunk in chunks:
            index = _aligned(key_index[chunk.keys])
            q = _by_kv_head(query[chunk.queries], key.shape[1])
            k, v = (states.index_select(0, index).transpose(0, 1) for states in (key, value))
            weights, _ = _softmax(q, k, chunk, settings)
            _write_by_token(output[chunk.queries], weights.to(v.dtype) @ v)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, key_index = ctx.saved_tensors
        scale, _, cap = ctx.settings
        query_grad = query.new_empty(query.shape)
        key_grad, value_grad = (it.new_zeros(it.shape, dtype=torch.float32) for it in (key, value))
        for chunk in ctx.chunks:
            index = _aligned(key_index[chunk.keys])
            q, grad = (_by_kv_head(it[chunk.queries], key.shape[1]) for it in (query, grad_output))
            k, v = (states.index_select(0, index).transpose(0, 1) for states in (key, value))
            weights, tanh = _softmax(q, k, chunk, ctx.settings)
            value_grad.index_add_(0, index, _product(weights.to(v.dtype).mT, grad).transpose(0, 1))
            dscores = _product(grad, v.mT).mul_(weights)
            dscores.addcmul_(weights, dscores.sum(-1, keepdim=True), value=-1)
            if cap:
                dscores.addcmul_(dscores, tanh.square_(), value=-1)
            dscores = dscores.to(q.dtype)
            _write_by_token(query_grad[chunk.queries], _product(dscores, k).mul_(scale))
            key_grad.index_add_(0, index, _product(dscores.mT, q).transpose(0, 1), alpha=scale)
        return query_grad, key_grad.to(key.dtype), value_grad.to(value.dtype), None, None, None


def _aligned(index: Tensor) -> Tensor:
    """Pad a chunk's keys at their end, where `_softmax` hides them as it does later tokens."""
    return F.pad(index, (0, -len(index) % _ALIGNMENT))


def _softmax(q: Tensor, k: Tensor, chunk: _Chunk, settings: _Settings) -> tuple[Tensor, Any]:
    """Return a chunk's float32 weights [kv_heads, group * queries, keys], and any cap's tanh."""
    scale, window, cap = settings
    scores, tanh = _product(q, k.mT), None
    if cap:
        tanh = scores.mul_(scale / cap).tanh_()
        scores = tanh * cap
    elif scale != 1:
        scores.mul_(scale)
    # The last query is the last key's own, so only the two ends have hidden keys.
    queries, keys = chunk.queries.stop - chunk.queries.start, chunk.keys.stop - chunk.keys.start
    by_query = scores.view(-1, queries, k.shape[1])
    last = by_query[..., keys - queries :]
    ones = scores.new_ones(last.shape[1:], dtype=torch.bool)
    last.masked_fill_(ones.triu(1), -torch.inf)
    if window and keys > window:
        too_old = ones[:, :queries].tril(keys - queries - window)
        by_query[..., :queries].masked_fill_(too_old, -torch.inf)
    return scores.softmax(-1), tanh


def _by_kv_head(states: Tensor, kv_heads: int) -> Tensor:
    """Turn `states` [queries, heads, head_dim] into [kv_heads, group * queries, head_dim]."""
    return states.transpose(0, 1).reshape(kv_heads, -1, states.shape[2])


def _write_by_token(target: Tensor, by_kv_head: Tensor) -> None:
    """Undo `_by_kv_head`, into `target`."""
    target.copy_(by_kv_head.view(target.shape[1], len(target), -1).transpose(0, 1))


def _product(left: Tensor, right: Tensor) -> Tensor:
    """Return the batched product in float32. On a GPU it is never rounded to bfloat16."""
    if left.is_cuda and left.dtype != torch.float32:
        return torch.bmm(left, right, out_dtype=torch.float32)
    return torch.bmm(left.float(), right.float())
