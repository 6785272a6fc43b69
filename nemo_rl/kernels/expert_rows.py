"""These operations work on expert rows whose number only the device knows.

An expert row is one token's copy for one expert. The rows lie at the start of a buffer that has
room for the most that there could be, and the rest of it is uninitialized. On a GPU, Triton kernels
touch only the rows that are in use. Elsewhere, plain torch computes the same.

A token's `slots` [tokens, choices] are the indices of its rows, with -1 for a choice that has none.
All tensors must be contiguous, and no gradient flows through these operations.
"""

from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

Activation = Literal["swiglu", "relu2"]
"""`swiglu` is `silu(gate) * up`, from the two halves of a row. `relu2` is `relu(up) ** 2`."""

# One SM moves a tile of this size at a time, which keeps enough loads in flight to hide a link's
# latency.
_TILE = {"tile_tokens": 16, "tile_width": 1024, "num_warps": 16}
_ACTIVATION_PROGRAMS = 2048


def spread(source: Tensor, slots: Tensor, rows: Tensor, sms: int) -> None:
    """Copy each token of `source` [tokens, width] into its slots of `rows` [rows, width].

    A token is read once if it has any slot, and otherwise not at all. At most `sms` SMs work.
    """
    if _uses_triton(rows):
        _kernels().spread[(sms,)](
            source, slots, rows, len(slots), rows.shape[1], slots.shape[1], **_TILE
        )
        return
    tokens, choices = (slots >= 0).nonzero(as_tuple=True)
    rows[slots[tokens, choices]] = source[tokens]


def collect(rows: Tensor, slots: Tensor, sums: Tensor, sms: int) -> None:
    """Write the sum of each token's `rows` [rows, width] into `sums` [tokens, width].

    The sum is taken in float32. A token with no slot is not written. At most `sms` SMs work.
    """
    if _uses_triton(rows):
        _kernels().collect[(sms,)](
            rows, slots, sums, len(slots), rows.shape[1], slots.shape[1], **_TILE
        )
        return
    has_row = slots >= 0
    wanted = has_row.any(1)
    terms = rows[slots[wanted]].where(has_row[wanted, :, None], 0)
    sums[wanted] = terms.sum(1, dtype=torch.float32).to(sums.dtype)


def activate(inner: Tensor, weights: Tensor, used: Tensor, activation: Activation) -> Tensor:
    """Return `activation` of the first `used` rows of `inner`, each times its entry of `weights`.

    `used` holds one number, and `weights` [rows] is float32.
    """
    if not _uses_triton(inner):
        return _activated(inner, weights, activation)
    shape = _shape(inner, activation)
    outputs = inner.new_empty(len(inner), shape["width"])
    _kernels().activate[(_ACTIVATION_PROGRAMS,)](inner, weights, used, outputs, **shape)
    return outputs


def activation_gradients(
    inner: Tensor, weights: Tensor, used: Tensor, activation: Activation, grad: Tensor
) -> tuple[Tensor, ...]:
    """Return the gradients of `inner` and `weights`, given the `grad` of `activate`'s result."""
    if not _uses_triton(inner):
        inner, weights = (tensor.detach().requires_grad_() for tensor in (inner, weights))
        with torch.enable_grad():
            outputs = _activated(inner, weights, activation)
        return torch.autograd.grad(outputs, (inner, weights), grad)
    gradients = torch.empty_like(inner), torch.empty_like(weights)
    _kernels().activation_gradients[(_ACTIVATION_PROGRAMS,)](
        inner, weights, used, grad, *gradients, **_shape(inner, activation)
    )
    return gradients


def _activated(inner: Tensor, weights: Tensor, activation: Activation) -> Tensor:
    if activation == "swiglu":
        gate, up = inner.float().chunk(2, dim=1)
        units = F.silu(gate) * up
    else:
        units = inner.float().relu().square()
    return (units * weights[:, None]).to(inner.dtype)


def _shape(inner: Tensor, activation: Activation) -> dict[str, int]:
    gated = activation == "swiglu"
    width = inner.shape[1] // (1 + gated)
    return {"width": width, "block": 1 << (width - 1).bit_length(), "gated": gated}


def _uses_triton(tensor: Tensor) -> bool:
    return tensor.is_cuda


def _kernels() -> Any:
    from nemo_rl.kernels import expert_rows_triton  # Only Linux has Triton.

    return expert_rows_triton
