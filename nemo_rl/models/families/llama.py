"""Llama, Qwen2 and Qwen3 have dense blocks that split alike, so they share one declaration."""

from nemo_rl.models.family import Family
from nemo_rl.parallel.tensor import AttentionTP, MlpTP

FAMILIES = [
    Family(
        model_types=(name.lower(),),
        splits={f"{name}Attention": AttentionTP(), f"{name}MLP": MlpTP()},
        norms={f"{name}RMSNorm": "plain"},
    )
    for name in ("Llama", "Qwen2", "Qwen3")
]
