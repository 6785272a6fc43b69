"""Causal attention over a packed row of samples."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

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

    def keys(self, states: Tensor) -> Tensor:
        """[tokens, ...] to [keys, ...]."""
        return states if self.key_index is None else states.index_select(0, self.key_index)


def packed_attention(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float, window: int | None
) -> Tensor:
    """[tokens, heads, head_dim] in and out; `key` and `value` may have fewer heads.

    A query sees the last `window` keys of its segment up to itself, or all of them.
    """
    attend = _Flash.apply if is_fast(query.device, query.dtype) else _reference
    output: Tensor = attend(query, key, value, segments, scale, window)
    return output


class _Flash(torch.autograd.Function):
    """The kernels of torch's `varlen_attn`, which would keep each sample's copy of a prompt's keys.

    The backward pass gathers those again, and sums their gradients in float32.
    """

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        segments: Segments,
        scale: float,
        window: int | None,
    ) -> Any:
        longest = max(segments.query_lengths), max(segments.key_lengths)
        dropout, causal = 0.0, window is None
        ctx.shape = segments.query_bounds, segments.key_bounds, *longest, dropout, causal
        left = -1 if window is None else window - 1
        ctx.options = {"scale": scale, "window_size_left": left, "window_size_right": 0}
        ctx.segments = segments
        output, *statistics, _ = torch.ops.aten._flash_attention_forward.default(
            query, segments.keys(key), segments.keys(value), *ctx.shape, False, **ctx.options
        )
        ctx.save_for_backward(query, key, value, output, *statistics)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, totals, *random_state = ctx.saved_tensors
        inputs = query, ctx.segments.keys(key), ctx.segments.keys(value)
        query_grad, *grads = torch.ops.aten._flash_attention_backward.default(
            grad, *inputs, output, totals, *ctx.shape, *random_state, **ctx.options
        )
        if (index := ctx.segments.key_index) is not None:
            zeros = torch.zeros_like(key, dtype=torch.float32)
            grads = [zeros.index_add(0, index, it.float()).to(it.dtype) for it in grads]
        return query_grad, *grads, None, None, None


def _reference(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float, window: int | None
) -> Tensor:
    queries = query.transpose(0, 1)[None].split(segments.query_lengths, dim=2)
    keys, values = (
        # A shared prompt's gradients are summed in float32.
        segments.keys(it.float()).to(it.dtype).transpose(0, 1)[None].split(segments.key_lengths, 2)
        for it in (key, value)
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
