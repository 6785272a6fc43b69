"""MiniMax-M2 has routed experts in every block, and norms that span all of attention's heads."""

from typing import Any

from nemo_rl.models.family import SILU, Family
from nemo_rl.models.layers.experts import GatedExperts
from nemo_rl.parallel.head_norms import AllHeadsNormTP
from nemo_rl.parallel.tensor import SequenceSharded


def _softmax_everywhere(config: Any) -> tuple[list[int]]:
    """In MiniMax's configs, a 1 gives a block softmax attention, and a 0 linear attention."""
    return ([1] * len(getattr(config, "attn_type_list", None) or ()),)


FAMILIES = [
    Family(
        model_types=("minimax_m2",),
        splits={
            "MiniMaxM2Attention": AllHeadsNormTP(),
            "MiniMaxM2SparseMoeBlock": SequenceSharded(),
        },
        swaps={"MiniMaxM2Experts": GatedExperts},
        routers={"MiniMaxM2TopKRouter": "sigmoid"},
        norms={"MiniMaxM2RMSNorm": "plain"},
        float32_weights=(".gate.weight", ".e_score_correction_bias"),
        refused=("attention_bias", "shared_intermediate_size", "sliding_window"),
        assumed={
            "scoring_func": "sigmoid",
            "use_routing_bias": True,
            "use_qk_norm": True,
            "qk_norm_type": "per_layer",
        },
        ignored={"attn_type_list": _softmax_everywhere},
        vllm_needs={"hidden_act": SILU},
        partial_rotary="any",
        renames={"mlp": "block_sparse_moe", "gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"},
        vllm_args={"moe_backend": "triton"},
    )
]
