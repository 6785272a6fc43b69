"""This module wraps variable-length flash attention in an op that can be compiled.

The op runs torch's kernels, or those of `flash_hopper` where they are faster. torch's own op,
`varlen_attn`, does not serve, for two reasons. It takes the maximum lengths as integers, so a block
would be recompiled whenever they change. And it would save each sample's copy of a shared prefix's
keys for the backward pass.
"""

from typing import Any

import torch
from torch import Tensor

from nemo_rl.kernels import flash_hopper


@torch.library.custom_op("nemo_rl::flash_attention", mutates_args=())
def flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    key_index: Tensor,
    max_seqlens: Tensor,
    sinks: Tensor | None,
    scale: float,
    window: int | None,
    causal: bool,
) -> tuple[Tensor, Tensor]:
    """Return the output of `packed_attention`, and the log-sum-exp of each query's scores.

    `query` and the output are [tokens, heads, head_dim], `key` and `value` are
    [tokens, kv_heads, head_dim], and the log-sum-exp is [heads, tokens]. `query`, `key` and `value`
    must be contiguous. The other tensors are the attributes of `Segments` that have the same names.

    The log-sum-exp includes any `sinks` [heads]. The backward kernels rebuild the softmax from it
    and from the output, so they give the right gradients without knowing of the sinks.
    """
    states = query, *_gather_keys_and_values(key, value, key_index, causal)
    most_queries, most_keys = max_seqlens.tolist()
    layout = cu_seqlens_q, cu_seqlens_k, most_queries, most_keys
    if flash_hopper.is_faster(query, most_keys, window):
        output, lse = flash_hopper.forward(states, layout, scale, window, causal)
    else:
        output, lse, *_ = torch.ops.aten._flash_attention_forward.default(
            *states, *layout, return_debug_mask=False, **_options(scale, window, causal)
        )
    if sinks is None:
        return output, lse
    with_sinks = torch.logaddexp(lse, sinks.float()[:, None])
    return output.mul_((lse - with_sinks).exp().T[..., None]), with_sinks.contiguous()


@torch.library.custom_op("nemo_rl::flash_attention_grads", mutates_args=())
def _grads(
    grad_output: Tensor,
    output: Tensor,
    lse: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    key_index: Tensor,
    max_seqlens: Tensor,
    scale: float,
    window: int | None,
    causal: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of `query`, `key` and `value`, gathering the keys and values again."""
    states = query, *_gather_keys_and_values(key, value, key_index, causal)
    most_queries, most_keys = max_seqlens.tolist()
    layout = cu_seqlens_q, cu_seqlens_k, most_queries, most_keys
    if flash_hopper.is_faster(query, most_keys, window):
        known = (*states, output, grad_output, lse)
        query_grad, *grads = flash_hopper.backward(known, layout, scale, window, causal)
    else:
        query_grad, *grads = torch.ops.aten._flash_attention_backward.default(
            *(grad_output, *states, output, lse, *layout),
            rng_state=query.new_empty(2, dtype=torch.uint64),
            unused=query.new_empty(0),
            **_options(scale, window, causal),
        )
    if not keys_in_place(key, key_index, causal):
        # A key that several segments share gets the sum of their gradients, taken in float32.
        zeros = torch.zeros_like(key, dtype=torch.float32)
        grads = [zeros.index_add(0, key_index, grad.float()).to(grad.dtype) for grad in grads]
    return query_grad, grads[0], grads[1]


def keys_in_place(key: Tensor, index: Tensor, causal: bool) -> bool:
    """Return whether `key` is known to be in the order of `index`, and so needs no gather.

    Causal segments cover the packed row in order, so they need a gather only if they share a
    prefix, which makes `index` longer than `key`.

    For segments that are not causal, the result is always false.
    """
    return causal and len(index) == len(key)


def _gather_keys_and_values(
    key: Tensor, value: Tensor, index: Tensor, causal: bool
) -> list[Tensor]:
    if keys_in_place(key, index, causal):
        return [key, value]
    return [key.index_select(0, index), value.index_select(0, index)]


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
def _(grad_output: Tensor, output: Tensor, lse: Tensor, *inputs: Any) -> tuple[Tensor, ...]:
    return tuple(map(torch.empty_like, inputs[:3]))


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.scale, ctx.window, ctx.causal = inputs
    ctx.save_for_backward(*output, *tensors)
    ctx.mark_non_differentiable(output[1])


def _backward(ctx: Any, grad_output: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    options = ctx.scale, ctx.window, ctx.causal
    output, lse, *inputs, sinks = ctx.saved_tensors
    of_states = _grads(grad_output.contiguous(), output, lse, *inputs, *options)
    of_sinks = None
    if sinks is not None:
        # The output's derivative by a sink is -(the sink's share of the softmax) * output.
        shares = (sinks.float()[:, None] - lse).exp()
        products = (grad_output.float() * output.float()).sum(-1).T
        of_sinks = -(shares * products).sum(1).to(sinks.dtype)
    return *of_states, *[None] * 4, of_sinks, *[None] * 3


flash_attention.register_autograd(_backward, setup_context=_setup_context)
