"""Causal attention over a packed row of samples."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from nemo_rl.kernels.paths import is_fast

_QUERY_CHUNK = 2048


@dataclass(frozen=True)
class Segments:
    """Which keys each query of a packed row may see.

    A segment's keys end with its own tokens. It has more keys than queries when it continues a
    prompt that an earlier segment computed.
    """

    query_lengths: list[int]
    key_lengths: list[int]
    query_bounds: Tensor
    key_bounds: Tensor
    key_index: Tensor | None
    """[keys] The place in the row of each segment's keys, or None if they are just the row."""

    @classmethod
    def of(cls, query_lengths: list[int], key_lengths: list[int], key_index: Tensor) -> "Segments":
        query_bounds, key_bounds = (
            torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=key_index.device)
            for lengths in (query_lengths, key_lengths)
        )
        shared = key_index if key_lengths != query_lengths else None
        return cls(query_lengths, key_lengths, query_bounds, key_bounds, shared)


def packed_attention(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float, window: int | None
) -> Tensor:
    """[tokens, heads, head_dim] in and out; `key` and `value` may have fewer heads.

    A query sees the last `window` keys of its segment up to itself, or all of them.
    """
    if segments.key_index is not None:
        key, value = (_GatherKeys.apply(states, segments.key_index) for states in (key, value))
    attend = _varlen if is_fast(query.device, query.dtype) else _reference
    return attend(query, key, value, segments, scale, window)


class _GatherKeys(torch.autograd.Function):
    """`states[index]`, summing the gradients of a shared prompt's many uses in float32."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, index: Tensor) -> Tensor:
        ctx.save_for_backward(index)
        ctx.shape = states.shape
        return states.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        total = grad.new_zeros(ctx.shape, dtype=torch.float32)
        return total.index_add_(0, ctx.saved_tensors[0], grad.float()).to(grad.dtype), None


def _varlen(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float, window: int | None
) -> Tensor:
    output = varlen_attn(
        query,
        key,
        value,
        segments.query_bounds,
        segments.key_bounds,
        max(segments.query_lengths),
        max(segments.key_lengths),
        scale=scale,
        window_size=(-1 if window is None else window - 1, 0),
    )
    assert isinstance(output, Tensor)
    return output


def _reference(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float, window: int | None
) -> Tensor:
    queries = query.transpose(0, 1)[None].split(segments.query_lengths, dim=2)
    keys, values = (
        states.transpose(0, 1)[None].split(segments.key_lengths, dim=2) for states in (key, value)
    )
    outputs = []
    for segment, k, v in zip(queries, keys, values, strict=True):
        places = torch.arange(k.shape[2], device=k.device)
        query_places = places[-segment.shape[2] :].split(_QUERY_CHUNK)
        for q, at in zip(segment.split(_QUERY_CHUNK, dim=2), query_places, strict=True):
            distance = at[:, None] - places
            visible = (distance >= 0) & (distance < (window or len(places)))
            outputs.append(
                F.scaled_dot_product_attention(q, k, v, visible, scale=scale, enable_gqa=True)
            )
    return torch.cat(outputs, dim=2)[0].transpose(0, 1)
