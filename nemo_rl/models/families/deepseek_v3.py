"""DeepSeek-V3 and GLM-4.7-Flash have latent attention, and otherwise the blocks of GLM-4.5."""

from typing import Any

from nemo_rl.models.families.glm4_moe import mtp_prefixes
from nemo_rl.models.family import Family
from nemo_rl.models.layers.experts import GatedExperts
from nemo_rl.models.layers.shared_expert import shared_forward
from nemo_rl.parallel.tensor import LatentAttentionTP, MlpTP, SequenceSharded


def _dense_blocks(config: Any) -> tuple[int, ...]:
    """transformers finds GLM-4.7-Flash's dense blocks in a list, and vLLM by their number."""
    return (config.mlp_layer_types.count("dense"),)


FAMILIES = [
    Family(
        model_types=(model_type,),
        splits={
            f"{name}Attention": LatentAttentionTP(),
            f"{name}MLP": MlpTP(),
            f"{name}MoE": SequenceSharded(),
        },
        swaps={f"{name}Experts": GatedExperts},
        overlapped={f"{name}MoE": shared_forward},
        routers={f"{name}TopkRouter": "sigmoid"},
        norms={f"{name}RMSNorm": "plain"},
        float32_weights=(".e_score_correction_bias",),
        refused=("index_topk", "llama_4_scaling"),  # Only vLLM would follow these.
        assumed={
            "scoring_func": "sigmoid",
            "topk_method": "noaux_tc",
            "moe_layer_freq": 1,
            "moe_router_dtype": "float32",
        },
        ignored={"first_k_dense_replace": _dense_blocks} if name == "Glm4MoeLite" else {},
        untrained=mtp_prefixes,
        vllm_args={"moe_backend": "triton"},
        merges_lora=True,
        vllm_attention="TRITON_MLA",
    )
    for model_type, name in (("deepseek_v3", "DeepseekV3"), ("glm4_moe_lite", "Glm4MoeLite"))
]
