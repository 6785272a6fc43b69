"""From a checkpoint to a Hugging Face folder, with the names, shapes and dtypes of its source."""

import json
import logging
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import yaml
from safetensors.torch import save_file
from transformers import AutoTokenizer

from nemo_rl.checkpoint.disk import writing
from nemo_rl.checkpoint.names import Place
from nemo_rl.checkpoint.peft_format import CONFIG_FILE, write_adapter
from nemo_rl.checkpoint.pretrained import (
    INDEX_FILE,
    WEIGHTS_FILE,
    Pretrained,
    fingerprint_of,
    read_tensor,
)
from nemo_rl.checkpoint.state import read_weights, save_weights
from nemo_rl.checkpoint.store import read_training_info
from nemo_rl.errors import UserError
from nemo_rl.files import make_folder, read_json, read_text
from nemo_rl.models.lora import Lora
from nemo_rl.parallel.parallelize import Parallelizable

_SOURCE_FILE = "source.json"
_MODEL_FOLDER = "model"
_WRITTEN_LAST = ("config.json", CONFIG_FILE)
_SETTINGS = (
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
)
_LEAST_KEPT = 0.9

log = logging.getLogger(__name__)


def describe_source(source: Pretrained, policy_folder: Path) -> None:
    """Record in a checkpoint what an export needs to know about the starting model."""
    (policy_folder / _MODEL_FOLDER).mkdir(exist_ok=True)
    # auto_map names the source's own code, which was not used and is not copied.
    stated = {key: value for key, value in source.config.stated.items() if key != "auto_map"}
    (policy_folder / _MODEL_FOLDER / "config.json").write_text(json.dumps(stated, indent=2))
    for name in _SETTINGS:
        if (source.folder / name).exists():
            shutil.copyfile(source.folder / name, policy_folder / _MODEL_FOLDER / name)
    tensors = {
        name: asdict(stored) | {"trained_as": None} for name, stored in source.tensors.items()
    }
    for name, place in source.trained.items():
        tensors[name]["trained_as"] = place.weight
        if place.expert is not None:
            tensors[name] |= {"expert": place.expert, "first_row": place.first_row}
    description: dict[str, Any] = {
        "folder": str(source.frozen_folder(policy_folder)),
        "tensors": tensors,
    }
    if source.config.lora:
        description["lora"] = asdict(source.config.lora)
    (policy_folder / _SOURCE_FILE).write_text(json.dumps(description))


def holds_tower(policy_folder: Path) -> bool:
    """Whether a checkpoint's weights include a vision tower's."""
    tensors = read_json(policy_folder / _SOURCE_FILE)["tensors"].values()
    return any((it["trained_as"] or "").startswith("tower.") for it in tensors)


def lora_of(policy_folder: Path) -> Lora | None:
    """That of a checkpoint whose weights are adapters."""
    stated = read_json(policy_folder / _SOURCE_FILE).get("lora")
    return Lora(**stated | {"layers": tuple(stated["layers"])}) if stated else None


def export(step_folder: Path, target: Path) -> None:
    """The whole model, with any adapters merged into its weights."""
    info, policy = read_training_info(step_folder), step_folder / "policy"
    _check_free(target)
    if lora_of(policy):
        base = policy / read_json(policy / _SOURCE_FILE)["folder"]
        if not base.is_dir() or fingerprint_of(base) != info.model_fingerprint:
            raise UserError(
                f"{step_folder} holds only adapters, and the model that they were trained on is "
                f"no longer in {base}; put it back, or export with --adapter"
            )
    _export_policy(policy, target)


def export_adapter(step_folder: Path, target: Path) -> None:
    """The adapters alone, for peft."""
    read_training_info(step_folder)
    _check_free(target)
    policy = step_folder / "policy"
    if not (lora := lora_of(policy)):
        raise UserError(f"{step_folder} was trained without LoRA; export it without --adapter")
    base = yaml.safe_load(read_text(step_folder / "config.yaml"))["policy"]["model_name"]
    model_config = read_json(policy / _MODEL_FOLDER / "config.json")
    with _drafting(policy, target) as draft:
        write_adapter(lora, policy / "weights", model_config, base, draft)


