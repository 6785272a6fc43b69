"""This module shrinks a model's config, and keeps all that changes what the model computes.

Only counts and widths shrink. Any key that is not named here keeps its value. So does the size of
an attention head, on which the rotary settings depend.
"""

import math
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig

from nemo_rl.hf.model_config import ModelConfig
from nemo_rl.models.meta_init import build_skeleton
from nemo_rl.parallel.layout import Layout

VOCAB_SIZE = 251  # It is prime, so that every layout pads it.
_WIDTH = 64
_MLP_WIDTH = 48
_EXPERTS = 8
_AT_MOST = {
    # These are shorter than most samples, so that they matter.
    "sliding_window": 8,
    "attention_chunk_size": 8,
    "chunk_size": 16,
    "num_experts_per_tok": 2,
    "top_k_experts": 2,
    "q_lora_rank": 40,
    "kv_lora_rank": 48,
    # Keys and values differ in size, so that one cannot stand in for the other.
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    "ssm_state_size": 16,
    "mamba_head_dim": 32,
    "moe_latent_size": 32,
}
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")
# Each pair has the number of a recurrent layer's heads, and of the groups that share keys.
_RECURRENT_HEADS = (
    ("linear_num_value_heads", "linear_num_key_heads"),
    ("mamba_num_heads", "n_groups"),
)
# Attributes that end like this tell where a block is, and not what it computes.
_OF_PLACE = ("_idx", "store_full_length_kv")
_TOWER: dict[str, Any] = {
    "depth": 1,
    "num_hidden_layers": 1,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_heads": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "out_hidden_size": _WIDTH,
    "deepstack_visual_indexes": [0],
    "fullatt_block_indexes": [0],
}


def shrink(model: ModelConfig, layout: Layout) -> dict[str, Any]:
    """Return the config.json of a small model like `model`. `layout` must be able to split both."""
    settings: dict[str, Any] = model.parsed.to_dict()
    text = settings.get("text_config", settings)
    _keep_blocks(text, model.dimensions.blocks, _blocks_needed(model, layout))
    text |= _attention_sizes(model, layout)
    for layer in (text.get("per_layer_config") or {}).values():
        if "num_key_value_heads" in layer:
            fewest = math.gcd(layer["num_key_value_heads"], layout.tensor_parallel_size)
            layer["num_key_value_heads"] = fewest
    text |= {key: min(text[key], most) for key, most in _AT_MOST.items() if text.get(key)}
    for key, width in text.items():
        if key.endswith("intermediate_size") and width:
            text[key] = math.lcm(_MLP_WIDTH, layout.tensor_parallel_size)
    for heads, groups in _RECURRENT_HEADS:
        if heads in text:
            text[heads], text[groups] = _fewer_heads(text[heads], text[groups])
    # A router that picks groups of experts first must still have a choice within them.
    experts = math.lcm(_EXPERTS, 4 * (text.get("n_group") or 1), layout.expert_parallel_size)
    text |= {key: min(text[key], experts) for key in _EXPERT_COUNTS if text.get(key)}
    text["vocab_size"] = VOCAB_SIZE
    for key in ("pad_token_id", "bos_token_id", "eos_token_id"):
        if text.get(key) is not None:  # The padding token's embedding gets no gradient.
            text[key] = 0 if key == "pad_token_id" else 1
    if tower := settings.get("vision_config"):
        tower |= {key: size for key, size in _TOWER.items() if key in tower}
    for part in (settings, text, tower or {}):
        part["dtype"] = "float32"
    return settings


def _blocks_needed(model: ModelConfig, layout: Layout) -> int:
    """Count the first blocks, up to where every kind has occurred and every stage has one.

    Leaving out only the last blocks keeps the meaning of any key that gives a block's index or a
    period, whatever its name.
    """
    blocks = build_skeleton(model.parsed, torch.float32, "eager").get_decoder().layers
    kinds = [_kind(block, number, model.text) for number, block in enumerate(blocks)]
    last_new = max(kinds.index(kind) for kind in kinds)
    return min(max(last_new + 1, 2, layout.pipeline_parallel_size), len(blocks))


def _kind(block: nn.Module, number: int, config: PreTrainedConfig) -> list[Any]:
    """Describe a block by its modules, their settings, and its entries in the config's lists."""
    modules = [
        (type(module), name, value)
        for module in block.modules()
        for name, value in vars(module).items()
        if isinstance(value, bool | int | float | str | None) and not name.endswith(_OF_PLACE)
    ]
    lists = _by_block(config.to_dict(), config.num_hidden_layers)
    return [*modules, *(values[number] for values in lists.values())]


def _by_block(text: dict[str, Any], blocks: int) -> dict[str, list[Any]]:
    """Return the config's lists that have an entry for each block."""
    return {
        key: value
        for key, value in text.items()
        if isinstance(value, list) and len(value) == blocks and "layer" in key
    }


def _keep_blocks(text: dict[str, Any], blocks: int, kept: int) -> None:
    text |= {key: values[:kept] for key, values in _by_block(text, blocks).items()}
    text["num_hidden_layers"] = kept
    if by_layer := text.get("per_layer_config"):
        text["per_layer_config"] = {key: it for key, it in by_layer.items() if int(key) < kept}


def _attention_sizes(model: ModelConfig, layout: Layout) -> dict[str, int]:
    real = model.dimensions
    heads, kv_heads = _fewer_heads(
        real.query_heads, real.kv_heads, layout.cp_tp_size, layout.tensor_parallel_size
    )
    # Some models take the size of a head from their width, whatever `head_dim` says.
    implied = model.text.hidden_size // real.query_heads
    is_implied = (model.text.to_dict().get("head_dim") or implied) == implied
    return {
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "hidden_size": heads * implied if is_implied else _WIDTH,
    }


def _fewer_heads(heads: int, groups: int, head_ranks: int = 1, tp: int = 1) -> tuple[int, int]:
    """Return the fewest heads and groups that the ranks can share as they do the real ones.

    If there were several groups, or several heads in a group, there still are.
    """
    few_groups = _smallest_divisor(groups, math.gcd(groups, tp), above=1)
    above = few_groups if heads > groups else 0
    few_heads = _smallest_divisor(heads, math.lcm(few_groups, head_ranks), above)
    return few_heads, few_groups if heads > groups else few_heads


def _smallest_divisor(number: int, multiple_of: int, above: int) -> int:
    candidates = range(multiple_of, number, multiple_of)
    return next((it for it in candidates if it > above and number % it == 0), number)
