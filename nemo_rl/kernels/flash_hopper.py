"""This module runs FlashAttention-4, whose kernels use the instructions that Hopper added.

It compiles them on first use, with no CUDA compiler. A `layout` is `cu_seqlens_q`, `cu_seqlens_k`,
and the largest query and key lengths. `packed_attention` describes the other arguments.
"""

import warnings
from functools import cache
from typing import Any

from torch import Tensor

from nemo_rl.kernels.selection import is_hopper

# If queries see fewer keys than this, the kernels do not repay the host's extra time for each call.
MIN_KEYS = 2048
_HEAD_DIMS = (64, 128, 256)


def is_faster(query: Tensor, most_keys: int, window: int | None) -> bool:
    """Return whether these kernels should run, on a row whose longest segment has `most_keys`."""
    return suits(query.shape[-1], most_keys, window) and is_hopper(query.device)


def suits(head_dim: int, most_keys: int, window: int | None) -> bool:
    """Return what `is_faster` would on Hopper."""
    return min(most_keys, window or most_keys) >= MIN_KEYS and head_dim in _HEAD_DIMS


def forward(
    states: tuple[Tensor, ...],
    layout: tuple[Any, ...],
    scale: float,
    window: int | None,
    causal: bool,
) -> tuple[Tensor, Tensor]:
    """Return the output and the log-sum-exp, from the query, key and value in `states`."""
    options = _options(layout, scale, window, causal)
    output, lse, *_ = _library()._flash_attn_fwd(*states, return_lse=True, **options)
    return output, lse


def backward(
    known: tuple[Tensor, ...],
    layout: tuple[Any, ...],
    scale: float,
    window: int | None,
    causal: bool,
) -> tuple[Tensor, ...]:
    """Return the gradients of the query, key and value.

    `known` has those three, the output, its gradient and the log-sum-exp.
    """
    return tuple(_library()._flash_attn_bwd(*known, **_options(layout, scale, window, causal)))


def _options(
    layout: tuple[Any, ...], scale: float, window: int | None, causal: bool
) -> dict[str, Any]:
    names = "cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k"
    left = None if window is None else window - 1
    mask = {"causal": causal, "window_size_left": left}
    return dict(zip(names, layout, strict=True), softmax_scale=scale, **mask)


@cache
def _library() -> Any:
    # Release 4.0.0b43 passes its compiler an empty argument. No user can act on the warning.
    warnings.filterwarnings("ignore", "Argument aux_data")
    # Its public function would save each sample's copy of a shared prefix's keys.
    from flash_attn.cute import interface

    return interface
