"""This module opens a model in the Hugging Face layout, and reads its tensors slice by slice."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import torch

from nemo_rl.errors import UserError
from nemo_rl.hf.classifiers import is_classifier
from nemo_rl.hf.model_config import ModelConfig
from nemo_rl.hf.name_mapping import (
    WeightSlice,
    as_stored,
    engine_name_map,
    engine_tower_name_map,
    file_name_map,
    mtp_name_map,
    text_name_map,
)
from nemo_rl.hf.weight_files import StoredTensor, WeightFiles, fingerprint_of
from nemo_rl.models.causal_lm import CausalLM
from nemo_rl.models.heads import SCORE_WEIGHT
from nemo_rl.models.mtp import MTP_PREFIX
from nemo_rl.models.random_tensors import Distribution, RandomTensor, key_of

_SETTINGS_FILES = (
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
)
_UNQUANTIZED = ("bfloat16", "float16", "float32", "float64")
_TENSORS_AT_ONCE = 8
_NEW_SCORE_HEAD = Distribution("normal", 0, 0.02)  # transformers draws its own so.


@dataclass(frozen=True)
class HfCheckpoint:
    """This is a Hugging Face model on disk, whose tensors are read only when asked for."""

    folder: Path
    config: ModelConfig
    tensors: dict[str, StoredTensor]
    """These are all the tensors in the files, by name, as they are once dequantized.

    A score head replaces the files' head.
    """
    fingerprint: str
    """This hash lets the model be recognized in any folder.

    For a model's files it covers each tensor's name and first row, so it misses a change to other
    rows.
    """
    trained: dict[str, WeightSlice]
    """This maps each stored tensor that the trainer's model holds to its slice of a weight.

    It includes frozen weights, such as those under LoRA or in a frozen tower.
    """
    towers: list[str]
    """These name the tensors of the family's vision tower, if the trainer leaves that tower out.

    The engines then leave it out too, and only an export needs it.
    """
    engine_names: dict[str, WeightSlice]
    """This maps each of the trainer's tensors, as a sync names it, to its slice of a weight.

    It does not include `towers`, or an MTP head.
    """
    settings: dict[str, bytes]
    """This maps the names of small files, such as generation_config.json, to their contents.

    They are read when the model is opened, because its folder may be deleted during the run.
    """
    new_tensors: frozenset[str] = field(default=frozenset(), kw_only=True)
    """These of `tensors` are in no file, and are drawn at random. Only a score head can be."""
    files: WeightFiles | None = field(default=None, kw_only=True)
    """This reads `tensors`, unless a subclass gets them from elsewhere."""

    @classmethod
    def open(cls, folder: Path, config: ModelConfig) -> "HfCheckpoint":
        """Open the model in `folder`, and refuse it if its tensors do not fit `config`.

        Of the weights, this reads only the headers and each tensor's first row.
        """
        files = WeightFiles.open(folder)
        return replace(cls.of(folder, config, dict(files.tensors), files.row_hashes()), files=files)

    @classmethod
    def of(
        cls,
        folder: Path,
        config: ModelConfig,
        tensors: dict[str, StoredTensor],
        row_hashes: dict[str, str],
    ) -> Self:
        """Match `tensors` to the weights of the model, and refuse them if they do not fit.

        They do not fit if a weight of the model is still quantized, missing or of the wrong shape,
        or if two tensors that the config ties differ. An extra tensor may be refused too, as
        `_check_fit` describes.

        `row_hashes` maps each tensor's name to a string that stands for its values, usually a hash
        of its first row. Two tied tensors, such as the embedding and the head, count as equal if
        their strings are. The model's fingerprint is a hash of all of `row_hashes`.
        """
        model = config.build()
        new_tensors: frozenset[str] = frozenset()
        if model.score is not None:
            new_tensors = frozenset({SCORE_WEIGHT} - tensors.keys())
            tensors = _with_score_head(tensors, config)
        elif SCORE_WEIGHT in tensors and is_classifier(config.raw):
            raise UserError(
                f"{folder} is a reward model, which predicts no tokens; name a language model, or "
                "list this one in an environment's rewards, with path: reward_model"
            )
        known = file_name_map(model)
        trained = {
            name: as_stored(model, weight_slice, tensors[name].shape)
            for name, weight_slice in known.items()
            if name in tensors
        }
        prefixes = tuple(model.family.towers)
        towers = [name for name in tensors if name.startswith(prefixes) and model.tower is None]
        engine_names = engine_name_map(model) | engine_tower_name_map(model)
        present = (name for name in _SETTINGS_FILES if (folder / name).is_file())
        settings = {name: (folder / name).read_bytes() for name in present}
        fingerprint = fingerprint_of(row_hashes)
        checkpoint = cls(
            folder, config, tensors, fingerprint, trained, towers, engine_names, settings
        )
        checkpoint = replace(checkpoint, new_tensors=new_tensors)
        checkpoint._check_unquantized()
        checkpoint._check_complete(model)
        checkpoint._check_fit(model, row_hashes)
        return checkpoint

    @property
    def float32_weights(self) -> frozenset[str]:
        """This names the weights that are sensitive to rounding and that the files hold in float32.

        The model's family says which weights are sensitive. The names are the trainer's, not those
        in the files.
        """
        return frozenset(
            weight_slice.weight
            for name, weight_slice in self.trained.items()
            if name.endswith(self.config.family.float32_weights)
            and self.tensors[name].dtype == "float32"
        )

    def load_into(self, model: CausalLM) -> None:
        """Fill a parallelized `model`, reading only this rank's part of each tensor."""
        shards = model.local_shards()
        held = {name: it for name, it in self._in_files.items() if it.weight in shards}
        with self._sliceable(held) as tensors:
            for name, weight_slice in held.items():
                if overlap := shards[weight_slice.weight].overlap(*weight_slice.box):
                    values, index = overlap
                    values.copy_(weight_slice.read(tensors[name], index))
        self._draw_new_tensors(model)

    def read_whole(self, weight: str) -> torch.Tensor:
        """Return the full value of the model's `weight`, in float32.

        If the files hold its experts one by one, they are put together.
        """
        slices = {
            name: weight_slice
            for name, weight_slice in self.trained.items()
            if weight_slice.weight == weight
        }
        ends = torch.stack(
            [torch.tensor(weight_slice.box).sum(0) for weight_slice in slices.values()]
        )
        full_tensor = torch.empty(ends.amax(0).tolist())
        for name, tensor in self._read(list(slices)).items():
            slices[name].of(full_tensor).copy_(tensor)
        return full_tensor

    def read_adapters(self) -> dict[str, torch.Tensor]:
        """Return the saved factors of `config.lora` by name. A Hugging Face model has none."""
        return {}

    @property
    def mtp_names(self) -> list[str]:
        """These name the tensors of the multi-token prediction head, trained or not."""
        return [name for name in self.tensors if name.startswith(MTP_PREFIX)]

    def read_mtp(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Yield each of `mtp_names` with its tensor. Only a few are read at a time."""
        names = self.mtp_names
        for first in range(0, len(names), _TENSORS_AT_ONCE):
            yield from self._read(names[first : first + _TENSORS_AT_ONCE]).items()

    def write_settings(self, folder: Path) -> None:
        """Write the run's config.json and the small files of `settings` into `folder`."""
        # auto_map is dropped: it names the base model's own code, which is neither used nor copied.
        raw_config = {key: value for key, value in self.config.raw.items() if key != "auto_map"}
        (folder / "config.json").write_text(json.dumps(raw_config, indent=2))
        for name, content in self.settings.items():
            (folder / name).write_bytes(content)

    def base_for_export(self, policy_folder: Path) -> tuple[Path, str]:
        """Return the folder and fingerprint of the model that supplies tensors a checkpoint omits.

        An export of the checkpoint in `policy_folder` will read those tensors from there.
        """
        return self.folder, self.fingerprint

    @property
    def _in_files(self) -> dict[str, WeightSlice]:
        """These are the entries of `trained` that can be read."""
        return {name: it for name, it in self.trained.items() if name not in self.new_tensors}

    def _draw_new_tensors(self, model: CausalLM) -> None:
        """Fill this rank's shard of any new score head, with the same values under any layout."""
        shards = model.local_shards()
        for name in self.new_tensors & shards.keys():
            assert self.config.score_seed is not None
            shape, key = shards[name].full_shape, key_of(self.config.score_seed, name)
            if overlap := shards[name].overlap((0, 0), shape):
                values, index = overlap
                values.copy_(RandomTensor(_NEW_SCORE_HEAD, shape, key)[index])

    def _read(self, names: list[str]) -> dict[str, torch.Tensor]:
        with self._sliceable(names) as tensors:
            return {
                name: tensors[name][(slice(None),) * len(self.tensors[name].shape)]
                for name in names
            }

    def _sliceable(self, names: Iterable[str]) -> AbstractContextManager[dict[str, Any]]:
        assert self.files
        return self.files.sliceable(names)

    def _check_unquantized(self) -> None:
        for name in self.trained:
            if (dtype := self.tensors[name].dtype) not in _UNQUANTIZED:
                raise UserError(
                    f"{self.folder} is quantized, as {name} is {dtype}, and no config file says "
                    "how; train from its unquantized weights"
                )

    def _check_complete(self, model: CausalLM) -> None:
        """Refuse files that lack a weight. The error spells its name as these files would."""
        found = set(self.trained.values())
        found_whole = {weight_slice.weight for weight_slice in found if weight_slice.expert is None}
        fused = all(weight_slice.expert is None for weight_slice in found)
        namings = (text_name_map(model, prefixes, fused) for prefixes in model.family.prefixes)
        naming = max(namings, key=lambda names: len(names.keys() & self.tensors.keys()))
        naming |= engine_tower_name_map(model) | mtp_name_map(model, fused)
        missing = [
            name
            for name, weight_slice in naming.items()
            if weight_slice not in found and weight_slice.weight not in found_whole
        ]
        if missing:
            raise UserError(
                f"{self.folder} lacks {len(missing)} of the model's tensors, such as {missing[0]}"
            )

    def _check_fit(self, model: CausalLM, row_hashes: Mapping[str, str]) -> None:
        """Refuse tensors that are extra, have the wrong shape, or differ although they are tied.

        A tensor counts as extra only if its name lies in the model's body or in a tower that the
        trainer holds. Other unknown tensors are ignored, as are the family's `untrained` ones and
        the rotary tables (`inv_freq`) of old files.
        """
        # Extra tensors may be biases or layers that the config leaves out. The rotary tables that
        # old files hold are harmless.
        bodies = (*(prefixes.body for prefixes in model.family.prefixes), *model.family.towers)
        untrained = model.family.untrained(model.config)
        for name in sorted(self.tensors.keys() - self.trained.keys() - set(self.towers)):
            if name.startswith(bodies) and not (
                name.endswith("inv_freq") or name.startswith(untrained)
            ):
                raise UserError(f"the config of {self.folder} has no place for its tensor {name}")
        first_names: dict[WeightSlice, str] = {}
        for name, weight_slice in self.trained.items():
            if self.tensors[name].shape != list(weight_slice.shape):
                raise UserError(
                    f"{name} in {self.folder} has shape {self.tensors[name].shape}, but the "
                    f"model's config gives {list(weight_slice.shape)}"
                )
            first = first_names.setdefault(weight_slice, name)
            if name != first and row_hashes[name] != row_hashes[first]:
                raise UserError(
                    f"the config of {self.folder} ties {name} to {first}, but they differ; set "
                    "policy.hf_config_overrides.tie_word_embeddings=false"
                )


def _with_score_head(
    tensors: dict[str, StoredTensor], config: ModelConfig
) -> dict[str, StoredTensor]:
    """Return `tensors` without the output embedding, and with a score head if they lack one.

    The new head takes the file and the dtype of the largest tensor, for the sake of an export.
    """
    heads = tuple(prefixes.head for prefixes in config.family.prefixes)
    kept = {name: stored for name, stored in tensors.items() if not name.startswith(heads)}
    largest = max(tensors.values(), key=lambda stored: math.prod(stored.shape))
    return {SCORE_WEIGHT: replace(largest, shape=[1, config.text.hidden_size])} | kept
