"""Float32 logits, a chunk of tokens at a time."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

NEVER = -1e30  # Its exponential is 0, but unlike -inf it gives no NaN when subtracted from itself.
_LOGITS_PER_CHUNK = {"cpu": 2**27, "cuda": 2**29}
_TILE = 128  # Rows of a matmul's tile.


@dataclass(frozen=True)
class HeadSlice:
    """Which rows of the head are at hand. Any past `vocab_size` are padding."""

    first_id: int
    vocab_size: int
    join: Callable[[Tensor], Tensor] = lambda logits: logits
    """From these rows' logits [tokens, rows] to all of them. Only top-k and top-p need that."""


def tokens_per_chunk(device: torch.device, logits_per_token: int) -> int:
    fitting = max(1, _LOGITS_PER_CHUNK[device.type] // logits_per_token)
    return fitting // _TILE * _TILE or fitting


def chunks_of(hidden: Tensor, logits_per_token: int, size: int | None = None) -> list[slice]:
    size = size or tokens_per_chunk(hidden.device, logits_per_token)
    return [slice(start, start + size) for start in range(0, len(hidden), size)]


def logits_of(hidden: Tensor, head: Tensor, temperature: float, part: HeadSlice) -> Tensor:
    logits = matmul_float32(hidden, head.T)
    logits = logits if temperature == 1 else logits.div_(temperature)
    logits[:, max(part.vocab_size - part.first_id, 0) :] = NEVER
    return logits


def log_sum_exp(logits: Tensor) -> Tensor:
    """[tokens, 1] Spelt in the way that the compiler turns into one pass."""
    largest = logits.amax(-1, keepdim=True)
    return largest + (logits - largest).exp().sum(-1, keepdim=True).log()


def matmul_float32(left: Tensor, right: Tensor, onto: Tensor | None = None) -> Tensor:
    """Added to `onto`, if given. A GPU does not round its float32 accumulator to bfloat16."""
    if not left.is_cuda or left.dtype == torch.float32:
        product = torch.mm(left, right).float()
        return product if onto is None else onto.add_(product)
    if onto is None:
        return torch.mm(left, right, out_dtype=torch.float32)
    return torch.addmm(onto, left, right, out_dtype=torch.float32, out=onto)
