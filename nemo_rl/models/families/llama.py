"""Llama, and Qwen2 and Qwen3, which have its shape."""

from nemo_rl.models.family import Family
from nemo_rl.parallel.tensor import ByHeads, ByWidth

FAMILIES = [
    Family(model_types=("llama",), splits={"LlamaAttention": ByHeads(), "LlamaMLP": ByWidth()}),
    Family(model_types=("qwen2",), splits={"Qwen2Attention": ByHeads(), "Qwen2MLP": ByWidth()}),
    Family(model_types=("qwen3",), splits={"Qwen3Attention": ByHeads(), "Qwen3MLP": ByWidth()}),
]
