"""These are the Triton kernels of `expert_rows`, which says what each computes.

Each kernel is launched with a fixed number of programs, which loop over the work.
"""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["tokens"])
def spread(
    source: tl.tensor,
    slots: tl.tensor,
    rows: tl.tensor,
    tokens: tl.tensor,
    width: tl.constexpr,
    choices: tl.constexpr,
    tile_tokens: tl.constexpr,
    tile_width: tl.constexpr,
) -> None:
    tiles = tl.cdiv(tokens, tile_tokens) * tl.cdiv(width, tile_width)
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        token, column = _tile(tile, width, tile_tokens, tile_width)
        is_wanted = token < 0
        for choice in tl.static_range(choices):
            is_wanted |= _slot(slots, token, tokens, choice, choices) >= 0
        values = tl.load(source + token * width + column, is_wanted & (column < width))
        for choice in tl.static_range(choices):
            slot = _slot(slots, token, tokens, choice, choices)
            tl.store(rows + slot * width + column, values, (slot >= 0) & (column < width))


@triton.jit(do_not_specialize=["tokens"])
def collect(
    rows: tl.tensor,
    slots: tl.tensor,
    sums: tl.tensor,
    tokens: tl.tensor,
    width: tl.constexpr,
    choices: tl.constexpr,
    tile_tokens: tl.constexpr,
    tile_width: tl.constexpr,
) -> None:
    tiles = tl.cdiv(tokens, tile_tokens) * tl.cdiv(width, tile_width)
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        token, column = _tile(tile, width, tile_tokens, tile_width)
        is_wanted = token < 0
        total = tl.zeros((tile_tokens, tile_width), tl.float32)
        for choice in tl.static_range(choices):
            slot = _slot(slots, token, tokens, choice, choices)
            is_wanted |= slot >= 0
            total += tl.load(rows + slot * width + column, (slot >= 0) & (column < width), 0)
        tl.store(sums + token * width + column, total, is_wanted & (column < width))


@triton.jit
def _tile(
    tile: tl.tensor, width: tl.constexpr, tile_tokens: tl.constexpr, tile_width: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return a tile's tokens [tile_tokens, 1] and columns [1, tile_width]."""
    across = tl.cdiv(width, tile_width)
    token = tile // across * tile_tokens + tl.arange(0, tile_tokens)
    column = tile % across * tile_width + tl.arange(0, tile_width)
    return token.to(tl.int64)[:, None], column[None, :]


@triton.jit
def _slot(
    slots: tl.tensor,
    token: tl.tensor,
    tokens: tl.tensor,
    choice: tl.constexpr,
    choices: tl.constexpr,
) -> tl.tensor:
    return tl.load(slots + token * choices + choice, token < tokens, -1).to(tl.int64)


@triton.jit
def activate(
    inner: tl.tensor,
    weights: tl.tensor,
    used: tl.tensor,
    outputs: tl.tensor,
    width: tl.constexpr,
    block: tl.constexpr,
    gated: tl.constexpr,
) -> None:
    column = tl.arange(0, block)
    inside = column < width
    for row in range(tl.program_id(0).to(tl.int64), tl.load(used), tl.num_programs(0)):
        at = row * width * (1 + gated) + column
        first = tl.load(inner + at, inside).to(tl.float32)
        if gated:
            units = first * tl.sigmoid(first) * tl.load(inner + at + width, inside)
        else:
            units = tl.where(first < 0, 0, first * first)
        tl.store(outputs + row * width + column, units * tl.load(weights + row), inside)


@triton.jit
def activation_gradients(
    inner: tl.tensor,
    weights: tl.tensor,
    used: tl.tensor,
    grad_outputs: tl.tensor,
    grad_inner: tl.tensor,
    grad_weights: tl.tensor,
    width: tl.constexpr,
    block: tl.constexpr,
    gated: tl.constexpr,
) -> None:
    column = tl.arange(0, block)
    inside = column < width
    for row in range(tl.program_id(0).to(tl.int64), tl.load(used), tl.num_programs(0)):
        at = row * width * (1 + gated) + column
        first = tl.load(inner + at, inside, 0).to(tl.float32)
        grad = tl.load(grad_outputs + row * width + column, inside, 0).to(tl.float32)
        grad_units = grad * tl.load(weights + row)
        if gated:
            up = tl.load(inner + at + width, inside, 0).to(tl.float32)
            sigmoid = tl.sigmoid(first)
            units = first * sigmoid * up
            slope = up * sigmoid * (1 + first * (1 - sigmoid))
            tl.store(grad_inner + at + width, grad_units * first * sigmoid, inside)
        else:
            units = tl.where(first < 0, 0, first * first)
            slope = tl.where(first < 0, 0, 2 * first)
        tl.store(grad_inner + at, grad_units * slope, inside)
        tl.store(grad_weights + row, tl.sum(grad * units))
