"""This module reads how a model's config files describe its quantization.

It refuses the methods that `nemo_rl.hf.dequantization` cannot undo. A run trains, generates and
exports unquantized weights, so the config that it uses has the description removed.
"""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from nemo_rl.errors import UserError
from nemo_rl.files import read_json

Block = tuple[int, int]
"""These are the rows and columns of the part of a matrix that shares one scale."""

# These quantizers can leave config.json as it was, and describe their work in a file of their own.
_FILES = {
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "quantization_config.json": None,
}
# These keys are written by transformers, by older versions of compressed-tensors, and by MLX.
_KEYS = {"quantization_config": None, "compression_config": None, "quantization": "mlx"}
_DTYPE_KEYS = ("dtype", "torch_dtype")
_QUANTIZED_DTYPES = ("float8", "float4", "int", "uint")
_MODELOPT_BLOCKS: dict[str, set[Block]] = {
    "FP8": set(),
    "FP8_PER_CHANNEL_PER_TOKEN": set(),
    "W8A16_FP8": set(),
    "FP8_PB_WO": {(128, 128)},
    "FP8_BLOCK_SCALES": {(128, 128)},
    "MXFP8": {(1, 32)},
    "NVFP4": {(1, 16)},
    "W4A16_NVFP4": {(1, 16)},
}


class _Unsupported(Exception):
    """Its message names a method, or a variant of one, that cannot be dequantized."""


def quantized_blocks(
    config: Mapping[str, Any], name: str, folder: Path | None = None
) -> frozenset[Block] | None:
    """Return the blocks that a quantized model declares, or None if it is not quantized.

    `config` is the content of config.json, and `folder` may hold a quantizer's own file. A scale
    for a whole matrix or a whole row needs no declaration. Error messages call the model `name`.
    """
    descriptions = [*_in_config(config), *(_in_folder(folder) if folder else ())]
    blocks: set[Block] = set()
    for place, description, default_method in descriptions:
        try:
            blocks |= _blocks_of(description, default_method)
        except _Unsupported as error:
            raise UserError(
                f"{name} is quantized with {error} ({place}), and only FP8, NVFP4 and MXFP4 can be "
                "dequantized; train from its unquantized weights"
            ) from None
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise UserError(f"cannot read how {name} is quantized ({place}): {error!r}") from error
    if descriptions:
        return frozenset(blocks)
    for prefix, section in _sections(config):
        for key in _DTYPE_KEYS:
            if _is_quantized_dtype(section.get(key)):
                raise UserError(
                    f"{name} is quantized (its config has {prefix}{key}={section[key]}), and no "
                    "file says how; train from its unquantized weights"
                )
    return None


def without_quantization(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the content of a config.json, changed to describe the dequantized model."""
    result: dict[str, Any] = {}
    for key, value in config.items():
        if key in _DTYPE_KEYS and _is_quantized_dtype(value):
            result[key] = "bfloat16"
        elif not (key in _KEYS and value):
            result[key] = without_quantization(value) if isinstance(value, dict) else value
    return result


def dequantized_dtype(config: Mapping[str, Any]) -> str:
    """Return the dtype that a model had before it was quantized, by default bfloat16."""
    sections = (config, config.get("text_config") or {})
    stated = (section.get(key) for section in sections for key in _DTYPE_KEYS)
    return next((it for it in stated if it in ("bfloat16", "float16", "float32")), "bfloat16")


def _is_quantized_dtype(dtype: Any) -> bool:
    return str(dtype).startswith(_QUANTIZED_DTYPES)


def _sections(
    config: Mapping[str, Any], prefix: str = ""
) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Yield `config` and each part of it, such as `text_config`, with the prefix of its keys."""
    yield prefix, config
    for key, value in config.items():
        if isinstance(value, dict) and key not in _KEYS:
            yield from _sections(value, f"{prefix}{key}.")


def _in_config(config: Mapping[str, Any]) -> Iterator[tuple[str, Any, str | None]]:
    """Yield where each description is, its content, and its method unless it names one."""
    for prefix, section in _sections(config):
        for key, method in _KEYS.items():
            if section.get(key):
                yield f"its config has {prefix}{key}", section[key], method


def _in_folder(folder: Path) -> Iterator[tuple[str, Any, str | None]]:
    for file, method in _FILES.items():
        if (folder / file).exists():
            yield f"it holds {file}", read_json(folder / file), method


def _blocks_of(description: Mapping[str, Any], default_method: str | None) -> set[Block]:
    method = description.get("quant_method") or default_method
    if "quant_algo" in description or (description.get("producer") or {}).get("name") == "modelopt":
        method = "modelopt"
    if method not in _METHODS:
        raise _Unsupported(method or "a method that it does not name")
    return _METHODS[method](description)


def _fp8_blocks(description: Mapping[str, Any]) -> set[Block]:
    if not (size := description.get("weight_block_size")):
        return set()
    return {_block(*size)}


def _modelopt_blocks(description: Mapping[str, Any]) -> set[Block]:
    settings = description.get("quantization") or description
    parts = [settings]
    if settings["quant_algo"] == "MIXED_PRECISION":
        parts = [*(settings.get("quantized_layers") or {}).values()]
    blocks: set[Block] = set()
    for part in parts:
        if encoding := part.get("weight_scale_encoding"):
            raise _Unsupported(f"ModelOpt's weight_scale_encoding={encoding}")
        if algorithm := part["quant_algo"]:  # It is null if only the KV cache was calibrated.
            if algorithm.upper() not in _MODELOPT_BLOCKS:
                raise _Unsupported(f"ModelOpt's {algorithm}")
            blocks |= _MODELOPT_BLOCKS[algorithm.upper()]
    return blocks


def _compressed_tensors_blocks(description: Mapping[str, Any]) -> set[Block]:
    if description.get("transform_config"):
        raise _Unsupported("compressed-tensors' rotations")
    if (description.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise _Unsupported("compressed-tensors' sparsity")
    blocks = set()
    for group in (description.get("config_groups") or {}).values():
        if not (weights := group.get("weights")):
            continue
        kind = f"{weights.get('type', 'int')}{weights.get('num_bits', 8)}"
        if kind not in ("float8", "float4"):
            raise _Unsupported(f"compressed-tensors' {kind}")
        if size := weights.get("block_structure"):
            blocks.add(_block(*size))
        elif (weights.get("group_size") or 0) > 0:
            blocks.add(_block(1, weights["group_size"]))
    return blocks


def _block(rows: int, columns: int) -> Block:
    if not all(type(size) is int and size > 0 for size in (rows, columns)):
        raise ValueError(f"a block cannot be {rows} x {columns}")
    return rows, columns


_METHODS: dict[str | None, Callable[[Mapping[str, Any]], set[Block]]] = {
    "fp8": _fp8_blocks,
    "fbgemm_fp8": lambda _: set(),
    "mxfp4": lambda _: {(1, 32)},
    "modelopt": _modelopt_blocks,
    "compressed-tensors": _compressed_tensors_blocks,
}
