"""DeepSeek-V3 and GLM-4.7-Flash have latent attention, and otherwise the blocks of GLM-4.5."""

from typing import Any

from nemo_rl.models.families.glm4_moe import mtp_prefixes
from nemo_rl.models.family import Family, Values
from nemo_rl.models.layers.experts import GatedExperts
from nemo_rl.models.layers.shared_expert import shared_forward
from nemo_rl.parallel.tensor import LatentAttentionTP, MlpTP, SequenceSharded


def _dense_blocks(config: Any) -> tuple[int, ...]:
    """transformers finds GLM-4.7-Flash's dense blocks in a list, and vLLM by their number."""
    return (config.mlp_layer_types.count("dense"),)


def _mscales(config: Any) -> tuple[float | None, ...]:
    """transformers follows YaRN's `mscale` only beside an `mscale_all_dim`, and vLLM always."""
    rope = config.rope_parameters
    return (rope.get("mscale") or 1.0,) if rope.get("mscale_all_dim") else (1.0,)


def _all_dim_mscales(config: Any) -> tuple[float | None, ...]:
    """Likewise, only vLLM divides the rotary factor by an `mscale_all_dim` that stands alone."""
    rope = config.rope_parameters
    return (rope.get("mscale_all_dim") or 0,) if rope.get("mscale") else (0,)


_VLLM_NEEDS: dict[str, Values] = {
    "rope_interleave": (True,),
    "attention_bias": (False,),
    "rope_parameters.rope_type": ("default", "yarn"),  # vLLM takes any scaling for YaRN.
    "rope_parameters.attention_factor": (None,),
    "rope_parameters.truncate": (True,),
    "rope_parameters.mscale": _mscales,
    "rope_parameters.mscale_all_dim": _all_dim_mscales,
}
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
        vllm_needs=_VLLM_NEEDS,
        untrained=mtp_prefixes,
        vllm_args={"moe_backend": "triton"},
        merges_lora=True,
        vllm_attention="TRITON_MLA",
    )
    for model_type, name in (("deepseek_v3", "DeepseekV3"), ("glm4_moe_lite", "Glm4MoeLite"))
]
