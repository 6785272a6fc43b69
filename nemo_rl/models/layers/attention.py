"""Packed attention, offered to transformers' models through its attention registry."""

from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface

from nemo_rl.kernels.attention import packed_attention
from nemo_rl.kernels.compiling import eager
from nemo_rl.models.layers.view import RowView
from nemo_rl.parallel.context import attend_across

PACKED_ATTENTION = "nemo_rl_packed"


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    row: RowView,
    scaling: float,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """[1, heads, tokens, head_dim] to [1, tokens, heads, head_dim]. There is no dropout."""
    query, key, value = (states.squeeze(0).transpose(0, 1) for states in (query, key, value))
    attend = partial(packed_attention, segments=row.segments, scale=scaling, window=sliding_window)
    return attend_across(attend, query, key, value, row.mesh.cp)[None], None


AttentionInterface.register(PACKED_ATTENTION, eager(_attend, tokens_at=1))
