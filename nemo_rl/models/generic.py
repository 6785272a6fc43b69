"""This module checks whether a model of no declared family can be trained under FSDP alone.

The trainer replaces the model's attention and head with its own. Without this check, anything
unusual in the originals, such as a cap on the logits, would be silently lost.
"""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedConfig

from nemo_rl.models.layers.attention import IGNORED_KEYWORDS
from nemo_rl.models.meta_init import build_skeleton

_PROBE = "nemo_rl_probe"
_UNDERSTOOD = {"scaling", "sliding_window", *IGNORED_KEYWORDS}


def _record(
    module: nn.Module, query: Tensor, *_: Any, row: list[dict[str, Any]], **options: Any
) -> tuple[Tensor, None]:
    """Stand in for attention, and append to `row` the options that are neither None nor False.

    The probe passes a list as `row=`, in place of the `PackedMetadata` of a real pass.
    """
    row.append(
        {name: value for name, value in options.items() if value is not None and value is not False}
    )
    return query.transpose(1, 2), None


AttentionInterface.register(_PROBE, _record)


def unsupported_reason(config: PreTrainedConfig) -> str | None:
    """Return why a model of no declared family cannot be trained, or None if it can.

    It inspects the model, and runs it on the meta device.
    """
    try:
        return _probe(config)
    except Exception as error:  # Any model's code may run here, and may fail in any way.
        return f"it does not run on a packed row ({error!r})"


def uneven_layers(config: PreTrainedConfig, allowed: Collection[str] = ()) -> str | None:
    """Return why the model cannot be trained if a setting differs between its layers, or None.

    Layouts and the memory plan take one set of sizes for the whole model, but for the `allowed`.
    """
    if settings := set(config.get_text_config().per_layer_attributes or ()) - set(allowed):
        return f"its {min(settings)} differs between layers"
    return None


def configured_windows(config: PreTrainedConfig, layers: int) -> list[int | None]:
    """Return the sliding window that `config` gives each of the `layers`, or None for no window.

    A layer of an unknown kind gets 0, which matches no attention. A model of no declared family is
    refused unless its attention uses exactly these windows.
    """
    window = getattr(config, "sliding_window", None)
    default = "sliding_attention" if window else "full_attention"
    kinds = getattr(config, "layer_types", None) or [default] * layers
    window_of = {"full_attention": None, "sliding_attention": window}
    return [window_of.get(kind, 0) for kind in kinds]


def ignored_layer_types(config: PreTrainedConfig) -> str | None:
    """Return why a model with one window for all its layers cannot follow `config`, or None."""
    window = config.sliding_window
    if set(configured_windows(config, config.num_hidden_layers)) == {window}:
        return None
    return (
        f"its layer_types give some layers another window than sliding_window={window}, which a "
        f"{config.model_type} model uses in every layer"
    )


def _probe(config: PreTrainedConfig) -> str | None:
    text = config.get_text_config()
    if size := getattr(text, "attention_chunk_size", None):
        return (
            f"a query sees only the keys in its own chunk of {size} tokens (attention_chunk_size), "
            "and packed attention has no such mask"
        )
    if text is not config:
        return "it is multimodal, and no family declares how to load its text model and its towers"
    if reason := uneven_layers(config):
        return reason
    if kept := getattr(config, "index_topk", None):
        return (
            f"an indexer picks the {kept} keys that each query sees (index_topk), and packed "
            "attention has no kernel for such sparse attention"
        )
    hf_model = build_skeleton(config, torch.float32, _PROBE).to("meta")
    if not (hasattr(hf_model, "lm_head") and hasattr(getattr(hf_model, "model", None), "layers")):
        return "its modules are not named model.layers and lm_head"
    if hf_model.lm_head.bias is not None:
        return "its head has a bias"
    if odd := [name for name, weight in hf_model.named_parameters() if weight.ndim > 2]:
        return f"{odd[0]} belongs to experts or a convolution"

    seen: dict[str, Any] = {}
    hf_model.model.register_forward_hook(
        lambda _, args, out: seen.update(body=out.last_hidden_state)
    )
    hf_model.lm_head.register_forward_hook(
        lambda _, args, out: seen.update(head=args[0], logits=out)
    )
    tokens = torch.zeros(1, 8, dtype=torch.long, device="meta")
    calls: list[dict[str, Any]] = []
    logits = hf_model(input_ids=tokens, use_cache=False, row=calls).logits

    head_reads_body = seen["head"].untyped_storage() is seen["body"].untyped_storage()
    if logits is not seen["logits"] or not head_reads_body:
        return "it scales or caps its logits"
    if len(calls) != len(hf_model.model.layers) or not all("scaling" in call for call in calls):
        return "not every block has plain attention"
    if unknown := {name for call in calls for name in call} - _UNDERSTOOD:
        return f"its attention takes {min(unknown)}"
    if configured_windows(config, len(calls)) != [call.get("sliding_window") for call in calls]:
        return "it limits attention by a mask"
    return None
