"""Qwen2.5-VL and Qwen3-VL put a vision tower before the blocks of Qwen2 and Qwen3."""

from dataclasses import replace

from nemo_rl.models.family import SILU, Family, Prefixes, Values
from nemo_rl.models.layers.experts import GatedExperts
from nemo_rl.models.layers.vision import DeepStackTower, WindowedTower
from nemo_rl.parallel.tensor import AttentionTP, MlpTP, SequenceSharded

TOWER_VLLM_NEEDS: dict[str, Values] = {
    "outer.vision_config.rope_parameters.rope_theta": (10000.0,),
    "outer.rms_norm_eps": (1e-6,),  # vLLM would use it in the tower, and transformers does not.
}
_QWEN2_5 = Family(
    model_types=("qwen2_5_vl",),
    splits={"Qwen2_5_VLAttention": AttentionTP(), "Qwen2MLP": MlpTP()},
    norms={"Qwen2_5_VLRMSNorm": "plain"},
    mrope={"mrope_section": [16, 24, 24], "mrope_interleaved": False},
    prefixes=(Prefixes(), Prefixes("model.language_model.")),
    tower=WindowedTower,
    tower_vllm_needs=TOWER_VLLM_NEEDS,
    towers={"visual.": "visual", "model.visual.": "visual"},
)
_QWEN3 = Family(
    model_types=("qwen3_vl",),
    splits={"Qwen3VLTextAttention": AttentionTP(), "Qwen3VLTextMLP": MlpTP()},
    norms={"Qwen3VLTextRMSNorm": "plain"},
    mrope={"mrope_section": [24, 20, 20], "mrope_interleaved": True},
    ignored={"use_sliding_window": (False,), "qk_norm": (True,)},
    prefixes=(Prefixes("model.language_model."),),
    tower=DeepStackTower,
    tower_vllm_needs=TOWER_VLLM_NEEDS,
    towers={"model.visual.": "visual"},
)
_QWEN3_MOE = replace(
    _QWEN3,
    model_types=("qwen3_vl_moe",),
    splits={
        "Qwen3VLMoeTextAttention": AttentionTP(),
        "Qwen3VLMoeTextMLP": MlpTP(),
        "Qwen3VLMoeTextSparseMoeBlock": SequenceSharded(),
    },
    swaps={"Qwen3VLMoeTextExperts": GatedExperts},
    routers={"Qwen3VLMoeTextTopKRouter": "softmax"},
    norms={"Qwen3VLMoeTextRMSNorm": "plain"},
    ignored={**_QWEN3.ignored, "norm_topk_prob": (True,), "shared_expert_intermediate_size": (0,)},
    vllm_needs={"hidden_act": SILU},
    files_transpose_experts=True,
    vllm_args={"moe_backend": "triton"},
)
FAMILIES = [_QWEN2_5, _QWEN3, _QWEN3_MOE]
