"""torch's variable-length flash attention, as one operation that a compiled block can hold.

torch's own `varlen_attn` takes the longest lengths as integers, for which a block would be
compiled anew, and would keep each sample's copy of a shared prompt's keys for the backward pass.
"""

from typing import Any

import torch
from torch import Tensor


@torch.library.custom_op("nemo_rl::flash_attention", mutates_args=())
def flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    key_index: Tensor,
    longest: Tensor,
    scale: float,
    window: int | None,
    causal: bool,
) -> tuple[Tensor, Tensor]:
    """The output, and the log-sum-exp of each query's scores [heads, tokens].

    The states are contiguous. The four tensors that follow them are those of `Segments`.
    """
    output, totals, *_ = torch.ops.aten._flash_attention_forward.default(
        query,
        *_gathered(key, value, key_index, causal),
        cu_seqlens_q,
        cu_seqlens_k,
        *longest.tolist(),
        return_debug_mask=False,
        **_options(scale, window, causal),
    )
    return output, totals


@torch.library.custom_op("nemo_rl::flash_attention_grads", mutates_args=())
def _grads(
    grad: Tensor,
    output: Tensor,
    totals: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    key_index: Tensor,
    longest: Tensor,
    scale: float,
    window: int | None,
    causal: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    query_grad, *grads = torch.ops.aten._flash_attention_backward.default(
        grad,
        query,
        *_gathered(key, value, key_index, causal),
        output,
        totals,
        cu_seqlens_q,
        cu_seqlens_k,
        *longest.tolist(),
        rng_state=query.new_empty(2, dtype=torch.uint64),
        unused=query.new_empty(0),
        **_options(scale, window, causal),
    )
    if not keys_in_place(key, key_index, causal):
        # A shared prompt's gradients are summed in float32.
        zeros = torch.zeros_like(key, dtype=torch.float32)
        grads = [zeros.index_add(0, key_index, it.float()).to(it.dtype) for it in grads]
    return query_grad, grads[0], grads[1]


def keys_in_place(key: Tensor, index: Tensor, causal: bool) -> bool:
    """Causal segments cover the row in order, so only a shared prompt makes their keys differ."""
    return causal and len(index) == len(key)


def _gathered(key: Tensor, value: Tensor, index: Tensor, causal: bool) -> list[Tensor]:
    return [
        it if keys_in_place(it, index, causal) else it.index_select(0, index) for it in (key, value)
    ]


def _options(scale: float, window: int | None, causal: bool) -> dict[str, Any]:
    return {
        "dropout_p": 0.0,
        "is_causal": causal and window is None,
        "scale": scale,
        "window_size_left": -1 if window is None else window - 1,
        "window_size_right": 0 if causal else -1,
    }


@flash_attention.register_fake
def _(query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    tokens, heads = query.shape[:2]
    return torch.empty_like(query), query.new_empty(heads, tokens, dtype=torch.float32)


@_grads.register_fake
def _(grad: Tensor, output: Tensor, totals: Tensor, *inputs: Any) -> tuple[Tensor, ...]:
    return tuple(map(torch.empty_like, inputs[:3]))


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.scale, ctx.window, ctx.causal = inputs
    ctx.save_for_backward(*output, *tensors)
    ctx.mark_non_differentiable(output[1])


def _backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    options = ctx.scale, ctx.window, ctx.causal
    return *_grads(grad.contiguous(), *ctx.saved_tensors, *options), *[None] * 7


flash_attention.register_autograd(_backward, setup_context=_keep)
