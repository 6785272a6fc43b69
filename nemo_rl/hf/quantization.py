"""This module recognizes a quantized model by its config files, and refuses it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nemo_rl.errors import UserError

# ModelOpt, GPTQ and AWQ can leave config.json as it was, and describe their work in one of these.
_FILES = (
    "hf_quant_config.json",
    "quantize_config.json",
    "quant_config.json",
    "quantization_config.json",
)
# These keys are written by transformers, by older versions of compressed-tensors, and by MLX.
_KEYS = ("quantization_config", "compression_config", "quantization")
_QUANTIZED_DTYPES = ("float8", "float4", "int", "uint")


def refuse_quantized_folder(folder: Path) -> None:
    """Refuse a model folder that holds a quantizer's own config file."""
    for file in _FILES:
        if (folder / file).exists():
            raise _refusal(str(folder), f"it holds {file}")


def refuse_quantized_config(config: Mapping[str, Any], name: str, prefix: str = "") -> None:
    """Refuse a config.json that describes quantized weights, at any level such as `text_config`."""
    for key, value in config.items():
        if key in _KEYS and value:
            raise _refusal(name, f"its config has {prefix}{key}")
        if key in ("dtype", "torch_dtype") and str(value).startswith(_QUANTIZED_DTYPES):
            raise _refusal(name, f"its config has {prefix}{key}={value}")
        if isinstance(value, dict):
            refuse_quantized_config(value, name, f"{prefix}{key}.")


def _refusal(name: str, evidence: str) -> UserError:
    return UserError(f"{name} is quantized ({evidence}); train from its unquantized weights")
