"""This module computes float32 logits, one chunk of tokens at a time."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from nemo_rl.kernels.selection import has_fast_kernels, is_hopper

# This is the logit of a token that is ruled out. Its exponential is 0, but unlike -inf it gives
# no NaN when subtracted from itself.
NEVER = -1e30
_LOGITS_PER_CHUNK = {"cpu": 2**27, "cuda": 2**29}
_TILE = 128  # A matmul's tile has this many rows.


@dataclass(frozen=True)
class HeadSlice:
    """This says which part of the vocabulary a rank's shard of the head covers.

    Row i of the shard belongs to token id `first_id + i`. Ids from `vocab_size` on are padding.
    """

    first_id: int
    vocab_size: int
    join: Callable[[Tensor], Tensor] = lambda logits: logits
    """This all-gathers logits [tokens, shard] into [tokens, vocab], for top-k and top-p."""
    cap: float | None = None
    """If it is set, a logit is `cap * tanh(product / cap)`, before the temperature divides it."""


def tokens_per_chunk(device: torch.device, logits_per_token: int) -> int:
    """Return how many tokens' logits fit in one chunk, but at least 1.

    A chunk has room for a fixed number of logits on each type of device, whatever memory is free. A
    result above `_TILE` is rounded down to a multiple of `_TILE`.
    """
    fitting = max(1, _LOGITS_PER_CHUNK[device.type] // logits_per_token)
    return fitting if fitting < _TILE else fitting // _TILE * _TILE


def chunks_of(hidden: Tensor, logits_per_token: int, size: int | None = None) -> list[slice]:
    """Return the slices that cut the tokens of `hidden` [tokens, width] into chunks.

    A chunk has `size` tokens, or by default `tokens_per_chunk`. The last one may have fewer.
    """
    size = size or tokens_per_chunk(hidden.device, logits_per_token)
    return [slice(start, start + size) for start in range(0, len(hidden), size)]


def fuses_head(hidden: Tensor, head: Tensor) -> bool:
    """Return whether `head_triton` takes the place of `logits_of`, given no top-k or top-p."""
    # Hopper copies tiles only of matrices whose rows are multiples of 16 bytes.
    is_aligned = all(size % 8 == 0 for size in (*head.shape, head.storage_offset()))
    is_fast = has_fast_kernels(head.device, head.dtype) and is_hopper(head.device)
    return is_fast and is_aligned and len(hidden) > 0


def logits_of(hidden: Tensor, head: Tensor, temperature: float, head_slice: HeadSlice) -> Tensor:
    """Return hidden @ head.T / temperature in float32, with `NEVER` as the logit of padding ids.

    `hidden` is [tokens, width], `head` is [shard, width], and the result is [tokens, shard].
    """
    logits = matmul_float32(hidden, head.T)
    if cap := head_slice.cap:
        logits.div_(cap).tanh_().mul_(cap)
    logits = logits if temperature == 1 else logits.div_(temperature)
    logits[:, max(head_slice.vocab_size - head_slice.first_id, 0) :] = NEVER
    return logits


def slope_of_cap(logits: Tensor, temperature: float, cap: float) -> Tensor:
    """Return the derivative of the cap at each of the results of `logits_of`, and 0 at padding."""
    return 1 - (logits * (temperature / cap)).clamp(min=-1).square()


def log_sum_exp(logits: Tensor) -> Tensor:
    """Return log(sum(exp(logits))) [tokens, 1] for `logits` [tokens, vocab].

    It is written out in the form that the compiler turns into a single pass.
    """
    largest = logits.amax(-1, keepdim=True)
    return largest + (logits - largest).exp().sum(-1, keepdim=True).log()


def gradients_by_chunk(
    hidden: Tensor,
    head: Tensor,
    chunks: list[slice],
    dlogits_of: Callable[[slice], Tensor],
    trains_head: bool,
) -> tuple[Tensor, Tensor | None]:
    """Return the gradients of `hidden` and `head`, from each chunk's gradient of their product."""
    hidden_grad = torch.empty_like(hidden)
    head_grad = torch.zeros_like(head, dtype=torch.float32) if trains_head else None
    for chunk in chunks:
        dlogits = dlogits_of(chunk)
        hidden_grad[chunk] = dlogits @ head
        if head_grad is not None:
            matmul_float32(dlogits.T, hidden[chunk], onto=head_grad)
        del dlogits
    return hidden_grad, None if head_grad is None else head_grad.to(head.dtype)


def matmul_float32(left: Tensor, right: Tensor, onto: Tensor | None = None) -> Tensor:
    """Return left @ right in float32, or add it to `onto` in place and return that.

    On a GPU the product is the float32 accumulator itself, which is never rounded to bfloat16. On a
    CPU it is rounded to the operands' dtype first.
    """
    if not left.is_cuda or left.dtype == torch.float32:
        product = torch.mm(left, right).float()
        return product if onto is None else onto.add_(product)
    if onto is None:
        return torch.mm(left, right, out_dtype=torch.float32)
    return torch.addmm(onto, left, right, out_dtype=torch.float32, out=onto)
