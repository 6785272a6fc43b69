"""This module runs `causal_convolution` and its backward pass on Triton kernels.

Each program takes a block of channels in one of the `Chunks` of a document. The launch settings are
fixed, so nothing is tuned, and no length needs a compilation of its own.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from nemo_rl.kernels.recurrence import CHUNK, Documents

# One warp takes `block` channels, `rows` tokens at a time. So sums over tokens stay in a thread.
_LAUNCH = {"rows": 4, "block": 256, "num_warps": 1}


def convolve(inputs: Tensor, weight: Tensor, bias: Tensor | None, documents: Documents) -> Tensor:
    """Compute `causal_convolution`. `inputs` may be some columns of a wider matrix."""
    inputs = inputs if inputs.stride(1) == 1 else inputs.contiguous()
    output: Tensor = _Convolution.apply(inputs, weight.contiguous(), bias, documents.chunks.spans)
    return output


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, spans: Tensor
    ) -> Tensor:
        output = inputs.new_empty(inputs.shape)
        _launch(_convolve, inputs, weight, bias, spans, output, backward=False)
        ctx.save_for_backward(inputs, weight, bias, spans)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight, bias, spans = ctx.saved_tensors
        channels, taps = weight.shape
        grad_sums, grad_inputs = inputs.new_empty(inputs.shape), inputs.new_empty(inputs.shape)
        by_chunk = inputs.new_empty(len(spans), taps + 1, channels, dtype=torch.float32)
        results = grad_output.contiguous(), grad_sums, by_chunk
        _launch(_sum_gradients, inputs, weight, bias, spans, *results)
        _launch(_convolve, grad_sums, weight, None, spans, grad_inputs, backward=True)
        totals = by_chunk.sum(0)
        return grad_inputs, totals[:taps].T, None if bias is None else totals[taps], None


def _launch(
    kernel: Any,
    inputs: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    spans: Tensor,
    *others: Tensor,
    **options: bool,
) -> None:
    sizes = inputs.stride(0), *weight.shape, CHUNK
    grid = len(spans), -(-len(weight) // _LAUNCH["block"])
    kernel[grid](inputs, weight, bias, spans, *others, *sizes, **options, **_LAUNCH)


@triton.jit
def _convolve(
    inputs: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    spans: tl.tensor,
    output: tl.tensor,
    stride: tl.tensor,
    channels: tl.constexpr,
    taps: tl.constexpr,
    chunk: tl.constexpr,
    rows: tl.constexpr,
    block: tl.constexpr,
    backward: tl.constexpr,
) -> None:
    """Convolve and apply SiLU. `backward` reads later tokens and not earlier ones, with no SiLU."""
    for first in range(0, chunk, rows):
        tile = _tile(spans, first, channels, rows, block)
        sums = _sums(inputs, weight, bias, tile, stride, taps, 1 if backward else -1)
        at, inside = _shifted(tile, 0, channels)
        tl.store(output + at, sums if backward else sums * tl.sigmoid(sums), inside)


@triton.jit
def _sum_gradients(
    inputs: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    spans: tl.tensor,
    grad_output: tl.tensor,
    grad_sums: tl.tensor,
    by_chunk: tl.tensor,
    stride: tl.tensor,
    channels: tl.constexpr,
    taps: tl.constexpr,
    chunk: tl.constexpr,
    rows: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Write the gradient of SiLU's input, and this chunk's share of each tap's and the bias's."""
    shares = (tl.zeros((1, block), tl.float32),) * (taps + 1)
    for first in range(0, chunk, rows):
        tile = _tile(spans, first, channels, rows, block)
        sums = _sums(inputs, weight, bias, tile, stride, taps, -1)
        at, inside = _shifted(tile, 0, channels)
        sigmoid = tl.sigmoid(sums)
        grads = tl.load(grad_output + at, inside, 0) * sigmoid * (1 + sums * (1 - sigmoid))
        tl.store(grad_sums + at, grads, inside)
        updated: tl.tuple = ()
        for tap in tl.static_range(taps):
            at, inside = _shifted(tile, tap - (taps - 1), stride)
            terms = grads * tl.load(inputs + at, inside, 0)
            updated += (shares[tap] + tl.sum(terms, 0, keep_dims=True),)
        updated += (shares[taps] + tl.sum(grads, 0, keep_dims=True),)
        shares = updated
    _, _, _, channel, is_channel = _tile(spans, 0, channels, rows, block)
    by_chunk += tl.program_id(0).to(tl.int64) * (taps + 1) * channels
    for index in tl.static_range(taps + 1):
        tl.store(by_chunk + index * channels + channel, shares[index], is_channel)


@triton.jit
def _tile(
    spans: tl.tensor,
    first: tl.tensor,
    channels: tl.constexpr,
    rows: tl.constexpr,
    block: tl.constexpr,
) -> tl.tuple:
    """Return the tokens [rows, 1], their document's bounds, the channels [1, block] and a mask."""
    span = spans + 3 * tl.program_id(0)
    token = tl.load(span) + first + tl.arange(0, rows)[:, None]
    channel = tl.program_id(1) * block + tl.arange(0, block)[None, :]
    return token, tl.load(span + 1), tl.load(span + 2), channel, channel < channels


@triton.jit
def _shifted(tile: tl.tuple, shift: tl.constexpr, stride: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return where the tile lies when moved by `shift` tokens, and what stays in its document."""
    token, start, stop, channel, is_channel = tile
    moved = token + shift
    return moved * stride + channel, (moved >= start) & (moved < stop) & is_channel


@triton.jit
def _sums(
    inputs: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    tile: tl.tuple,
    stride: tl.tensor,
    taps: tl.constexpr,
    direction: tl.constexpr,
) -> tl.tensor:
    token, _, _, channel, is_channel = tile
    sums = tl.zeros((token.shape[0], channel.shape[1]), tl.float32)
    if bias is not None:
        sums += tl.load(bias + channel, is_channel, 0)
    for tap in tl.static_range(taps):
        at, inside = _shifted(tile, direction * (taps - 1 - tap), stride)
        factor = tl.load(weight + channel * taps + tap, is_channel, 0).to(tl.float32)
        sums += tl.load(inputs + at, inside, 0) * factor
    return sums
