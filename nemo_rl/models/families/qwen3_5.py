"""Qwen3.5, dense or MoE, has Gated DeltaNet in most blocks and gated attention in the others."""

from dataclasses import replace
from typing import Any

from nemo_rl.models.families.qwen_vl import TOWER_VLLM_NEEDS
from nemo_rl.models.family import Family, MtpLayout, Prefixes, Values
from nemo_rl.models.layers.experts import GatedExperts
from nemo_rl.models.layers.recurrent import GatedDeltaNet
from nemo_rl.models.layers.shared_expert import gated_shared_forward
from nemo_rl.models.layers.vision import QwenTower
from nemo_rl.parallel.tensor import AttentionTP, MlpTP, SequenceSharded


def mtp_with(count: int) -> MtpLayout | None:
    """Describe an MTP head of `count` blocks."""
    if not count:
        return None
    return MtpLayout(
        depth=count,
        blocks={"num_hidden_layers": count, "layer_types": ["full_attention"] * count},
        embedding_norm="mtp.pre_fc_norm_embedding",
        hidden_norm="mtp.pre_fc_norm_hidden",
        join="mtp.fc",
        last_norm="mtp.norm",
    )


IGNORED: dict[str, tuple[Any, ...]] = {
    "attn_output_gate": (True,),
    "output_gate_type": ("silu", "swish"),
    "layer_scale": (False,),
    "qkv_bias": (False,),
}
VLLM_NEEDS: dict[str, Values] = {"attention_bias": (False,)}
_DENSE = Family(
    model_types=("qwen3_5", "qwen3_5_text"),
    splits={
        "Qwen3_5Attention": AttentionTP(),  # Each head's gate lies beside its query in q_proj.
        "Qwen3_5GatedDeltaNet": SequenceSharded(),
        "Qwen3_5MLP": MlpTP(),
    },
    swaps={"Qwen3_5GatedDeltaNet": GatedDeltaNet},
    norms={"Qwen3_5RMSNorm": "zero-centered"},
    gates=("in_proj_a", "in_proj_b", "shared_expert_gate"),
    float32_weights=(".A_log", ".dt_bias", ".linear_attn.norm.weight"),
    ignored=IGNORED,
    vllm_needs=VLLM_NEEDS,
    tower_ignored={"outer.vision_config.deepstack_visual_indexes": ([],)},
    tower_vllm_needs=TOWER_VLLM_NEEDS,
    partial_rotary="any",
    prefixes=(Prefixes("model.language_model."), Prefixes()),
    tower=QwenTower,
    towers={"model.visual.": "visual"},
    mtp=lambda config: mtp_with(getattr(config, "mtp_num_hidden_layers", 0)),
    vllm_args={"gdn_prefill_backend": "triton"},
)
_MOE = replace(
    _DENSE,
    model_types=("qwen3_5_moe", "qwen3_5_moe_text"),
    splits={
        "Qwen3_5MoeAttention": AttentionTP(),
        "Qwen3_5MoeGatedDeltaNet": SequenceSharded(),
        "Qwen3_5MoeSparseMoeBlock": SequenceSharded(),
    },
    swaps={"Qwen3_5MoeGatedDeltaNet": GatedDeltaNet, "Qwen3_5MoeExperts": GatedExperts},
    overlapped={"Qwen3_5MoeSparseMoeBlock": gated_shared_forward},
    routers={"Qwen3_5MoeTopKRouter": "softmax"},
    norms={"Qwen3_5MoeRMSNorm": "zero-centered"},
    ignored=IGNORED
    | {"norm_topk_prob": (True,), "mlp_only_layers": ([],), "decoder_sparse_step": (1,)},
    sends_fused_experts=True,
    vllm_args={**_DENSE.vllm_args, "moe_backend": "triton"},
)
FAMILIES = [_DENSE, _MOE]
