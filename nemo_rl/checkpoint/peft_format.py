"""This module writes a checkpoint's LoRA adapters in the format that peft loads."""

import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from nemo_rl.checkpoint.dcp import read_weights
from nemo_rl.errors import UserError
from nemo_rl.models.families import family_of
from nemo_rl.models.heads import SCORE_WEIGHT
from nemo_rl.models.lora import LoraSpec

CONFIG_FILE = "adapter_config.json"


def write_adapter(
    lora: LoraSpec,
    weights_folder: Path,
    model_config: dict[str, object],
    base_name: str,
    folder: Path,
    dtype: torch.dtype,
    with_score_head: bool,
) -> None:
    """Write the adapters from `weights_folder` into `folder`, with peft's config file.

    `base_name` is the name of the base model, and `model_config` is the content of its config.json.
    This refuses adapters on a layer that peft cannot adapt in the model's family.
    """
    model_type = str(model_config["model_type"])
    for name in family_of(model_type).not_in_peft:
        if any(layer.endswith(f".{name}") for layer in lora.layers):
            raise UserError(
                f"peft refuses an adapter on the {name} of a {model_type} model, and this "
                "checkpoint has one; export it merged, without --adapter"
            )
    is_multimodal = {"text_config", "vision_config"} & model_config.keys()
    body = "model.language_model." if is_multimodal else "model."
    paths = {layer: body + layer.removeprefix("model.") for layer in lora.layers}
    trained = read_weights(weights_folder, set(lora.weights))
    tensors = {
        f"base_model.model.{path}.lora_{letter}.weight": trained[name].to(dtype)
        for layer, path in paths.items()
        for letter, name in zip("AB", lora.factors(f"{layer}.weight"), strict=True)
    }
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_name,
        "r": lora.dim,
        "lora_alpha": lora.alpha,
        "lora_dropout": lora.dropout,
        "target_modules": list(paths.values()),
    }
    if lora.experts:
        stacked = {weight: body + weight.removeprefix("model.") for weight in lora.experts}
        tensors |= {name: it.to(dtype) for name, it in _of_experts(lora, stacked, trained)}
        config["target_parameters"] = list(stacked.values())
    if with_score_head:
        head = read_weights(weights_folder, {SCORE_WEIGHT})[SCORE_WEIGHT]
        tensors[f"base_model.model.{SCORE_WEIGHT}"] = head.to(dtype)
        config |= {"task_type": "SEQ_CLS", "modules_to_save": ["score"]}
    save_file(tensors, folder / "adapter_model.safetensors", metadata={"format": "pt"})
    (folder / CONFIG_FILE).write_text(json.dumps(config, indent=2))


def _of_experts(
    lora: LoraSpec, paths: dict[str, str], trained: dict[str, Tensor]
) -> Iterator[tuple[str, Tensor]]:
    """Yield the experts' factors as peft 0.22 stores those of its `target_parameters`.

    peft wraps a module once for each of its adapted weights, so the last one is outermost.
    """
    wrappers: Counter[str] = Counter()
    for weight, path in reversed(paths.items()):
        module = path.rpartition(".")[0]
        prefix = f"base_model.model.{module}{'.base_layer' * wrappers[module]}"
        wrappers[module] += 1
        down, up = (trained[name] for name in lora.factors(weight))
        yield f"{prefix}.lora_A.weight", down.flatten(0, 1)
        yield f"{prefix}.lora_B.weight", up.permute(1, 2, 0).flatten(1).contiguous()
