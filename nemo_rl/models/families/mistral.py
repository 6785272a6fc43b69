"""Mistral is like Llama, with one sliding window for all blocks. Mixtral adds routed experts."""

from nemo_rl.models.family import SILU, Family
from nemo_rl.models.layers.experts import GatedExperts
from nemo_rl.parallel.tensor import AttentionTP, MlpTP, SequenceSharded

_ADD_WEIGHTS = ("attention_bias", "mlp_bias", "bias", "qkv_bias", "ada_rms_norm_t_cond")
FAMILIES = [
    Family(
        model_types=("mistral",),
        splits={"MistralAttention": AttentionTP(), "MistralMLP": MlpTP()},
        norms={"MistralRMSNorm": "plain"},
        window_in_config=True,
        refused=("llama_4_scaling",),  # vLLM would scale the queries, and transformers does not.
        ignored={"logit_scale": (1,)} | dict.fromkeys(_ADD_WEIGHTS, (False,)),
        vllm_args={"config_format": "hf"},  # The hub's folders also have Mistral's own format.
    ),
    Family(
        model_types=("mixtral",),
        splits={"MixtralAttention": AttentionTP(), "MixtralSparseMoeBlock": SequenceSharded()},
        swaps={"MixtralExperts": GatedExperts},
        routers={"MixtralTopKRouter": "softmax"},
        norms={"MixtralRMSNorm": "plain"},
        window_in_config=True,
        vllm_needs={"hidden_act": SILU},
        renames={"mlp": "block_sparse_moe", "gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"},
        vllm_args={"config_format": "hf", "moe_backend": "triton"},
    ),
]
