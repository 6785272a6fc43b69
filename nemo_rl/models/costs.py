"""Estimates of a model's arithmetic and memory, taken before it is split."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import nn
from transformers import PreTrainedConfig

from nemo_rl.batch.packing import PackedRow
from nemo_rl.models.layers.experts import Experts
from nemo_rl.models.layers.recurrent import RecurrentMixer
from nemo_rl.models.layers.vision import Tower
from nemo_rl.parallel.layout import Layout

_UNCOMPILED = 3  # Such a block also keeps its elementwise results, many of them in float32.


class SavedActivations(NamedTuple):
    """The numbers that a compiled block's backward pass needs, for each token."""

    between: int
    """Between the modules that TP splits."""
    inside: int
    for_ep: int
    """More, in the copies that cross ranks."""
    for_cp: int


class TowerCosts(NamedTuple):
    parameters: int = 0
    is_trained: bool = False
    blocks: int = 0
    width: int = 0
    patches_per_token: int = 0
    products_per_patch: int = 0
    """Multiplications in one block, but for attention's."""
    kept_per_patch: int = 0
    """By one block, which is not compiled."""

    @classmethod
    def of(cls, tower: Tower) -> "TowerCosts":
        linears = [it for it in tower.blocks[0].modules() if isinstance(it, nn.Linear)]
        width = linears[0].in_features
        return cls(
            parameters=sum(weight.numel() for weight in tower.parameters()),
            is_trained=any(weight.requires_grad for weight in tower.parameters()),
            blocks=len(tower.blocks),
            width=width,
            patches_per_token=tower.patches_per_token,
            products_per_patch=sum(it.weight.numel() for it in linears),
            # Both norms' inputs and outputs, attention's states and output, and the MLP's units
            # before and after their activation. Rotating queries and keys may copy them.
            kept_per_patch=10 * width + 2 * linears[-1].in_features,
        )

    def flops(self, tokens: int) -> float:
        """For one image."""
        patches = tokens * self.patches_per_token
        products = self.blocks * patches * (self.products_per_patch + 2 * self.width * patches)
        return (6.0 if self.is_trained else 2.0) * products

    def kept(self, layout: Layout) -> float:
        """Numbers on one rank, for each token of a row that holds nothing but images."""
        per_patch = self.blocks * self.kept_per_patch
        if layout.activation_checkpointing:
            per_patch = self.blocks * self.width + self.kept_per_patch
        return self.is_trained * per_patch * self.patches_per_token / layout.cp_tp_size


