"""GLM-4.5 to 4.7 have a few dense blocks, and then routed experts beside a shared one."""

from typing import Any

from nemo_rl.models.family import Family
from nemo_rl.models.layers.experts import GatedExperts
from nemo_rl.models.layers.shared_expert import shared_forward
from nemo_rl.parallel.tensor import AttentionTP, MlpTP, SequenceSharded


def mtp_prefixes(config: Any) -> tuple[str, ...]:
    """The files store the multi-token prediction head as further blocks."""
    first, count = config.num_hidden_layers, getattr(config, "num_nextn_predict_layers", 1)
    return tuple(f"model.layers.{first + number}." for number in range(count))


FAMILIES = [
    Family(
        model_types=("glm4_moe",),
        splits={
            "Glm4MoeAttention": AttentionTP(),
            "Glm4MoeMLP": MlpTP(),
            "Glm4MoeMoE": SequenceSharded(),
        },
        swaps={"Glm4MoeExperts": GatedExperts},
        overlapped={"Glm4MoeMoE": shared_forward},
        routers={"Glm4MoeTopkRouter": "sigmoid"},
        norms={"Glm4MoeRMSNorm": "plain"},
        float32_weights=(".mlp.gate.weight", ".e_score_correction_bias"),
        ignored={"scoring_func": ("sigmoid",), "topk_method": ("noaux_tc",)},
        partial_rotary="any",
        untrained=mtp_prefixes,
        vllm_args={"moe_backend": "triton"},
    )
]
