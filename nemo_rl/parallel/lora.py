"""This module has LoRA's layers, and says how tensor parallelism shards them."""

import hashlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nemo_rl.kernels.compiling import mark_dynamic
from nemo_rl.kernels.grouped import grouped_linear
from nemo_rl.parallel.collectives import Axis
from nemo_rl.parallel.shards import ShardSpecs, shard_parameter

_ALIGNMENT = 8  # A grouped matmul needs rows of a multiple of 16 bytes.


class Factors(nn.Module):
    """These make the low-rank update `scale * up @ down` to a weight of `shape`.

    If that is [..., outputs, inputs], `up` is [..., outputs, dim] and `down` is [..., dim, inputs].
    Their master weights are float32.
    """

    scale: Tensor

    def __init__(self, shape: Sequence[int], dim: int, scale: float) -> None:
        super().__init__()
        *experts, outputs, inputs = shape
        empty = partial(torch.empty, dtype=torch.float32, device="meta")
        self.down = nn.Parameter(empty((*experts, dim, inputs)))
        self.up = nn.Parameter(empty((*experts, outputs, dim)))
        # The scale is a tensor, so that compiled code and CUDA graphs see it change.
        self.register_buffer("scale", torch.tensor(scale, dtype=torch.float32), persistent=False)


class ExpertAdapter(Factors):
    """This holds an adapter for each expert in a stacked weight. EP shards it with the experts."""

    def forward(self, tokens: Tensor, counts: Tensor) -> Tensor:
        """Return the update to the outputs, for `tokens` that are sorted by expert."""
        down: Tensor = self.down
        up: Tensor = self.up
        if padding := -up.shape[-1] % _ALIGNMENT:
            down, up = F.pad(down, (0, 0, 0, padding)), F.pad(up, (0, padding))
        return grouped_linear(grouped_linear(tokens, down, counts) * self.scale, up, counts)


class Adapter(Factors):
    """This is the adapter of a linear layer.

    If the layer is sharded by TP, so is one of the two factors. The other is replicated on the TP
    ranks, and `fsdp.shard` sums its gradients over them.
    """

    def __init__(self, outputs: int, inputs: int, dim: int, scale: float, dropout: float) -> None:
        super().__init__((outputs, inputs), dim, scale)
        self._dropout = dropout
        self._mask_key = ""
        self._ranks_per_input = 1

    def forward(
        self, hidden: Tensor, collective: Callable[[Tensor], Tensor] | None = None
    ) -> Tensor:
        """Return the update to the layer's output. Dropout applies only while gradients are on.

        A `collective` over tokens runs between `down` and `up`, where it has the least to send.
        """
        if self._dropout and torch.is_grad_enabled():
            hidden = self._dropped(hidden)
        narrow = F.linear(hidden, self.down) * self.scale
        return F.linear(narrow if collective is None else collective(narrow), self.up)

    def seed_dropout(self, key: str, rank: int) -> None:
        """Seed the dropout mask of all calls from now on.

        Ranks that see the same input get the same mask.
        """
        self._mask_key = f"{key} {rank // self._ranks_per_input}"

    def make_column_parallel(self, tp: Axis, copies: Axis, input_is_gathered: bool) -> ShardSpecs:
        """Shard `up` by its outputs, to match a column-parallel base layer.

        If `input_is_gathered`, all ranks of `tp` see the same tokens. Otherwise each sees its own.
        """
        self._ranks_per_input = tp.size if input_is_gathered else 1
        return shard_parameter(self, "up", 0, tp, copies)

    def make_replicated(self, tp: Axis) -> None:
        """Match a base layer of which all ranks of `tp` have a copy, and see the same tokens."""
        self._ranks_per_input = tp.size

    def make_row_parallel(self, tp: Axis) -> ShardSpecs:
        """Shard `down` by its inputs, to match a row-parallel base layer."""
        return shard_parameter(self, "down", 1, tp)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _dropped(self, hidden: Tensor) -> Tensor:
        """Apply dropout with a mask that depends only on the key from `seed_dropout`."""
        seed = int.from_bytes(hashlib.sha256(self._mask_key.encode()).digest()[:8])
        generator = torch.Generator(hidden.device).manual_seed(seed)
        kept = torch.empty(hidden.shape, dtype=torch.bool, device=hidden.device)
        dropped = hidden * kept.bernoulli_(1 - self._dropout, generator=generator)
        dropped = dropped / (1 - self._dropout)
        mark_dynamic(dropped, dropped.ndim - 2)
        return dropped


class AdaptedLinear(nn.Module):
    """This linear layer adds an adapter's output to its own.

    It is a class and not a hook, because torch 2.14 would reuse one block's compiled code for
    another block that differs from it only in its hooks.
    """

    def __init__(self, base: Any, adapter: Adapter) -> None:
        super().__init__()
        self.weight = base.weight
        self.bias = base.bias
        self.adapter = adapter
        self.linear = getattr(base, "linear", F.linear)  # The layer may have its own kernel.

    def forward(self, hidden: Tensor) -> Tensor:
        output: Tensor = self.linear(hidden, self.weight, self.bias) + self.adapter(hidden)
        return output
