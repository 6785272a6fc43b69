"""This module turns a Hugging Face hub name or a path into a folder on this machine."""

from pathlib import Path

import httpx
from huggingface_hub import snapshot_download
from huggingface_hub.errors import HFValidationError

from nemo_rl.checkpoint.store import (
    MODEL_FOLDER,
    TOKENIZER_FOLDER,
    is_step_folder,
    step_folder_of,
    verify_step,
)
from nemo_rl.errors import UserError
from nemo_rl.files import expanded

_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken"]
_WEIGHTS = ["model*.safetensors"]


def fetch(name: str, key: str, weights: bool = False) -> Path:
    """Return the local folder of the model `name`, and download it if it is a hub name.

    The download includes the weights only if `weights` is true. A checkpoint's step folder is
    checked with `verify_step`, and the result is then the folder inside it that holds the model's
    config. A `name` that is neither a folder nor to be had from the hub is refused, with a message
    that names the config key `key`.
    """
    folder = expanded(name)
    if is_step_folder(folder):
        verify_step(folder)
        return folder.resolve() / "policy" / MODEL_FOLDER
    if folder.is_dir():
        return folder.resolve()
    try:
        patterns = _SMALL_FILES + (_WEIGHTS if weights else [])
        return Path(snapshot_download(name, allow_patterns=patterns))
    except HFValidationError as error:
        raise UserError(f"{key}={name}: there is no such folder") from error
    except (OSError, httpx.HTTPError) as error:
        reason = " ".join(str(error).split())
        raise UserError(
            f"{key}={name} is not a folder here, and the Hugging Face hub did not give it: {reason}"
        ) from error


def tokenizer_folder(model_folder: Path) -> Path:
    """Return the folder that holds the tokenizer, for a `model_folder` that `fetch` returned.

    That is `model_folder` itself, except for a checkpoint, where it is policy/tokenizer.
    """
    if step_folder_of(model_folder):
        return model_folder.with_name(TOKENIZER_FOLDER)
    return model_folder
