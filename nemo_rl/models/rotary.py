"""This module finds the rotary settings under which the trainer would compute another model."""

from collections.abc import Collection, Mapping
from typing import Any

from transformers import PreTrainedConfig

from nemo_rl.errors import UserError


def fixed_rotary_length(text: PreTrainedConfig) -> int | None:
    """Return the length up to which the model's frequencies stay the same, or None for any.

    transformers picks some frequencies by the largest position that it is given. On a packed row, a
    sample's result would then depend on its neighbors, and under CP on its slice.
    """
    lengths = []
    for settings in _rotary_settings(text):
        if settings.get("rope_type") == "longrope":
            lengths.append(settings["original_max_position_embeddings"])
        elif settings.get("rope_type") == "dynamic":
            lengths.append(text.max_position_embeddings)
    return min(lengths, default=None)


def check_rotary_length(text: PreTrainedConfig, length: int, subject: str) -> None:
    """Refuse samples of `length` tokens, if that changes the frequencies. `subject` names them."""
    limit = fixed_rotary_length(text)
    if limit is not None and length > limit:
        raise UserError(
            f"{subject} is longer than the {limit} tokens beyond which this {text.model_type} "
            "model changes its rotary frequencies, which samples that are packed together cannot "
            f"each do; use at most {limit} tokens"
        )
    _check_dual_chunks(text, length, subject)


def _check_dual_chunks(text: PreTrainedConfig, length: int, subject: str) -> None:
    """Refuse a length at which dual chunk attention, as in Qwen2.5-1M, is not ordinary attention.

    It caps the distance between two tokens near `chunk_size`, and it scales the scores beyond
    `original_max_position_embeddings`. Neither transformers 5.27 nor vLLM 0.36 implements it.
    """
    settings = getattr(text, "dual_chunk_attention_config", None)
    if not settings:
        return
    limit = settings.get("chunk_size", 0)
    limit = min(limit, settings.get("original_max_position_embeddings") or limit)
    if length > limit:
        raise UserError(
            f"{subject} is longer than the {limit} tokens beyond which the model's "
            "dual_chunk_attention_config changes its attention, which neither the trainer nor vLLM "
            f"can do; use at most {limit} tokens, or train it with ordinary attention by setting "
            "policy.hf_config_overrides.dual_chunk_attention_config=null"
        )


def check_partial_rotary(text: PreTrainedConfig, kinds: Collection[str], name: str) -> None:
    """Refuse a `partial_rotary_factor` below 1, unless its rotary embedding is of these `kinds`."""
    for settings in _rotary_settings(text):
        factor = settings.get("partial_rotary_factor", getattr(text, "partial_rotary_factor", None))
        if factor not in (None, 1) and settings.get("rope_type") not in kinds:
            raise UserError(
                f"{name} sets partial_rotary_factor={factor}, and transformers' {text.model_type} "
                "model rotates the whole of each head"
            )


def _rotary_settings(text: PreTrainedConfig) -> list[dict[str, Any]]:
    """Return the model's rotary settings, or those of each type of layer."""
    rope = getattr(text, "rope_parameters", None) or {}
    return [settings for settings in rope.values() if isinstance(settings, dict)] or [rope]


def unstated_mrope(text: PreTrainedConfig, assumed: Mapping[str, Any], name: str) -> dict[str, Any]:
    """Return the M-RoPE settings that transformers has `assumed`, and that `text` does not state.

    vLLM follows only what is stated, and would give an image's tokens other angles than the trainer
    does. A config that asks for another interleaving than transformers computes is refused.
    """
    if not assumed:
        return {}
    stated = text.rope_parameters or {}
    interleaves = assumed["mrope_interleaved"]
    if stated.get("mrope_interleaved", interleaves) != interleaves:
        raise UserError(
            f"{name} sets mrope_interleaved={not interleaves}, which transformers ignores in a "
            f"{text.model_type} model; remove that key"
        )
    return {key: value for key, value in assumed.items() if value and key not in stated}
