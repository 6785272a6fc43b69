"""gpt-oss mixes sliding and global attention, both with sinks, and has experts in every block."""

from typing import Any

from nemo_rl.models.family import Family
from nemo_rl.models.layers.experts import ClampedExperts
from nemo_rl.parallel.tensor import AttentionTP, SequenceSharded


def _alternating(config: Any) -> tuple[list[str]]:
    """vLLM gives the window to every other layer, from the first."""
    kinds = ("sliding_attention", "full_attention")
    return ([kinds[index % 2] for index in range(config.num_hidden_layers)],)


FAMILIES = [
    Family(
        model_types=("gpt_oss",),
        splits={
            "GptOssAttention": AttentionTP(per_head=("sinks",)),
            "GptOssMLP": SequenceSharded(),
        },
        swaps={"GptOssExperts": ClampedExperts},
        routers={"GptOssTopKRouter": "softmax"},
        norms={"GptOssRMSNorm": "plain"},
        unusual_attention="attention sinks",
        ignored={"hidden_act": ("silu",)},
        vllm_needs={
            "swiglu_limit": (7.0,),
            "swiglu_alpha": (1.702,),
            "rms_norm_eps": (1e-5,),
            "attention_bias": (True,),
            "layer_types": _alternating,
            "rope_parameters.rope_type": ("yarn",),
            "rope_parameters.attention_factor": (None,),
            "rope_parameters.mscale_all_dim": (None, 0),
        },
        stores_fused_experts=True,
        vllm_args={"moe_backend": "triton"},
        merges_lora=True,
        vllm_attention="TRITON_ATTN",
    )
]
