"""This module lets a checkpoint's step folder be the base model of another run."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from torch import Tensor

from nemo_rl.checkpoint.dcp import load_shards, read_weights
from nemo_rl.checkpoint.description import read_description
from nemo_rl.checkpoint.saved_model import SavedModel, fingerprint_of_step
from nemo_rl.checkpoint.store import step_folder_of
from nemo_rl.hf.model_config import ModelConfig
from nemo_rl.hf.pretrained import HfCheckpoint
from nemo_rl.models.causal_lm import CausalLM


def open_weights(folder: Path, config: ModelConfig) -> HfCheckpoint:
    """Open the weights for a `folder` from `fetch`: a Hugging Face model, or a checkpoint."""
    if step_folder := step_folder_of(folder):
        return FromCheckpoint.open_step(step_folder, folder, config)
    return HfCheckpoint.open(folder, config)


def open_for_generation(folder: Path, config: ModelConfig) -> HfCheckpoint:
    """Do as `open_weights` does, but keep a LoRA checkpoint's adapters apart from its weights."""
    step_folder = step_folder_of(folder)
    if step_folder and (lora := read_description(step_folder / "policy").lora):
        return WithAdapters.open_step(step_folder, folder, replace(config, lora=lora))
    return open_weights(folder, config)


@dataclass(frozen=True)
class FromCheckpoint(HfCheckpoint):
    """This presents one of our checkpoints as if it were a Hugging Face model.

    It has the tensor names and dtypes that its export would have, but the weights that it loads
    into a model are not rounded to those dtypes.
    """

    saved: SavedModel = field(kw_only=True)

    @classmethod
    def open_step(cls, step_folder: Path, model_folder: Path, config: ModelConfig) -> Self:
        """Open the checkpoint in `step_folder`, whose config is in `model_folder`.

        This verifies its files. If the model needs weights that the checkpoint lacks, it also
        checks that the checkpoint's own base model can be found.
        """
        saved = SavedModel(step_folder)
        slices = saved.description.slices
        tensors = saved.tensors_in()
        # These stand in for hashes of values: two tensors are equal if they were trained as one.
        identities = {name: str(slices.get(name, name)) for name in tensors}
        checkpoint = HfCheckpoint.of(model_folder, config, tensors, identities)
        checkpoint = replace(checkpoint, fingerprint=fingerprint_of_step(step_folder))
        lacking = {*checkpoint.trained, *checkpoint.towers} - slices.keys() - checkpoint.new_tensors
        if saved.description.lora or lacking:
            saved.check_base()
        return cls(**vars(checkpoint), saved=saved)

    def load_into(self, model: CausalLM) -> None:
        """Fill a parallelized `model`. Every rank must call this.

        If the checkpoint itself holds a weight under the model's name for it, each rank reads only
        its own shard. Each rank reads any other weight in full, and then slices it. Such weights
        include those that come from the checkpoint's own base model. With a LoRA checkpoint that is
        every weight, because the checkpoint holds only the adapters.
        """
        shards = model.local_shards()
        description = self.saved.description
        slices = {} if description.lora else description.slices
        direct = {
            weight_slice.weight
            for name, weight_slice in self.trained.items()
            if slices.get(name) == weight_slice
        }
        if direct:
            wanted = {weight: shards[weight] for weight in direct & shards.keys()}
            load_shards(wanted, self.saved.weights_folder, model.mesh.all_stages)
        missing = shards.keys() - direct
        rest = (
            name for name, weight_slice in self._in_files.items() if weight_slice.weight in missing
        )
        for _, tensors in self.saved.by_file(rest):
            for name, tensor in tensors.items():
                weight_slice = self.trained[name]
                if overlap := shards[weight_slice.weight].overlap(*weight_slice.box):
                    values, index = overlap
                    values.copy_(weight_slice.read(tensor, index))
        self._draw_new_tensors(model)

    def base_for_export(self, policy_folder: Path) -> tuple[Path, str]:
        """Return the folder and fingerprint of the model that supplies what a new checkpoint omits.

        Say that run A wrote the checkpoint `saved`, and run B started from it and is now saving.
        The result is usually A's base model, because A may later prune `saved`. But it is `saved`
        itself in three cases:

        - B uses LoRA, so its adapters must be merged into the weights of `saved`.
        - B leaves out a tensor that `saved` holds, such as a tower that A trained.
        - A started from random weights, so its base model has no files.
        """
        earlier = self.saved.description
        lacking = self.tensors.keys() - self.trained.keys()
        needs_step = self.config.lora or (not earlier.lora and lacking & earlier.slices.keys())
        if needs_step or not earlier.base_folder.is_absolute():
            return self.saved.step_folder, self.fingerprint
        return earlier.base_folder, earlier.base_fingerprint

    def _read(self, names: list[str]) -> dict[str, Tensor]:
        return self.saved.read(names)


@dataclass(frozen=True)
class WithAdapters(FromCheckpoint):
    """This presents a LoRA checkpoint to an engine as its base model and its adapters.

    The engine then samples as it did in training. Merging the adapters into bfloat16 weights would
    round small updates away.
    """

    def read_adapters(self) -> dict[str, Tensor]:
        assert self.config.lora
        return read_weights(self.saved.weights_folder, set(self.config.lora.weights))

    def _read(self, names: list[str]) -> dict[str, Tensor]:
        return self.saved.read_base(names)
