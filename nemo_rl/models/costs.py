"""Estimates of a model's arithmetic and memory, taken before it is split."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import nn
from transformers import PreTrainedConfig

from nemo_rl.models.layers.experts import Experts
from nemo_rl.models.layers.recurrent import RecurrentMixer
from nemo_rl.parallel.packing import PackedRow

_UNCOMPILED = 3  # Such a block also keeps its elementwise results, many of them in float32.


@dataclass(frozen=True)
class Costs:
    width: int
    vocab_size: int
    parameters: int
    products_per_token: int
    """Multiplications in the blocks, but for attention's."""
    products_per_pair: int
    """In one layer's attention, for a query and a key."""
    windows: list[int | None]
    """Of each attention layer."""
    kept_per_token: list[int]
    """For each compiled block, the numbers that its backward pass needs."""
    cached_per_token: int
    """The numbers in a generator's keys and values."""
    state_size: int
    """The numbers in a sample's recurrent states."""

    @property
    def head_size(self) -> int:
        return self.width * self.vocab_size

    @classmethod
    def of(cls, blocks: Sequence[nn.Module], config: PreTrainedConfig) -> "Costs":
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
            kept_per_token=[
                4 * width + sum(_kept(module, top_k) for module in block.modules())
                for block in blocks
            ],
        )

    def training_flops(self, row: PackedRow) -> float:
        """Multiplications and additions in the forward and backward pass over `row`."""
        segments = list(zip(row.segments.query_lengths, row.segments.key_lengths, strict=True))
        pairs = sum(
            self.windows.count(window) * (_pairs(keys, window) - _pairs(keys - queries, window))
            for window in set(self.windows)
            for queries, keys in segments
        )
        dense = self.products_per_token * len(row.tokens) + self.head_size * len(row.targets)
        return 6.0 * (dense + self.products_per_pair * pairs)

    def activations_per_token(self, checkpointed: bool, compiled: bool) -> int:
        """The numbers that the backward pass keeps, with room for one block's temporaries."""
        blocks = [it * (1 if compiled else _UNCOMPILED) for it in self.kept_per_token]
        kept = len(blocks) * self.width + max(blocks) if checkpointed else sum(blocks)
        return kept + 2 * max(blocks)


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


def _kept(module: nn.Module, top_k: int) -> int:
    """The outputs of matmuls, and the inputs and outputs of what runs between compiled parts."""
    if isinstance(module, Experts):
        return top_k * sum(2 * weight.shape[1] for weight in module.parameters())
    if isinstance(module, RecurrentMixer):
        return 14 * module.heads * module.value_dim
    if hasattr(module, "o_proj"):
        return sum(it.out_features for it in module.children() if isinstance(it, nn.Linear))
    return module.out_features if isinstance(module, nn.Linear) else 0
