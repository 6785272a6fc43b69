"""This module writes and reads source.json, a checkpoint's record of its base model.

An export needs that record to turn the checkpoint's weights back into a Hugging Face model.
"""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from nemo_rl.checkpoint.store import MODEL_FOLDER, read_saved_config, read_training_info
from nemo_rl.files import read_json
from nemo_rl.hf.name_mapping import WeightSlice
from nemo_rl.hf.pretrained import HfCheckpoint
from nemo_rl.hf.weight_files import StoredTensor
from nemo_rl.models.lora import LoraSpec
from nemo_rl.models.mtp import MTP_PREFIX

_SOURCE_FILE = "source.json"


@dataclass(frozen=True)
class Description:
    """This is what a checkpoint records about its base model and how it was trained."""

    tensors: dict[str, StoredTensor]
    """These are the base model's tensors, as its files hold them once dequantized.

    If the base model is itself a checkpoint, they are as its export would hold them.
    """
    slices: dict[str, WeightSlice]
    """This maps each of `tensors` that the trainer's model held to its slice of a weight."""
    base_folder: Path
    """An export reads from this folder any tensors that the checkpoint lacks.

    It is usually where the base model was when the run opened it. If the base model is itself a
    checkpoint, it may instead be the `base_folder` of that checkpoint.

    The path is relative only in a run from random weights, whose base model has no files. It then
    names a folder in the checkpoint's policy/, which holds any tensors that the trainer left out,
    such as an unused tower.
    """
    base_fingerprint: str
    precision: str
    """This is the dtype of the run's forward pass."""
    lora: LoraSpec | None

    @property
    def holds_tower(self) -> bool:
        return any(
            weight_slice.weight.startswith("tower.") for weight_slice in self.slices.values()
        )

    @property
    def holds_mtp(self) -> bool:
        return any(name.startswith(MTP_PREFIX) for name in self.slices)


def describe_base_model(
    base_model: HfCheckpoint, policy_folder: Path, precision: str = "float32"
) -> None:
    """Record in a checkpoint what an export needs to know about the base model.

    This writes source.json into `policy_folder`, and the model's config.json and other small
    settings files into its model/ folder. A base model with random weights also saves the tensors
    that the trainer leaves out.
    """
    model_folder = policy_folder / MODEL_FOLDER
    model_folder.mkdir(exist_ok=True)
    base_model.write_settings(model_folder)
    tensors = {
        name: asdict(stored) | {"trained_as": None} for name, stored in base_model.tensors.items()
    }
    for name, weight_slice in base_model.trained.items():
        tensors[name]["trained_as"] = weight_slice.weight
        if weight_slice.expert is not None:
            tensors[name] |= {"expert": weight_slice.expert, "first_row": weight_slice.first_row}
        if weight_slice.is_transposed:
            tensors[name]["is_transposed"] = True
    base_folder, base_fingerprint = base_model.base_for_export(policy_folder)
    description: dict[str, Any] = {
        "folder": str(base_folder),
        "fingerprint": base_fingerprint,
        "precision": precision,
        "tensors": tensors,
    }
    if lora := base_model.config.lora:
        description["lora"] = fields = asdict(lora)
        if not lora.experts:  # Those two are optional parts of the format.
            del fields["experts"], fields["transposed_experts"]
    (policy_folder / _SOURCE_FILE).write_text(json.dumps(description))


def read_description(policy_folder: Path) -> Description:
    """Read what `describe_base_model` wrote, in any version of the checkpoint format."""
    record = read_json(policy_folder / _SOURCE_FILE)
    # Format version 1 has the fingerprint and the precision only in the step's other files.
    if "precision" not in record:
        step_folder = policy_folder.parent
        record["fingerprint"] = read_training_info(step_folder).model_fingerprint
        record["precision"] = read_saved_config(step_folder)["policy"]["precision"]
    tensors, slices = {}, {}
    for name, entry in record["tensors"].items():
        tensors[name] = StoredTensor(entry["file"], entry["shape"], entry["dtype"])
        if weight := entry["trained_as"]:
            shape = tuple(entry["shape"])
            slices[name] = WeightSlice(
                weight,
                shape,
                entry.get("expert"),
                entry.get("first_row", 0),
                entry.get("is_transposed", False),
            )
    lora = None
    if lora_fields := record.get("lora"):
        names = {key: tuple(lora_fields.get(key, ())) for key in ("layers", "experts")}
        lora = LoraSpec(**lora_fields | names)
    return Description(
        tensors,
        slices,
        Path(record["folder"]),
        record["fingerprint"],
        record["precision"],
        lora,
    )
