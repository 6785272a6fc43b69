"""This module exports a checkpoint as a Hugging Face folder.

An export of the whole model has the base model's tensor names and shapes, in safetensors files of
the same names. It is never quantized. A LoRA run's adapters can also be exported alone, in peft's
format.
"""

import json
import logging
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors.torch import save_file

from nemo_rl.checkpoint.dcp import save_weights
from nemo_rl.checkpoint.description import describe_base_model
from nemo_rl.checkpoint.disk import writing
from nemo_rl.checkpoint.held_out import read_held_out
from nemo_rl.checkpoint.hub import fetch, tokenizer_folder
from nemo_rl.checkpoint.peft_format import CONFIG_FILE, write_adapter
from nemo_rl.checkpoint.saved_model import SavedModel
from nemo_rl.checkpoint.store import (
    MODEL_FOLDER,
    TOKENIZER_FOLDER,
    TrainingInfo,
    is_step_folder,
    read_saved_config,
    step_folder_of,
    write_training_info,
)
from nemo_rl.errors import UserError
from nemo_rl.files import make_folder
from nemo_rl.hf.pretrained import HfCheckpoint
from nemo_rl.hf.weight_files import INDEX_FILE, WEIGHTS_FILE
from nemo_rl.parallel.parallelize import Parallelizable
from nemo_rl.tokenizer import load_tokenizer

DTYPES = ("float32", "bfloat16", "float16")
# Loaders look for these files first, so an unfinished export cannot pass for a whole one.
_WRITTEN_LAST = ("config.json", CONFIG_FILE)

log = logging.getLogger(__name__)


def export(
    step_folder: Path, target: Path, dtype: str | None = None, base_model: str | None = None
) -> str:
    """Write the whole model, with any adapters merged into its weights, and return its dtype.

    `target` must be new or empty. The default dtype is `SavedModel.lossless_dtype`. Any other
    `dtype` but float32 gets a warning, because it rounds the weights further than the run did. Some
    tensors keep their own dtype, as `SavedModel.tensors_in` describes. If the base model has moved,
    `base_model` gives its new folder or hub name.
    """
    _check_free(target)
    moved_base = None
    if base_model:
        model_folder = fetch(base_model, "--base-model", weights=True)
        moved_base = step_folder_of(model_folder) or model_folder
    saved = SavedModel(step_folder, moved_base)
    saved.check_base()
    stored = saved.tensors_in(dtype)
    chosen = dtype or saved.lossless_dtype
    if chosen not in ("float32", saved.lossless_dtype):
        log.warning("%s rounds the weights that the run's forward pass saw.", chosen)
    with _staging(saved.policy_folder, target) as staging_dir:
        _copy_files(saved.policy_folder / MODEL_FOLDER, staging_dir)
        read_held_out(saved.policy_folder / MODEL_FOLDER).write(staging_dir)
        (staging_dir / "config.json").write_text(
            json.dumps(_with_dtype(saved.config, chosen), indent=2)
        )
        size = 0
        for file, tensors in saved.by_file(stored):
            for name, tensor in tensors.items():
                tensors[name] = _cast(name, tensor, stored[name].dtype)
            save_file(tensors, staging_dir / file, metadata={"format": "pt"})
            size += sum(tensor.nbytes for tensor in tensors.values())
            tensors.clear()  # This frees them before the next file is read.
        files = {name: tensor.file for name, tensor in stored.items()}
        if set(files.values()) != {WEIGHTS_FILE}:
            index = {"metadata": {"total_size": size}, "weight_map": files}
            (staging_dir / INDEX_FILE).write_text(json.dumps(index, indent=2))
    return chosen


