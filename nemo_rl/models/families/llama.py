"""Llama, and Qwen2 and Qwen3, which have its shape."""

from nemo_rl.models.family import Family
from nemo_rl.parallel.tensor import ByHeads, ByWidth

FAMILIES = [
    Family(
        model_types=(name.lower(),),
        splits={f"{name}Attention": ByHeads(), f"{name}MLP": ByWidth()},
        norms={f"{name}RMSNorm": "plain"},
    )
    for name in ("Llama", "Qwen2", "Qwen3")
]
