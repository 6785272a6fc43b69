"""Gemma 4's global layers have wider heads than its sliding ones, and it may add routed experts.

Only its text model is trained.
"""

from dataclasses import replace
from typing import Any

from nemo_rl.models.family import Family, Prefixes
from nemo_rl.models.layers.experts import GatedExperts
from nemo_rl.parallel.tensor import AttentionTP, MlpTP, SequenceSharded


def _without_kept_states(attention: Any) -> Any:
    """Two layers would keep their keys and values until the pass ends, for a draft model."""
    attention.store_full_length_kv = False
    return attention


def _activations(config: Any) -> tuple[str, ...]:
    """vLLM's routed experts have one activation, whatever the config says."""
    return ("gelu_pytorch_tanh",) if config.enable_moe_block else (config.hidden_activation,)


def _expert_counts(config: Any) -> tuple[int | None, ...]:
    """vLLM builds experts if the config counts any, even with `enable_moe_block` off."""
    return (config.num_experts,) if config.enable_moe_block else (None,)


_TEXT = Family(
    model_types=("gemma4_text",),
    splits={
        "Gemma4TextAttention": AttentionTP(),
        "Gemma4TextMLP": MlpTP(),
        "Gemma4TextRouter": SequenceSharded(is_flat=True, gathers=False),
        "Gemma4TextExperts": SequenceSharded(is_flat=True),
    },
    swaps={"Gemma4TextExperts": GatedExperts, "Gemma4TextAttention": _without_kept_states},
    routers={"Gemma4TextRouter": "probabilities"},
    norms={"Gemma4RMSNorm": "plain"},
    gates=("proj",),
    not_in_peft=("proj",),
    unusual_attention="heads too wide for flash attention",
    attends_in_chunks=True,
    caps_logits=True,
    per_layer=("head_dim", "num_key_value_heads"),
    partial_rotary=("proportional",),
    refused=("attn_logit_softcapping",),  # Only vLLM would follow it.
    refused_because={
        "num_kv_shared_layers": "those blocks read the keys and values of earlier ones, and "
        "recomputation and pipeline stages pass only hidden states from block to block",
        "hidden_size_per_layer_input": "every block then reads an embedding of its own, and the "
        "trainer shards and runs only the first block's",
    },
    vllm_needs={"hidden_activation": _activations, "num_experts": _expert_counts},
    stores_fused_experts=True,
    vllm_args={"moe_backend": "triton"},
    merges_lora=True,
    vllm_attention="TRITON_ATTN",
)
_TOWERS = ("vision_tower", "embed_vision", "audio_tower", "embed_audio")
_MULTIMODAL = replace(
    _TEXT,
    model_types=("gemma4",),
    prefixes=(Prefixes("model.language_model."),),
    towers={f"model.{name}.": name for name in _TOWERS},
    vllm_args={**_TEXT.vllm_args, "language_model_only": True},
)
FAMILIES = [_TEXT, _MULTIMODAL]
