"""This module prices a layer's attention by the kernel that would run it."""

from functools import cache
from typing import NamedTuple

from nemo_rl.kernels import flash_hopper
from nemo_rl.kernels.attention import WIDEST_FLASH_HEAD
from nemo_rl.kernels.attention_chunked import chunks_of
from nemo_rl.models.costs import AttentionCosts, attended_pairs

# These shares of the GPU's peak FLOP/s were fitted, as docs/results/performance.md describes.
MATMUL_EFFICIENCY = 0.72
_FLASH_EFFICIENCY = 0.32
_HOPPER_EFFICIENCY = 0.56  # This is for heads of up to 128.
_HOPPER_WIDE_HEAD_EFFICIENCY = 0.45


class Work(NamedTuple):
    """This is the work of one token, summed over the ranks that share its heads."""

    products: float
    """The arithmetic takes as long as this many products would at the GPU's peak speed."""
    moved: float
    """This many bytes go to and from the GPU's memory, while no arithmetic hides them."""


class _ChunkedPass(NamedTuple):
    """These describe one pass of `chunked_attention`. They were counted from its operations."""

    matmuls: int
    bytes_per_score: int
    bytes_per_cap: int
    """A score that is capped moves this many more."""
    bytes_per_state: int
    """Each chunk moves this many for every element of the keys and values that it sees."""


_FORWARD = _ChunkedPass(matmuls=2, bytes_per_score=20, bytes_per_cap=24, bytes_per_state=6)
_BACKWARD = _ChunkedPass(matmuls=5, bytes_per_score=62, bytes_per_cap=44, bytes_per_state=23)
_BYTES_PER_MASKED_SCORE = 8


@cache
def attention_work(
    layer: AttentionCosts, length: int, head_ranks: int, forwards: int, has_hopper_kernels: bool
) -> Work:
    """Return the work of `forwards` forward passes and a backward pass, in samples of `length`.

    TP and CP deal the heads out among `head_ranks`.
    """
    if layer.caps_scores or layer.head_dim > WIDEST_FLASH_HEAD:
        return _in_chunks(layer, length, head_ranks, [*[_FORWARD] * forwards, _BACKWARD])
    efficiency = _FLASH_EFFICIENCY
    if has_hopper_kernels and flash_hopper.suits(layer.head_dim, length, layer.window):
        efficiency = _HOPPER_EFFICIENCY if layer.head_dim <= 128 else _HOPPER_WIDE_HEAD_EFFICIENCY
    # Values that are narrower than the keys are padded, and so take as many products.
    products = 2 * layer.heads * layer.head_dim * attended_pairs(length, layer.window) / length
    return Work((forwards + 2) * products / efficiency, 0)


def _in_chunks(
    layer: AttentionCosts, length: int, head_ranks: int, passes: list[_ChunkedPass]
) -> Work:
    """A chunk computes the scores that it then masks too, and all of them go through memory."""
    pairs = keys = masked = 0
    for chunk in chunks_of([length], [length], max(layer.heads // head_ranks, 1), layer.window):
        queries, seen = (span.stop - span.start for span in chunk)
        keys += seen
        pairs += queries * seen
        masked += queries**2 * (2 if layer.window and seen > layer.window else 1)
    products = moved = 0.0
    for one in passes:
        per_score = one.bytes_per_score + (one.bytes_per_cap if layer.caps_scores else 0)
        products += one.matmuls * pairs * layer.products_per_pair / 2
        moved += layer.heads * (per_score * pairs + _BYTES_PER_MASKED_SCORE * masked)
        moved += one.bytes_per_state * keys * layer.keys_and_values
    return Work(products / MATMUL_EFFICIENCY / length, moved / length)
