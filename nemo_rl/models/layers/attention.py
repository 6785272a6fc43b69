"""Packed attention, offered to transformers' models through its attention registry."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface

from nemo_rl.kernels.attention import packed_attention
from nemo_rl.kernels.compiling import graph_break
from nemo_rl.models.layers.packed_metadata import PackedMetadata
from nemo_rl.parallel.context import ulysses_attention

PACKED_ATTENTION = "nemo_rl_packed"


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    row: PackedMetadata,
    scaling: float,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """[1, heads, tokens, head_dim] to [1, tokens, heads, head_dim]. There is no dropout."""
    query, key, value = [states.squeeze(0).transpose(0, 1) for states in (query, key, value)]
    kernel = getattr(module, "attention_kernel", packed_attention)
    attend = partial(_attend_whole, kernel, row, scaling, sliding_window)
    if row.is_whole:
        return attend(query, key, value)[None], None
    return _attend_across(attend, query, key, value, row)[None], None


def _attend_whole(
    kernel: Callable[..., Tensor],
    row: PackedMetadata,
    scale: float,
    window: int | None,
    *states: Tensor,
) -> Tensor:
    query, key, value = states
    output = kernel(query, key, value, row.segments, scale, window)
    if row.bidirectional is None:
        return output
    places, segments = row.bidirectional.queries, row.bidirectional.segments
    in_images = kernel(query.index_select(0, places), key, value, segments, scale, window)
    return output.index_copy(0, places, in_images)


@graph_break
def _attend_across(
    attend: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor, row: PackedMetadata
) -> Tensor:
    return ulysses_attention(attend, query, key, value, row.mesh.cp)


AttentionInterface.register(PACKED_ATTENTION, _attend)
