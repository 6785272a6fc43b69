"""This module reads a checkpoint as a whole model, under its base model's tensor names."""

import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from math import prod
from pathlib import Path

from torch import Tensor

from nemo_rl.checkpoint.checksums import damaged_shards, refuse_damaged
from nemo_rl.checkpoint.dcp import read_weights
from nemo_rl.checkpoint.description import read_description
from nemo_rl.checkpoint.store import (
    MODEL_FOLDER,
    TOKENIZER_FOLDER,
    is_step_folder,
    read_training_info,
    verify_step,
)
from nemo_rl.errors import UserError
from nemo_rl.files import read_json
from nemo_rl.hf.adapter_slices import factor_slices, merged
from nemo_rl.hf.classifiers import with_pad_token
from nemo_rl.hf.weight_files import StoredTensor, WeightFiles
from nemo_rl.models.families import family_of
from nemo_rl.models.heads import SCORE_WEIGHT
from nemo_rl.tokenizer import load_tokenizer

_Reader = Callable[[list[str]], dict[str, Tensor]]


class SavedModel:
    """A saved model reads a checkpoint's weights, and takes any that it lacks from the base model.

    A checkpoint lacks the tensors that the run did not hold, such as an unused vision tower. With
    LoRA, it lacks everything but the adapters and any score head. `moved_base` is where the base
    model is now, if it has moved.

    Creating one verifies the checkpoint's files, including the weights but not the optimizer, and
    refuses damaged ones. The base model is not looked for until it is needed.
    """

    def __init__(self, step_folder: Path, moved_base: Path | None = None) -> None:
        self.step_folder = step_folder
        self.policy_folder = step_folder / "policy"
        self.weights_folder = self.policy_folder / "weights"
        self._moved_base = moved_base
        verify_step(step_folder)
        refuse_damaged(damaged_shards(self.weights_folder))
        self.description = read_description(self.policy_folder)
        self.config = read_json(self.policy_folder / MODEL_FOLDER / "config.json")
        if self.has_score_head:
            tokenizer = load_tokenizer(self.policy_folder / TOKENIZER_FOLDER)
            self.config = with_pad_token(self.config, tokenizer.pad_token_id)

    @property
    def has_score_head(self) -> bool:
        return SCORE_WEIGHT in self.description.slices

    @cached_property
    def stored_dtype(self) -> str:
        """This is the most common dtype in the base model's files, by number of elements.

        Only the tensors that the run's model held are counted, so an unused tower is not.
        """
        sizes: Counter[str] = Counter()
        for name in self.description.slices:
            stored = self.description.tensors[name]
            sizes[stored.dtype] += prod(stored.shape)
        return sizes.most_common(1)[0][0]

    @property
    def lossless_dtype(self) -> str:
        """This is an export's default dtype, which rounds no further than the forward pass did.

        It is bfloat16 if the run computed in bfloat16 without LoRA, and `stored_dtype` has 16 bits.
        Otherwise it is float32. LoRA needs float32 because the forward pass adds its update to a
        layer's output, so the update was never rounded together with the weight.
        """
        ran_in_bfloat16 = self.description.precision == "bfloat16" and not self.description.lora
        if ran_in_bfloat16 and self.stored_dtype in ("bfloat16", "float16"):
            return "bfloat16"
        return "float32"

    def tensors_in(self, dtype: str | None = None) -> dict[str, StoredTensor]:
        """Describe each of the base model's tensors, with the dtype that an export gives it.

        A tensor gets `dtype`, or `lossless_dtype` if that is None. But it keeps the dtype that it
        has in the base model in any of these cases:

        - It is not floating-point.
        - `dtype` is None and the run's model did not hold the tensor, as with an unused tower.
        - It is float32 and one of the family's `float32_weights`, which are sensitive to rounding.
        - It is float32 although `stored_dtype` is not, as in a model that is mostly bfloat16.
        """
        sensitive = family_of(self.config["model_type"]).float32_weights

        def dtype_of(name: str, stored: str) -> str:
            is_copied = dtype is None and name not in self.description.slices
            stays_float32 = stored == "float32" and (
                name.endswith(sensitive) or self.stored_dtype != "float32"
            )
            if is_copied or stays_float32 or "float" not in stored:
                return stored
            return dtype or self.lossless_dtype

        return {
            name: replace(stored, dtype=dtype_of(name, stored.dtype))
            for name, stored in self.description.tensors.items()
        }

    def read(self, names: Iterable[str]) -> dict[str, Tensor]:
        """Read the full tensors `names`, unrounded and with adapters merged.

        The results may share memory.
        """
        slices = self.description.slices
        lora = self.description.lora
        names = list(names)
        saved = [name for name in names if name in slices and (not lora or name == SCORE_WEIGHT)]
        weights = read_weights(self.weights_folder, {slices[name].weight for name in saved})
        tensors = {name: slices[name].of(weights[slices[name].weight]) for name in saved}
        if lacking := [name for name in names if name not in tensors]:
            tensors |= self.read_base(lacking)
        if lora:
            factors = {name: factor_slices(lora, slices[name]) for name in names if name in slices}
            needed = {factor.weight for pair in factors.values() for factor in pair}
            adapters = read_weights(self.weights_folder, needed)
            for name, pair in factors.items():
                if pair:
                    down, up = (factor.of(adapters[factor.weight]) for factor in pair)
                    tensors[name] = merged(lora, slices[name], tensors[name].float(), down, up)
        return tensors

    def by_file(self, names: Iterable[str]) -> Iterator[tuple[str, dict[str, Tensor]]]:
        """Yield each file name of the base model, with those tensors of `names` that belong in it.

        The values are those of `read`. Only one file's tensors are read at a time, to bound the
        memory, and a file that has none of `names` is skipped.
        """
        files = defaultdict(list)
        for name in names:
            files[self.description.tensors[name].file].append(name)
        for file in sorted(files):
            yield file, self.read(files[file])

    def check_base(self) -> None:
        """Raise a UserError now if the base model is needed and cannot be found.

        The base model is needed if it has any tensor that the checkpoint lacks. That is always so
        with LoRA, whose checkpoints hold only the adapters.
        """
        description = self.description
        if description.lora or description.tensors.keys() - description.slices.keys():
            _ = self.read_base

    @cached_property
    def read_base(self) -> _Reader:
        """This function reads tensors of the base model, which is located on first use."""
        recorded = self.description.base_folder
        moved = self._moved_base
        if not recorded.is_absolute():
            folder = self.policy_folder / recorded
            return WeightFiles.unquantized(folder, self.description.tensors).read
        reader = self._open_if_base(moved or recorded, None)
        if not reader and moved and is_step_folder(recorded):
            # The base model is itself a checkpoint, so `moved` may be that checkpoint's own base.
            reader = self._open_if_base(recorded, moved)
        if not reader:
            raise self._no_base()
        return reader

    def _open_if_base(self, folder: Path, moved_base: Path | None) -> _Reader | None:
        """Return a reader for `folder` if it has the base model's fingerprint, or else None."""
        expected = self.description.base_fingerprint
        if is_step_folder(folder):
            if fingerprint_of_step(folder) == expected:
                return SavedModel(folder, moved_base).read
        elif any(folder.glob("*.safetensors")):
            files = WeightFiles.open(folder)
            if files.fingerprint == expected:
                return files.read
        return None

    def _no_base(self) -> UserError:
        description = self.description
        if self._moved_base:
            return UserError(
                f"{self._moved_base} is not the model that {self.step_folder} was trained from, "
                f"which was in {description.base_folder}"
            )
        held = "only adapters" if description.lora else "only the weights that were trained"
        otherwise = ", or with --adapter" if description.lora else ""
        return UserError(
            f"{self.step_folder} holds {held}, and the model that it was trained from is no "
            f"longer in {description.base_folder}; put it back, or run nemo-rl export with "
            f"--base-model to say where it is now{otherwise}"
        )


def fingerprint_of_step(step_folder: Path) -> str:
    """Return a hash that identifies a checkpoint, wherever it is stored.

    It covers the run's id, the step, the base model's fingerprint and the metrics, but not the
    checkpoint's weights.
    """
    info = read_training_info(step_folder)
    identity = [info.run_id, info.step, info.model_fingerprint, sorted(info.metrics.items())]
    return hashlib.sha256(json.dumps(identity).encode()).hexdigest()