def export_model(model: Parallelizable, source: Pretrained, target: Path) -> None:
    """The same for a model in memory. Every rank must call this, and see the same disk."""
    _check_free(target)
    policy = target.with_name(f".{target.name}.shards")
    save_weights(model, policy / "weights")
    if dist.get_rank() == 0:
        describe_source(source, policy)
        AutoTokenizer.from_pretrained(source.folder).save_pretrained(policy / "tokenizer")
        _export_policy(policy, target)
        shutil.rmtree(policy)
    dist.barrier()


def _check_free(target: Path) -> None:
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UserError(f"{target} exists and is not an empty folder; name a new one")


@contextmanager
def _drafting(policy: Path, target: Path) -> Iterator[Path]:
    """A folder with the tokenizer in it, which fills `target` once every file is ready."""
    parent = make_folder(target.parent, "OUT_DIR")
    with writing(target), tempfile.TemporaryDirectory(dir=parent) as scratch:
        draft = Path(scratch, "export")
        shutil.copytree(policy / "tokenizer", draft)
        yield draft
        target.mkdir(exist_ok=True)
        for path in sorted(draft.iterdir(), key=lambda path: path.name in _WRITTEN_LAST):
            shutil.move(path, target)


def _export_policy(policy: Path, target: Path) -> None:
    """One file is in memory at a time."""
    source = read_json(policy / _SOURCE_FILE)
    files = {name: stored["file"] for name, stored in source["tensors"].items()}
    with _drafting(policy, target) as draft:
        shutil.copytree(policy / _MODEL_FOLDER, draft, dirs_exist_ok=True)
        size = sum(_write_file(policy, source, draft / file) for file in set(files.values()))
        if set(files.values()) != {WEIGHTS_FILE}:
            index = {"metadata": {"total_size": size}, "weight_map": files}
            (draft / INDEX_FILE).write_text(json.dumps(index, indent=2))


def _write_file(policy: Path, source: dict[str, Any], path: Path) -> int:
    """Returns the bytes written."""
    wanted = {name: it for name, it in source["tensors"].items() if it["file"] == path.name}
    if lora := lora_of(policy):
        tensors = _merged(policy, lora, wanted, policy / source["folder"] / path.name)
    else:
        tensors = _trained(policy, wanted, policy / source["folder"] / path.name)
    save_file(tensors, path, metadata={"format": "pt"})
    return sum(tensor.nbytes for tensor in tensors.values())


def _merged(
    policy: Path, lora: Lora, wanted: dict[str, Any], original: Path
) -> dict[str, torch.Tensor]:
    adapters = read_weights(policy / "weights", set(lora.weights))
    tensors = {name: read_tensor(original, name) for name in wanted}
    learnt = kept = 0.0
    for name, it in wanted.items():
        if factors := lora.factors(it["trained_as"] or ""):
            base, (down, up) = tensors[name], (adapters[part] for part in factors)
            tensors[name], update = lora.merged(base, down, up), lora.scale * up @ down
            learnt += update.square().sum().item()
            kept += (update * (tensors[name].float() - base)).sum().item()
    if kept < _LEAST_KEPT * learnt:
        log.warning(
            "Rounding loses %.0f%% of the adapters' update to %s, which is small beside the "
            "weights. To keep it all, export with --adapter.",
            100 * (1 - kept / learnt),
            original.name,
        )
    return tensors


def _trained(policy: Path, wanted: dict[str, Any], original: Path) -> dict[str, torch.Tensor]:
    """Tensors that we do not train are copied from the `original` file."""
    trained = read_weights(
        policy / "weights", {it["trained_as"] for it in wanted.values()} - {None}
    )
    tensors = {}
    for name, it in wanted.items():
        if weight := it["trained_as"]:
            place = Place(weight, it["shape"], it.get("expert"), it.get("first_row", 0))
            tensors[name] = place.of(trained[weight]).to(getattr(torch, it["dtype"]), copy=True)
        else:
            tensors[name] = read_tensor(original, name)
    return tensors
