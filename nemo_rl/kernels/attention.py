"""This module computes attention over a packed row: several samples laid end to end."""

from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_rl.kernels.attention_chunked import chunked_attention
from nemo_rl.kernels.compiling import mark_dynamic
from nemo_rl.kernels.flash import flash_attention
from nemo_rl.kernels.selection import has_fast_kernels

_QUERY_CHUNK = 2048
WIDEST_FLASH_HEAD = 256


class Segments:
    """Segments say which keys each query of a packed row may attend to.

    A segment is some consecutive queries, and the keys that they see. `query_lengths` and
    `key_lengths` count them for each segment. A segment's last keys are those of its own tokens.
    Keys of earlier tokens may come before them. For example, a segment of 2 tokens that continues a
    shared prefix of 3 has 2 queries and 5 keys. The prefix's queries belong to an earlier segment.
    """

    def __init__(
        self,
        query_lengths: list[int],
        key_lengths: list[int],
        key_index: Tensor,
        causal: bool = True,
    ) -> None:
        self.causal = causal
        """If this is false, a query also sees the later keys of its segment. The segments then
        need not cover the row, and only the tokens that they cover have queries."""
        self.query_lengths = query_lengths
        self.key_lengths = key_lengths
        self.key_index = key_index
        """[keys] This gives the index in the packed row of every key, segment after segment."""
        self.cu_seqlens_q, self.cu_seqlens_k = (
            torch.tensor([0, *accumulate(lengths)]).int().to(key_index.device, non_blocking=True)
            for lengths in (query_lengths, key_lengths)
        )
        self.max_seqlens = torch.tensor([max(query_lengths), max(key_lengths)], device="cpu")
        """[2] These are the largest query length and the largest key length, kept on the CPU."""
        mark_dynamic([key_index, self.cu_seqlens_q, self.cu_seqlens_k], 0)


def packed_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    segments: Segments,
    scale: float,
    window: int | None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Return softmax(scale * query @ key.T) @ value, computed within each segment.

    `query` and the result are [tokens, heads, head_dim]. `key` and `value` are [tokens, kv_heads,
    head_dim], where kv_heads divides heads. If the segments do not cover the row, `query` and the
    result hold only the tokens that they cover. The heads of `value`, and so those of the result,
    may be narrower than the others.

    A query sees its own key and the `window - 1` keys before it in its segment. If `window` is
    None, it sees its own and all earlier keys of its segment. If the segments are not causal, it
    also sees every later key of its segment.

    Each of `sinks` [heads] is one more score in all softmaxes of its head, whose value is zero.
    """
    if query.shape[-1] > WIDEST_FLASH_HEAD and segments.causal and sinks is None:
        return chunked_attention(query, key, value, segments, scale, window)
    if not has_fast_kernels(query.device, query.dtype):
        return _reference(query, key, value, segments, scale, window, sinks)
    qkv = query.contiguous(), key.contiguous(), as_wide_as(key, value).contiguous()
    layout = segments.cu_seqlens_q, segments.cu_seqlens_k, segments.key_index, segments.max_seqlens
    output: Tensor = flash_attention(*qkv, *layout, sinks, scale, window, segments.causal)[0]
    return output if value.shape == key.shape else output[..., : value.shape[-1]]


def as_wide_as(key: Tensor, value: Tensor) -> Tensor:
    """Pad the heads of `value` with zeros, for a kernel that takes only one size of head."""
    missing = key.shape[-1] - value.shape[-1]
    return F.pad(value, (0, missing)) if missing else value


def _reference(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    segments: Segments,
    scale: float,
    window: int | None,
    sinks: Tensor | None,
) -> Tensor:
    """Compute `packed_attention` in plain torch, one chunk of a segment's queries at a time."""

    def gather_by_segment(states: Tensor) -> list[Tensor]:
        # The gather is in float32, so that a shared prefix's gradients are summed in float32.
        gathered = states.float().index_select(0, segments.key_index).to(states.dtype)
        return list(gathered.transpose(0, 1)[None].split(segments.key_lengths, dim=2))

    # Each segment becomes [1, heads, tokens, head_dim].
    queries = query.transpose(0, 1)[None].split(segments.query_lengths, dim=2)
    keys, values = gather_by_segment(key), gather_by_segment(value)
    outputs = []
    for segment_queries, k, v in zip(queries, keys, values, strict=True):
        key_positions = torch.arange(k.shape[2], device=k.device)
        query_positions = key_positions[-segment_queries.shape[2] :].split(_QUERY_CHUNK)
        query_chunks = segment_queries.split(_QUERY_CHUNK, dim=2)
        for q, positions in zip(query_chunks, query_positions, strict=True):
            distance = positions[:, None] - key_positions
            visible = distance < (window or len(key_positions))
            if segments.causal:
                visible &= distance >= 0
            outputs.append(_attend_densely(q, k, v, visible, scale, sinks))
    return torch.cat(outputs, dim=2)[0].transpose(0, 1)


def _attend_densely(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float, sinks: Tensor | None
) -> Tensor:
    """Attend where `mask` [queries, keys] is true. The states are [1, heads, tokens, head_dim]."""
    if sinks is not None:  # A sink is a key and a value of zeros, with a bias on its score.
        key, value = (F.pad(states, (0, 0, 0, 1)) for states in (key, value))
        biases = torch.where(mask, 0, -torch.inf).expand(len(sinks), -1, -1)
        of_sinks = sinks[:, None, None].expand(-1, len(mask), 1)
        mask = torch.cat([biases, of_sinks], dim=-1)[None].to(query.dtype)
    return F.scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=True)