def export_adapter(
    step_folder: Path, target: Path, dtype: str | None = None, base_model: str | None = None
) -> str:
    """Write the adapters and the tokenizer for peft, and return the dtype, by default float32.

    `target` must be new or empty. peft's config file records which model the adapters belong on:
    `base_model`, or by default the run's `policy.model_name`. This refuses a run without LoRA, or
    with an adapter on a layer that peft cannot adapt. Unless `base_model` is given, it also refuses
    a run that started from a checkpoint, because peft cannot load a checkpoint as that model.
    """
    _check_free(target)
    saved = SavedModel(step_folder)
    dtype = dtype or "float32"
    lora = saved.description.lora
    if not lora:
        raise UserError(f"{step_folder} was trained without LoRA; export it without --adapter")
    base_folder = saved.description.base_folder
    # If the folder is gone, only its name shows that it was a checkpoint.
    is_pruned_step = not base_folder.exists() and re.fullmatch(r"step_\d+", base_folder.name)
    if not base_model and is_pruned_step:
        raise UserError(
            f"these adapters were trained on {base_folder}, which is gone; name that model in "
            "--base-model, or its export if it was a checkpoint, which peft cannot load"
        )
    if not base_model and is_step_folder(base_folder):
        raise UserError(
            f"these adapters were trained on the checkpoint {base_folder}, which peft cannot load; "
            "export that checkpoint first, and name its export in --base-model"
        )
    base_name = base_model or read_saved_config(step_folder)["policy"]["model_name"]
    with _staging(saved.policy_folder, target) as staging_dir:
        write_adapter(
            lora,
            saved.weights_folder,
            saved.config,
            base_name,
            staging_dir,
            getattr(torch, dtype),
            saved.has_score_head,
        )
    return dtype


def export_model(
    model: Parallelizable, base_model: HfCheckpoint, target: Path, dtype: str | None = None
) -> None:
    """Export a live, parallelized model, by way of a temporary checkpoint beside `target`.

    Every rank must call this, and all of them must see the same disk. `target` must be new or
    empty. Rank 0 writes the export and prints where it is, while the others wait.
    """
    if dtype not in (None, *DTYPES):
        raise UserError(f"dtype={dtype} is none of {', '.join(DTYPES)}")
    _check_free(target)
    step_folder = target.with_name(f".{target.name}.shards")
    policy_folder = step_folder / "policy"
    save_weights(model, policy_folder / "weights")
    if model.mesh.all_stages.rank == 0:
        describe_base_model(base_model, policy_folder, model.mesh.layout.precision)
        tokenizer = load_tokenizer(tokenizer_folder(base_model.folder))
        tokenizer.save_pretrained(policy_folder / TOKENIZER_FOLDER)
        write_training_info(step_folder, TrainingInfo.without_a_run(base_model.fingerprint))
        print(f"Exported to {target} in {export(step_folder, target, dtype)}")
        shutil.rmtree(step_folder)
    dist.barrier(group=model.mesh.all_stages.group)


def _check_free(target: Path) -> None:
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UserError(f"{target} exists and is not an empty folder; name a new one")


@contextmanager
def _staging(policy_folder: Path, target: Path) -> Iterator[Path]:
    """Yield a staging folder with the tokenizer in it. On success, move its files to `target`."""
    parent = make_folder(target if target.is_dir() else target.parent, "OUT_DIR")
    with writing(target), tempfile.TemporaryDirectory(dir=parent) as scratch:
        staging_dir = Path(scratch)
        _copy_files(policy_folder / TOKENIZER_FOLDER, staging_dir)
        yield staging_dir
        target.mkdir(exist_ok=True)
        for path in sorted(staging_dir.iterdir(), key=lambda path: path.name in _WRITTEN_LAST):
            shutil.move(path, target)


def _copy_files(origin: Path, folder: Path) -> None:
    """Copy the files without their permissions, since a checkpoint may be read-only.

    `shutil.copytree` would copy the permissions too.
    """
    for file in origin.rglob("*"):
        if file.is_file():
            copy = folder / file.relative_to(origin)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)


def _cast(name: str, tensor: torch.Tensor, dtype: str) -> torch.Tensor:
    cast = tensor.to(getattr(torch, dtype), copy=True, memory_format=torch.contiguous_format)
    if dtype == "float16" and not torch.equal(cast.isinf(), tensor.isinf()):
        raise UserError(f"{name} has values beyond the range of float16; export it as bfloat16")
    return cast


def _with_dtype(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    """Return a copy of `config` that names `dtype`, since loaders cast the weights to it.

    A sub-config is changed only if it already has the key, which older files call `torch_dtype`.
    """

    def replaced(section: dict[str, Any]) -> dict[str, Any]:
        section = dict(section)
        for key, value in section.items():
            if key in ("dtype", "torch_dtype"):
                section[key] = dtype
            elif key.endswith("_config") and isinstance(value, dict):
                section[key] = replaced(value)
        return section

    return replaced(config) | {"dtype": dtype}
