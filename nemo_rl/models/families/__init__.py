"""This private package declares the model families.

A family's declaration lets its models use tensor, context and expert parallelism, where they apply.
A model of no declared family can be sharded only by FSDP.
"""

from transformers import PreTrainedConfig

from nemo_rl.models.families import (
    deepseek_v3,
    gemma2,
    gemma3,
    gemma4,
    glm4,
    glm4_moe,
    gpt_oss,
    llama,
    minimax_m2,
    mistral,
    nemotron_h,
    qwen3_5,
    qwen3_moe,
    qwen3_next,
    qwen_vl,
)
from nemo_rl.models.family import Family
from nemo_rl.models.layers.vision import Tower

FAMILIES: dict[str, Family] = {
    model_type: family
    for file in (
        llama,
        qwen3_moe,
        gemma2,
        gemma3,
        gemma4,
        qwen3_5,
        qwen3_next,
        nemotron_h,
        glm4,
        glm4_moe,
        minimax_m2,
        mistral,
        qwen_vl,
        gpt_oss,
        deepseek_v3,
    )
    for family in file.FAMILIES
    for model_type in family.model_types
}


def family_of(model_type: str) -> Family:
    """Return the family of `model_type`.

    A type that no family declares gets an empty `Family`, under which only FSDP can shard it.
    """
    return FAMILIES.get(model_type, Family(model_types=(model_type,)))


def tower_of(config: PreTrainedConfig) -> type[Tower] | None:
    """Return the class that encodes the model's images, or None if it takes none."""
    return family_of(config.model_type).tower if hasattr(config, "vision_config") else None
