"""Qwen3-MoE has routed experts, though some of its blocks may have a dense MLP."""

from nemo_rl.models.family import SILU, Family
from nemo_rl.models.layers.experts import GatedExperts
from nemo_rl.parallel.tensor import AttentionTP, MlpTP, SequenceSharded

FAMILIES = [
    Family(
        model_types=("qwen3_moe",),
        splits={
            "Qwen3MoeAttention": AttentionTP(),
            "Qwen3MoeMLP": MlpTP(),
            "Qwen3MoeSparseMoeBlock": SequenceSharded(),
        },
        swaps={"Qwen3MoeExperts": GatedExperts},
        routers={"Qwen3MoeTopKRouter": "softmax"},
        norms={"Qwen3MoeRMSNorm": "plain"},
        ignored={"shared_expert_intermediate_size": (0,)},
        vllm_needs={"hidden_act": SILU},
        vllm_args={"moe_backend": "triton"},
    )
]
