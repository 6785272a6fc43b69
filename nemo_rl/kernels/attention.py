"""Attention over a packed row of samples."""

from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_rl.kernels.compiling import mark_dynamic
from nemo_rl.kernels.flash import flash_attention
from nemo_rl.kernels.selection import has_fast_kernels

_QUERY_CHUNK = 2048


class Segments:
    """Which keys each query of a packed row may see.

    A segment's keys end with its own tokens. It has more keys than queries when it continues a
    prompt that an earlier segment computed. Like `PackedMetadata`, this cannot be a dataclass.
    """

    def __init__(
        self,
        query_lengths: list[int],
        key_lengths: list[int],
        key_index: Tensor,
        causal: bool = True,
    ) -> None:
        self.causal = causal
        """If not, a query also sees the later keys of its segment, and the segments may leave out
        tokens of the row: there is a query only for those that they hold."""
        self.query_lengths, self.key_lengths = query_lengths, key_lengths
        self.key_index = key_index
        """[keys] The place in the row of each segment's keys."""
        self.cu_seqlens_q, self.cu_seqlens_k = (
            torch.tensor([0, *accumulate(lengths)]).int().to(key_index.device, non_blocking=True)
            for lengths in (query_lengths, key_lengths)
        )
        self.longest = torch.tensor([max(query_lengths), max(key_lengths)], device="cpu")
        mark_dynamic([key_index, self.cu_seqlens_q, self.cu_seqlens_k], 0)


def packed_attention(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float, window: int | None
) -> Tensor:
    """[tokens, heads, head_dim] in and out; `key` and `value` may have fewer heads.

    A query sees the last `window` keys of its segment up to itself, or all of them. Unless the
    segments are causal, it also sees all that follow.
    """
    if not has_fast_kernels(query.device, query.dtype):
        return _reference(query, key, value, segments, scale, window)
    states = query.contiguous(), key.contiguous(), value.contiguous()
    layout = segments.cu_seqlens_q, segments.cu_seqlens_k, segments.key_index, segments.longest
    output: Tensor = flash_attention(*states, *layout, scale, window, segments.causal)[0]
    return output


def _reference(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float, window: int | None
) -> Tensor:
    queries = query.transpose(0, 1)[None].split(segments.query_lengths, dim=2)
    # A shared prompt's gradients are summed in float32.
    gathered = (it.float().index_select(0, segments.key_index).to(it.dtype) for it in (key, value))
    keys, values = (it.transpose(0, 1)[None].split(segments.key_lengths, dim=2) for it in gathered)
    outputs = []
    for segment, k, v in zip(queries, keys, values, strict=True):
        places = torch.arange(k.shape[2], device=k.device)
        query_places = places[-segment.shape[2] :].split(_QUERY_CHUNK)
        for q, at in zip(segment.split(_QUERY_CHUNK, dim=2), query_places, strict=True):
            distance = at[:, None] - places
            visible = distance < (window or len(places))
            if segments.causal:
                visible &= distance >= 0
            outputs.append(
                F.scaled_dot_product_attention(q, k, v, visible, scale=scale, enable_gqa=True)
            )
    return torch.cat(outputs, dim=2)[0].transpose(0, 1)
