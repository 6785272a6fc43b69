"""This module multiplies by the head, and reduces each tile of logits before it leaves the SM.

So float32 logits never reach memory. The kernel is for Hopper, where its matmul is nearly as fast
as cuBLAS's. Its launch settings are fixed, so nothing is tuned.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from nemo_rl.kernels.logits import NEVER

_TILE = {"tile_tokens": 128, "tile_ids": 256, "tile_width": 64}
_LAUNCH = {"num_warps": 8, "num_stages": 3}
# The hidden states of this many tiles of tokens stay in the L2 cache while the head streams past.
_BAND = tl.constexpr(16)
_PROGRAMS_IF_RARE = 128


@dataclass(frozen=True)
class Logits:
    """These are hidden @ head.T / temperature, with one target for each token."""

    hidden: Tensor
    """[tokens, width]"""
    head: Tensor
    """[shard, width]"""
    columns: Tensor
    """[tokens] This is each target's row of `head`. Any other number means that it has none."""
    temperature: float
    real_ids: int
    """Rows of `head` from this one on are padding."""

    def scores(self, exps: Tensor | None = None, offsets: Tensor | None = None) -> list[Tensor]:
        """Return each target's logit or `NEVER`, and the log-sum-exp of its token's other logits.

        If `exps` is given, this also does what `write_exps` does.
        """
        tokens = len(self.hidden)
        by_tile = torch.empty(
            self._tiles()[1], tokens, dtype=torch.float32, device=self.hidden.device
        )
        target_logit = by_tile.new_full((tokens,), NEVER)
        self._launch(target_logit, by_tile, exps, offsets, None, None)
        return [target_logit, by_tile.logsumexp(0)]

    def write_exps(
        self,
        exps: Tensor,
        offsets: Tensor,
        factors: Tensor | None = None,
        only_if: Tensor | None = None,
    ) -> None:
        """Fill `exps` [tokens, shard] with factor * exp(logit - offset), and 0 at each target.

        `offsets` and `factors` are [tokens]. A row is wrong if a logit is over 80 above its offset.
        If `only_if` is false, which the host need not know, this takes next to no time.
        """
        self._launch(None, None, exps, offsets, factors, only_if)

    def _tiles(self) -> tuple[int, int]:
        tokens, ids = len(self.hidden), len(self.head)
        return -(-tokens // _TILE["tile_tokens"]), -(-ids // _TILE["tile_ids"])

    def _launch(
        self,
        target_logit: Tensor | None,
        by_tile: Tensor | None,
        exps: Tensor | None,
        offsets: Tensor | None,
        factors: Tensor | None,
        only_if: Tensor | None,
    ) -> None:
        def tiled(matrix: Tensor, *sides: str) -> TensorDescriptor:
            return TensorDescriptor.from_tensor(matrix, [_TILE[f"tile_{side}"] for side in sides])

        down, across = self._tiles()
        _tiles_of_logits[(down * across if only_if is None else _PROGRAMS_IF_RARE,)](
            tiled(self.hidden.contiguous(), "tokens", "width"),
            tiled(self.head.contiguous(), "ids", "width"),
            None if exps is None else tiled(exps, "tokens", "ids"),
            *(self.columns.contiguous(), target_logit, by_tile, offsets, factors, only_if),
            *(1 / self.temperature, len(self.hidden), min(self.real_ids, len(self.head))),
            *self.head.shape,
            **_TILE,
            **_LAUNCH,
        )


@triton.jit(
    do_not_specialize=["tokens", "real_ids"],
    do_not_specialize_on_alignment=["columns", "offsets", "factors"],
)
def _tiles_of_logits(
    hidden: tl.tensor_descriptor,
    head: tl.tensor_descriptor,
    exps: tl.tensor_descriptor,
    columns: tl.tensor,
    target_logit: tl.tensor,
    by_tile: tl.tensor,
    offsets: tl.tensor,
    factors: tl.tensor,
    only_if: tl.tensor,
    scale: tl.tensor,
    tokens: tl.tensor,
    real_ids: tl.tensor,
    ids: tl.constexpr,
    width: tl.constexpr,
    tile_tokens: tl.constexpr,
    tile_ids: tl.constexpr,
    tile_width: tl.constexpr,
) -> None:
    down, across = tl.cdiv(tokens, tile_tokens), tl.cdiv(ids, tile_ids)
    tiles = down * across
    if only_if is not None:
        tiles = tl.where(tl.load(only_if), tiles, 0)
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        band, in_band = tile // (_BAND * across), tile % (_BAND * across)
        height = tl.minimum(_BAND, down - band * _BAND)
        first_token, id_tile = (band * _BAND + in_band % height) * tile_tokens, in_band // height
        first_id = id_tile * tile_ids
        token = first_token + tl.arange(0, tile_tokens)
        inside = token < tokens
        target = (tl.load(columns + token, inside, -1) - first_id).to(tl.int32)

        products = tl.zeros((tile_tokens, tile_ids), tl.float32)
        for start in range(0, width, tile_width):
            states, weights = hidden.load([first_token, start]), head.load([first_id, start])
            products = tl.dot(states, weights.T, products)

        place = tl.arange(0, tile_ids)[None, :]
        is_target = place == target[:, None]
        if target_logit is not None:
            found = tl.sum(tl.where(is_target, products, 0), 1) * scale
            has_target = (target >= 0) & (target < tl.minimum(tile_ids, real_ids - first_id))
            tl.store(target_logit + token, found, has_target)
        others = tl.where(is_target | (place >= real_ids - first_id), float("-inf"), products)
        largest = tl.maximum(tl.max(others, 1) * scale, -1e30)  # A tile may be all padding.
        relative = tl.exp(others * scale - largest[:, None])
        if by_tile is not None:
            lse = largest + tl.log(tl.sum(relative, 1))
            tl.store(by_tile + id_tile.to(tl.int64) * tokens + token, lse, inside)
        if exps is not None:
            factor = tl.exp(tl.minimum(largest - tl.load(offsets + token, inside, 0), 80))
            if factors is not None:
                factor *= tl.load(factors + token, inside, 0)
            exps.store([first_token, first_id], (relative * factor[:, None]).to(exps.dtype))
