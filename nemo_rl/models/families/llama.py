"""Llama, Qwen2 and Qwen3 have dense blocks that split alike, so they share one declaration."""

from typing import Any

from nemo_rl.models.family import Family
from nemo_rl.parallel.tensor import AttentionTP, MlpTP


def _idle_windows(config: Any) -> tuple[int | None, ...]:
    """A Llama that was converted from another family may have a window that hides no token."""
    window = getattr(config, "sliding_window", None) or 0
    is_off = not getattr(config, "use_sliding_window", True)
    return (None, window) if is_off or window >= config.max_position_embeddings else (None,)


def _uniform_layers(config: Any) -> tuple[list[str], ...]:
    """vLLM gives a Qwen3 a sliding window only if every layer has it."""
    count = config.num_hidden_layers
    return ["full_attention"] * count, ["sliding_attention"] * count


_IGNORED: dict[str, dict[str, Any]] = {
    "Llama": {
        "bias": lambda config: (False, config.attention_bias),
        "qkv_bias": lambda config: (config.attention_bias,),
        "logit_scale": (1,),
        "sliding_window": _idle_windows,
    },
    "Qwen2": {},
    "Qwen3": {"qk_norm": (True,)},
}
FAMILIES = [
    Family(
        model_types=(name.lower(),),
        splits={f"{name}Attention": AttentionTP(), f"{name}MLP": MlpTP()},
        norms={f"{name}RMSNorm": "plain"},
        ignored=ignored,
        vllm_needs={"layer_types": _uniform_layers} if name == "Qwen3" else {},
    )
    for name, ignored in _IGNORED.items()
]
