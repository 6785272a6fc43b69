"""This module opens a reward model with transformers, from the hub, a folder or a checkpoint."""

from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import (
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    AutoConfig,
    AutoTokenizer,
    PreTrainedConfig,
)

from nemo_rl.checkpoint.hub import tokenizer_folder
from nemo_rl.checkpoint.saved_model import SavedModel, fingerprint_of_step
from nemo_rl.checkpoint.store import read_saved_config, step_folder_of
from nemo_rl.errors import UserError
from nemo_rl.files import read_json
from nemo_rl.hf.classifiers import is_classifier
from nemo_rl.hf.quantization import quantized_blocks, without_quantization
from nemo_rl.hf.weight_files import WeightFiles
from nemo_rl.models.meta_init import without_fla


def read_classifier_config(folder: Path) -> PreTrainedConfig:
    """Return the config in a `folder` from `fetch`, and refuse a model that gives no one score."""
    raw = read_json(folder / "config.json")
    if not is_classifier(raw):
        raise UserError(
            f"{folder} is no reward model: its architectures are {raw.get('architectures')}, and "
            "none is a sequence classifier. nemo-rl rm trains one"
        )
    try:
        config: PreTrainedConfig = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except ValueError as error:
        raise UserError(f"transformers cannot read the config of {folder}: {error}") from error
    if type(config) not in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        raise UserError(f"transformers has no classifier for {folder}, a {config.model_type} model")
    if config.num_labels != 1:
        raise UserError(f"{folder} has {config.num_labels} outputs, and a reward model needs 1")
    return config


def count_parameters(config: PreTrainedConfig) -> int:
    """Count the parameters of the classifier that `config` describes."""
    with without_fla(), torch.device("meta"):
        model = MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING[type(config)](config)
    return sum(weight.numel() for weight in model.parameters())


def load_classifier(folder: Path, dtype: torch.dtype) -> Any:
    """Load the reward model in a `folder` from `fetch` on the CPU. A checkpoint needs no export.

    transformers would draw any missing weight at random, so such a model is refused.
    """
    config = read_classifier_config(folder)
    source: Path | None = folder
    tensors: dict[str, torch.Tensor] | None = None
    if step_folder := step_folder_of(folder):
        saved = SavedModel(step_folder)
        config.get_text_config().pad_token_id = saved.config["pad_token_id"]
        source, tensors = None, {}
        for _, of_file in saved.by_file(saved.description.tensors):
            tensors |= {name: tensor.contiguous() for name, tensor in of_file.items()}
    elif quantized_blocks(read_json(folder / "config.json"), str(folder), folder) is not None:
        # transformers would ignore the scales of some formats, and need other libraries for others.
        files = WeightFiles.open(folder)
        source, tensors = None, files.read(files.tensors)
        config = type(config).from_dict(without_quantization(config.to_dict()))
    with without_fla():
        model, report = MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING[type(config)].from_pretrained(
            source, config=config, state_dict=tensors, dtype=dtype, output_loading_info=True
        )
    if missing := report["missing_keys"]:
        raise UserError(f"{folder} lacks {len(missing)} of its tensors, such as {min(missing)}")
    _score_in_float32(model)
    return model.eval()


def fingerprint_of_classifier(folder: Path) -> str:
    """Return a hash that identifies the weights in a `folder` from `fetch`, wherever they are."""
    step_folder = step_folder_of(folder)
    return fingerprint_of_step(step_folder) if step_folder else WeightFiles.open(folder).fingerprint


def template_variables_of(folder: Path) -> dict[str, Any]:
    """Return the `chat_template_kwargs` with which a checkpoint was trained. No export has any."""
    if step_folder := step_folder_of(folder):
        return read_saved_config(step_folder)["policy"]["tokenizer"]["chat_template_kwargs"] or {}
    return {}


def load_classifier_tokenizer(folder: Path) -> Any:
    """Return the tokenizer of the reward model in a `folder` from `fetch`.

    One with no chat template, such as BERT's, may fold case, and so need not pass a round trip.
    """
    return AutoTokenizer.from_pretrained(tokenizer_folder(folder), trust_remote_code=False)


def _score_in_float32(model: nn.Module) -> None:
    """Run the last layer in float32, as training does. In bfloat16, close scores would tie."""
    *_, head = (it for it in model.modules() if isinstance(it, nn.Linear) and it.out_features == 1)
    head.float().register_forward_pre_hook(lambda _, inputs: inputs[0].float())
