"""This module builds transformers' own modules for a config, with no memory for their weights."""

import copy
import sys
from collections.abc import Iterator, Set
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
    PreTrainedModel,
)

from nemo_rl.models.layers.vision import Tower


def text_config(config: PreTrainedConfig) -> PreTrainedConfig:
    """Return a copy of the text model's config, with the outer config's `tie_word_embeddings`."""
    text = copy.deepcopy(config.get_text_config())
    text.tie_word_embeddings = getattr(config, "tie_word_embeddings", False)
    return text


def build_skeleton(
    config: PreTrainedConfig, dtype: torch.dtype, attention: str, multimodal: bool = False
) -> PreTrainedModel:
    """Build a Hugging Face model with meta parameters, real buffers and no dropout.

    It is the text model alone, unless `multimodal`. `attention` names an attention function that is
    registered with transformers. Floating-point buffers that checkpoints store are float32,
    whatever `dtype` is.

    Some text models, such as Qwen3-VL's, have no class of their own with a head. They come in the
    multimodal class, without its towers. `get_decoder` finds the text model in either.
    """
    text = text_config(config)
    is_wrapped = hasattr(config, "text_config") and type(text) not in MODEL_FOR_CAUSAL_LM_MAPPING
    kind: Any = AutoModelForCausalLM
    if multimodal or is_wrapped:
        kind, config = AutoModelForImageTextToText, copy.deepcopy(config)
        config.text_config = text
    else:
        config = text
    with without_fla(), torch.device("meta"):
        model: PreTrainedModel = kind.from_config(
            config, dtype=dtype, attn_implementation=attention
        )
    if is_wrapped and not multimodal:
        for name, part in list(model.base_model.named_children()):
            if part is not model.get_decoder():
                delattr(model.base_model, name)
    _compute_buffers(model)
    stored = model.state_dict().keys()
    for name, buffer in model.named_buffers():
        if name in stored and buffer.is_floating_point():
            buffer.data = buffer.float()  # A router's bias decides between close scores.
    for weight in model.parameters():
        weight.data = weight.data.to(dtype)  # transformers builds some routers in float32.
    return model.eval()


def build_tower(kind: type[Tower], config: PreTrainedConfig, dtype: torch.dtype) -> Tower:
    """Build a vision tower with parameters on the meta device, real buffers and no dropout."""
    with without_fla(), torch.device("meta"):
        tower = kind(config)
    for part in tower.children():
        if isinstance(part, PreTrainedModel):
            _compute_buffers(part)
    for weight in tower.parameters():
        weight.data = weight.data.to(dtype)
    return tower.eval()


def keep_in_float32(model: nn.Module, names: Set[str]) -> None:
    """Make the named parameters float32. Call this before the model's weights are loaded."""
    for name, weight in model.named_parameters():
        if name in names:
            weight.data = weight.data.float()


def _compute_buffers(model: PreTrainedModel) -> None:
    """Give a model on the meta device real buffers, such as rotary tables.

    As in `from_pretrained`, the model's weight initialization fills them. That does no work for the
    parameters, which stay on the meta device.
    """
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, torch.zeros_like(buffer, device="cpu"))
    with torch.random.fork_rng(devices=[]):
        model.initialize_weights()


@contextmanager
def without_fla() -> Iterator[None]:
    """Make importing fla (flash-linear-attention) fail inside the `with`.

    Otherwise transformers 5.27 imports fla with a model's code, even in a process that only reads
    a config. On a GPU it would then run fla's kernels in any precision, where we use them only in
    bfloat16.
    """
    present = sys.modules.pop("fla", None)
    sys.modules["fla"] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules["fla"]
        if present:
            sys.modules["fla"] = present
