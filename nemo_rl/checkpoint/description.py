"""A checkpoint's record of its starting model, from which its weights become a model again."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from nemo_rl.checkpoint.store import MODEL_FOLDER, read_saved_config, read_training_info
from nemo_rl.files import read_json
from nemo_rl.hf.name_mapping import WeightSlice
from nemo_rl.hf.pretrained import HfCheckpoint, StoredTensor
from nemo_rl.models.lora import LoraSpec

_SOURCE_FILE = "source.json"


@dataclass(frozen=True)
class Description:
    tensors: dict[str, StoredTensor]
    """The starting model's tensors, as its files hold them."""
    places: dict[str, WeightSlice]
    """Where each of those that the run held lies in the checkpoint's weights."""
    base_folder: Path
    """Where the starting model was. If relative, it is the checkpoint's own copy of a tower."""
    base_fingerprint: str
    precision: str
    """The dtype of the run's forward pass."""
    lora: LoraSpec | None

    @property
    def holds_tower(self) -> bool:
        return any(place.weight.startswith("tower.") for place in self.places.values())


def describe_source(source: HfCheckpoint, policy_folder: Path, precision: str = "float32") -> None:
    """Record in a checkpoint what an export needs to know about the starting model."""
    model_folder = policy_folder / MODEL_FOLDER
    model_folder.mkdir(exist_ok=True)
    # auto_map names the source's own code, which was not used and is not copied.
    stated = {key: value for key, value in source.config.stated.items() if key != "auto_map"}
    (model_folder / "config.json").write_text(json.dumps(stated, indent=2))
    for name, content in source.settings.items():
        (model_folder / name).write_bytes(content)
    tensors = {
        name: asdict(stored) | {"trained_as": None} for name, stored in source.tensors.items()
    }
    for name, place in source.trained.items():
        tensors[name]["trained_as"] = place.weight
        if place.expert is not None:
            tensors[name] |= {"expert": place.expert, "first_row": place.first_row}
    base_folder, base_fingerprint = source.base_for_export(policy_folder)
    description: dict[str, Any] = {
        "folder": str(base_folder),
        "fingerprint": base_fingerprint,
        "precision": precision,
        "tensors": tensors,
    }
    if source.config.lora:
        description["lora"] = asdict(source.config.lora)
    (policy_folder / _SOURCE_FILE).write_text(json.dumps(description))


def read_description(policy_folder: Path) -> Description:
    stated = read_json(policy_folder / _SOURCE_FILE)
    if "precision" not in stated:  # Format 1 has these two only in the step's other files.
        step_folder = policy_folder.parent
        stated["fingerprint"] = read_training_info(step_folder).model_fingerprint
        stated["precision"] = read_saved_config(step_folder)["policy"]["precision"]
    tensors, places = {}, {}
    for name, entry in stated["tensors"].items():
        tensors[name] = StoredTensor(entry["file"], entry["shape"], entry["dtype"])
        if weight := entry["trained_as"]:
            shape = tuple(entry["shape"])
            places[name] = WeightSlice(
                weight, shape, entry.get("expert"), entry.get("first_row", 0)
            )
    lora = stated.get("lora")
    return Description(
        tensors,
        places,
        Path(stated["folder"]),
        stated["fingerprint"],
        stated["precision"],
        LoraSpec(**lora | {"layers": tuple(lora["layers"])}) if lora else None,
    )
