"""Estimates of a model's arithmetic and memory."""

from nemo_rl.models.causal_lm import CausalLM
from nemo_rl.parallel.packing import PackedRow


def training_flops(model: CausalLM, row: PackedRow) -> float:
    """Multiplications and additions in the forward and backward pass over `row`."""
    config, segments = model.config, row.segments
    in_blocks = sum(weight.numel() for block in model.blocks for weight in block.parameters())
    pairs = sum(
        queries * (keys - (queries - 1) / 2)
        for queries, keys in zip(segments.query_lengths, segments.key_lengths, strict=True)
    )
    head_dim = getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)
    attention = 2 * pairs * len(model.blocks) * config.num_attention_heads * head_dim
    return float(
        6 * (in_blocks * len(row.tokens) + model.head.numel() * len(row.targets) + attention)
    )


def activation_bytes_per_token(model: CausalLM, element_size: int, checkpointed: bool) -> int:
    """What the backward pass keeps for each token, with room for one block's temporaries."""
    width, layers = model.config.hidden_size, len(model.blocks)
    # The two norms keep float32 copies; the MLP keeps gate, activation, up and their product.
    block = 16 * width + element_size * (12 * width + 4 * model.config.intermediate_size)
    kept = layers * element_size * width + block if checkpointed else layers * block
    return int(kept + block)