@dataclass(frozen=True)
class Costs:
    width: int
    vocab_size: int
    parameters: int
    """Of the text model."""
    products_per_token: int
    """Multiplications in the blocks, but for attention's."""
    products_per_pair: int
    """In one layer's attention, for a query and a key."""
    windows: list[int | None]
    """Of each attention layer."""
    kept: list[SavedActivations]
    cached_per_token: int
    """The numbers in a generator's keys and values."""
    state_size: int
    """The numbers in a sample's recurrent states."""
    tower: TowerCosts
    is_frozen: bool = False
    """Whether only adapters are trained, whose own cost is left out."""

    @property
    def head_size(self) -> int:
        return self.width * self.vocab_size

    @classmethod
    def of(
        cls, blocks: Sequence[nn.Module], config: PreTrainedConfig, tower: Tower | None = None
    ) -> "Costs":
        width, top_k = config.hidden_size, getattr(config, "num_experts_per_tok", 0)
        heads = config.num_attention_heads
        modules = [module for block in blocks for module in block.modules()]
        head_dim = getattr(config, "head_dim", None) or width // heads
        kv_heads = getattr(config, "num_key_value_heads", None) or heads
        windows = [getattr(it, "sliding_window", None) for it in modules if hasattr(it, "o_proj")]
        tables = (1 if config.tie_word_embeddings else 2) * width * config.vocab_size
        return cls(
            width,
            config.vocab_size,
            parameters=tables + sum(it.numel() for block in blocks for it in block.parameters()),
            products_per_token=sum(_products(module, top_k) for module in modules),
            products_per_pair=2 * heads * head_dim,
            windows=windows,
            cached_per_token=2 * kv_heads * head_dim * len(windows),
            state_size=sum(it.state_size for it in modules if isinstance(it, RecurrentMixer)),
            kept=[_kept(block, width, top_k) for block in blocks],
            tower=TowerCosts.of(tower) if tower else TowerCosts(),
        )

    def training_flops(self, row: PackedRow, with_backward: bool = True) -> float:
        """Multiplications and additions in the forward pass over `row`, and the backward one."""
        segments = list(zip(row.segments.query_lengths, row.segments.key_lengths, strict=True))
        pairs = sum(
            self.windows.count(window) * (_pairs(keys, window) - _pairs(keys - queries, window))
            for window in set(self.windows)
            for queries, keys in segments
        )
        dense = self.products_per_token * len(row.tokens) + self.head_size * len(row.targets)
        images = sum(self.tower.flops(it.image.size) for it in row.placed_images())
        flops = 6.0 * (dense + self.products_per_pair * pairs) + images
        return flops - 2.0 * dense * self.is_frozen if with_backward else flops / 3

    def activations(self, layout: Layout, compiled: bool) -> tuple[float, list[float]]:
        """Numbers on one rank, for each token of a row: those that the backward pass starts with,
        and those that each block adds to them as it runs."""
        tp, cp = layout.tensor_parallel_size, layout.context_parallel_size
        slices = tp if layout.sequence_parallel else 1
        gathered = 2 * self.width * (slices > 1)  # The inputs of attention and of the MLP.
        blocks = [
            gathered
            + (it.between / slices + it.inside / tp) * (1 if compiled else _UNCOMPILED)
            + (it.for_ep * (layout.expert_parallel_size > 1) + it.for_cp * (cp > 1)) / tp
            for it in self.kept
        ]
        tower = self.tower.kept(layout)
        if layout.activation_checkpointing:
            return tower + len(blocks) * self.width / slices / cp, [2 * it / cp for it in blocks]
        return tower + sum(blocks) / cp, [it / cp for it in blocks]


def _pairs(tokens: int, window: int | None) -> int:
    """Of a query and a key that it sees, among the first `tokens` of a sample."""
    reach = min(tokens, window or tokens)
    return tokens * reach - reach * (reach - 1) // 2


def _products(module: nn.Module, top_k: int) -> int:
    if isinstance(module, Experts):
        return top_k * sum(weight[0].numel() for weight in module.parameters())
    if isinstance(module, RecurrentMixer):
        return 2 * module.state_size  # A write and a read.
    # Linear layers, convolutions and routers.
    return sum(weight.numel() for weight in module.parameters(recurse=False) if weight.ndim > 1)


def _kept(block: nn.Module, width: int, top_k: int) -> SavedActivations:
    """The outputs of norms and matmuls, and what the kernels between compiled parts keep."""
    inside = for_ep = for_cp = 0
    for name, module in block.named_modules():
        if isinstance(module, Experts):
            inside += top_k * sum(weight.shape[1] for weight in module.parameters())
            for_ep += top_k * width
        elif isinstance(module, RecurrentMixer):
            inside += module.kept_per_value * module.heads * module.value_dim
            for_cp += 3 * module.heads * module.value_dim
        elif isinstance(module, nn.Linear) and name.endswith("o_proj"):
            inside += module.in_features
            for_cp += 2 * module.in_features
        elif isinstance(module, nn.Linear) and not name.endswith(("down_proj", "out_proj")):
            inside += module.out_features
        if hasattr(module, "q_norm"):
            inside += module.get_parameter("o_proj.weight").shape[1]  # Queries, before and after.
    norms = sum("norm" in name for name, _ in block.named_children())
    return SavedActivations((3 * norms + 2) * width // 4, inside, for_ep, for_cp)
