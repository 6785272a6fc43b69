"""A checkpoint's step folder as the starting model of another run."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from nemo_rl.checkpoint.dcp import load_shards
from nemo_rl.checkpoint.saved_model import SavedModel, fingerprint_of_step
from nemo_rl.checkpoint.store import step_folder_of
from nemo_rl.hf.model_config import ModelConfig
from nemo_rl.hf.pretrained import HfCheckpoint
from nemo_rl.models.causal_lm import CausalLM


def open_weights(folder: Path, config: ModelConfig) -> HfCheckpoint:
    """The weights that go with the config in `folder`, which `fetch` gave."""
    if step_folder := step_folder_of(folder):
        return FromCheckpoint.open_step(step_folder, folder, config)
    return HfCheckpoint.open(folder, config)


@dataclass(frozen=True)
class FromCheckpoint(HfCheckpoint):
    """It has the names and dtypes of the checkpoint's export, but its values are not rounded."""

    saved: SavedModel = field(kw_only=True)

    @classmethod
    def open_step(cls, step_folder: Path, model_folder: Path, config: ModelConfig) -> Self:
        saved = SavedModel(step_folder)
        places, tensors = saved.description.places, saved.tensors_in()
        # Two names are known to hold the same values if they were trained as one.
        identities = {name: str(places.get(name, name)) for name in tensors}
        described = HfCheckpoint.of(model_folder, config, tensors, identities)
        described = replace(described, fingerprint=fingerprint_of_step(step_folder))
        if saved.description.lora or {*described.trained, *described.towers} - places.keys():
            saved.check_base()
        return cls(**vars(described), saved=saved)

    def load_into(self, model: CausalLM) -> None:
        """Each rank reads only its own shards of the weights that the checkpoint has whole."""
        held, description = model.local_shards(), self.saved.description
        places = {} if description.lora else description.places
        whole = {place.weight for name, place in self.trained.items() if places.get(name) == place}
        if whole:
            load_shards({weight: held[weight] for weight in whole}, self.saved.weights_folder)
        rest = (name for name, place in self.trained.items() if place.weight not in whole)
        for _, tensors in self.saved.by_file(rest):
            for name, tensor in tensors.items():
                place = self.trained[name]
                if overlap := held[place.weight].overlap(*place.box):
                    values, index = overlap
                    values.copy_(tensor[index[-len(place.shape) :]])

    def read_towers(self) -> Iterator[tuple[str, Tensor]]:
        for _, tensors in self.saved.by_file(self.towers):
            for name, tensor in tensors.items():
                yield name, tensor.to(getattr(torch, self.tensors[name].dtype))

    def base_for_export(self, policy_folder: Path) -> tuple[Path, str]:
        """The first run's starting model, if that will do, since that run may prune its step."""
        first = self.saved.description
        lacking = self.tensors.keys() - self.trained.keys()
        needs_step = self.config.lora or (not first.lora and lacking & first.places.keys())
        if needs_step or not first.base_folder.is_absolute():
            return self.saved.step_folder, self.fingerprint
        return first.base_folder, first.base_fingerprint

    def _read(self, names: list[str]) -> dict[str, Tensor]:
        return self.saved.read(names)
