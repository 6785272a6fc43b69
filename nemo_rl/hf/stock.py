"""This module builds transformers' own, unmodified models, to compare the trainer's with."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
)

from nemo_rl.models.meta_init import without_fla

_TOWER_MODULES = {"visual", "vision_tower", "multi_modal_projector", "embed_vision"}
_STORED_BUFFERS = ("correction_bias", "layer_scalar")


def from_config(config: PreTrainedConfig, **options: Any) -> Any:
    """Build the model of `config`, with any towers, as transformers initializes it."""
    with without_fla():
        return _auto_class(config).from_config(config, **options)


def revealing_model(config: PreTrainedConfig) -> Any:
    """Build a model whose weights are drawn, from torch's global generator, so that faults show.

    Every tensor is random, since norms at 1 and biases at 0 would hide a fault. Recurrent states
    decay slowly, since a quick decay would hide a leak from one sample into the next.
    """
    model = from_config(config)
    stored = [it for it in model.named_buffers() if it[0].endswith(_STORED_BUFFERS)]
    for name, weight in [*model.named_parameters(), *stored]:
        if name.endswith(("A_log", "dt_bias")):
            weight.data.fill_(-3 if "A_log" in name else -1)
        weight.data += (0.3 if "conv1d" in name else 0.05) * torch.randn_like(weight)
    for module in model.modules():
        # Gemma 4 leaves it to these weights to scale its scores. Near 1, they would make each
        # softmax so sharp that it amplified rounding.
        if getattr(module, "scaling", None) == 1 and hasattr(module, "q_norm"):
            module.q_norm.weight.data *= module.head_dim**-0.5
    return model


def hf_model(folder: Path, dtype: torch.dtype = torch.float32) -> Any:
    """Load the model in `folder`, with the plainest of transformers' attention and experts."""
    with without_fla():
        return _auto_class(AutoConfig.from_pretrained(folder)).from_pretrained(
            folder, dtype=dtype, attn_implementation="eager", experts_implementation="eager"
        )


def text_tensors(named: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
    """Pick a model's text and head tensors, under the trainer's names."""
    return {trainer_name(name): tensor for name, tensor in named if not is_tower(name)}


def trainer_name(name: str) -> str:
    """Return the trainer's name for a module or weight of transformers' text model."""
    return name.replace("model.language_model.", "model.")


def is_tower(name: str) -> bool:
    """Return whether `name` is that of a tensor in a vision tower or its projector."""
    return bool(_TOWER_MODULES & set(name.split(".")))


def _auto_class(config: PreTrainedConfig) -> Any:
    is_multimodal = config.get_text_config() is not config
    return AutoModelForImageTextToText if is_multimodal else AutoModelForCausalLM
