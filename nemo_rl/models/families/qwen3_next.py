"""Qwen3-Next is like Qwen3.5 MoE, but its Gated DeltaNet has fused projections."""

from nemo_rl.models.families.qwen3_5 import IGNORED, VLLM_NEEDS, mtp_with
from nemo_rl.models.family import Family
from nemo_rl.models.layers.experts import GatedExperts
from nemo_rl.models.layers.recurrent import FusedGatedDeltaNet
from nemo_rl.models.layers.shared_expert import gated_shared_forward
from nemo_rl.parallel.tensor import AttentionTP, MlpTP, SequenceSharded

FAMILIES = [
    Family(
        model_types=("qwen3_next",),
        splits={
            "Qwen3NextAttention": AttentionTP(),  # Each head's gate lies beside its query.
            "Qwen3NextGatedDeltaNet": SequenceSharded(),
            "Qwen3NextMLP": MlpTP(),
            "Qwen3NextSparseMoeBlock": SequenceSharded(),
        },
        swaps={"Qwen3NextGatedDeltaNet": FusedGatedDeltaNet, "Qwen3NextExperts": GatedExperts},
        overlapped={"Qwen3NextSparseMoeBlock": gated_shared_forward},
        routers={"Qwen3NextTopKRouter": "softmax"},
        norms={"Qwen3NextRMSNorm": "zero-centered"},
        gates=("in_proj_ba", "shared_expert_gate"),
        float32_weights=(".A_log", ".dt_bias", ".linear_attn.norm.weight"),
        ignored=IGNORED,
        vllm_needs=VLLM_NEEDS,
        partial_rotary="any",
        # The releases' configs do not mention their head, and vLLM then assumes one block.
        mtp=lambda config: mtp_with(getattr(config, "num_nextn_predict_layers", 1)),
        vllm_args={"gdn_prefill_backend": "triton", "moe_backend": "triton"},
    )
]
