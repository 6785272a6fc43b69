"""This module finds the rotary scalings whose frequencies change with the length of a sample.

transformers picks such frequencies by the largest position that it is given. On a packed row, a
sample's result would then depend on its neighbors, and under CP on its slice.
"""

from transformers import PreTrainedConfig

from nemo_rl.errors import UserError


def fixed_rotary_length(text: PreTrainedConfig) -> int | None:
    """Return the length up to which the model's frequencies stay the same, or None for any."""
    rope = getattr(text, "rope_parameters", None) or {}
    by_layer_type = [settings for settings in rope.values() if isinstance(settings, dict)]
    lengths = []
    for settings in by_layer_type or [rope]:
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
