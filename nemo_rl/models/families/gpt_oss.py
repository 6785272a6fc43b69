"""gpt-oss mixes sliding and global attention, both with sinks, and has experts in every block."""

from nemo_rl.models.family import Family
from nemo_rl.models.layers.experts import ClampedExperts
from nemo_rl.parallel.tensor import AttentionTP, SequenceSharded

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
        stores_fused_experts=True,
        vllm_args={"moe_backend": "triton"},
        merges_lora=True,
        vllm_attention="TRITON_ATTN",
    )
]
