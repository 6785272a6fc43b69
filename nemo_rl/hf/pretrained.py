"""A model in the Hugging Face layout: its config, and its tensors read slice by slice."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError, safe_open

from nemo_rl.errors import UserError
from nemo_rl.files import read_json
from nemo_rl.hf.model_config import ModelConfig
from nemo_rl.hf.name_mapping import (
    WeightSlice,
    engine_name_map,
    engine_tower_name_map,
    known_places,
    places,
)
from nemo_rl.models.causal_lm import CausalLM

WEIGHTS_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
_SETTINGS = (
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
)
_UNQUANTIZED = ("bfloat16", "float16", "float32", "float64")


@dataclass(frozen=True)
class StoredTensor:
    file: str
    shape: list[int]
    dtype: str
    """Its name in torch, such as `bfloat16`."""


@dataclass(frozen=True)
class HfCheckpoint:
    folder: Path
    config: ModelConfig
    tensors: dict[str, StoredTensor]
    fingerprint: str
    """Tells models apart wherever they are stored: a hash of each tensor's name and first row."""
    trained: dict[str, WeightSlice]
    """Those of `tensors` that the model holds."""
    towers: list[str]
    """Those of a tower that the model does not hold, and that a generator may."""
    engine_names: dict[str, WeightSlice]
    """The model's weights, as a generator is sent them."""
    settings: dict[str, bytes]
    """The small files that go with the config. They are read now, as the folder may not last."""

    @classmethod
    def open(cls, folder: Path, config: ModelConfig) -> "HfCheckpoint":
        """Read the headers in `folder`, and check that they hold every parameter of `config`."""
        return cls.of(folder, config, *_read_headers(folder))

    @classmethod
    def of(
        cls,
        folder: Path,
        config: ModelConfig,
        tensors: dict[str, StoredTensor],
        first_rows: dict[str, str],
    ) -> Self:
        model = CausalLM(config.parsed, tower=config.tower)
        trained = {name: place for name, place in known_places(model).items() if name in tensors}
        prefixes = tuple(model.family.towers)
        towers = [name for name in tensors if name.startswith(prefixes) and model.tower is None]
        engine_names = engine_name_map(model) | engine_tower_name_map(model)
        present = (name for name in _SETTINGS if (folder / name).is_file())
        settings = {name: (folder / name).read_bytes() for name in present}
        fingerprint = _fingerprint(first_rows)
        pretrained = cls(
            folder, config, tensors, fingerprint, trained, towers, engine_names, settings
        )
        pretrained._check_unquantized()
        pretrained._check_complete(model)
        pretrained._check_fit(model, first_rows)
        return pretrained

    @property
    def float32_weights(self) -> frozenset[str]:
        """The model's names for the sensitive weights that the files hold in float32."""
        return frozenset(
            place.weight
            for name, place in self.trained.items()
            if name.endswith(self.config.family.float32_weights)
            and self.tensors[name].dtype == "float32"
        )

    def load_into(self, model: CausalLM) -> None:
        """Fill a parallelized `model`, reading only this rank's part of each tensor."""
        held = model.local_shards()
        with self._readers(self.trained) as readers:
            for name, place in self.trained.items():
                if overlap := held[place.weight].overlap(*place.box):
                    values, index = overlap
                    values.copy_(readers[name].get_slice(name)[index[-len(place.shape) :]])

    def read_towers(self) -> Iterator[tuple[str, torch.Tensor]]:
        with self._readers(self.towers) as readers:
            for name in self.towers:
                yield name, readers[name].get_tensor(name)

    def read_whole(self, weight: str) -> torch.Tensor:
        """As `load_into` would give it to one rank. Files may hold its experts one by one."""
        parts = {name: place for name, place in self.trained.items() if place.weight == weight}
        ends = torch.stack([torch.tensor(place.box).sum(0) for place in parts.values()])
        whole = torch.empty(ends.amax(0).tolist())
        for name, tensor in self._read(list(parts)).items():
            parts[name].of(whole).copy_(tensor)
        return whole

    def base_for_export(self, policy_folder: Path) -> tuple[Path, str]:
        """Where an export finds what a checkpoint lacks, and the fingerprint of that model."""
        return self.folder, self.fingerprint

    def _read(self, names: list[str]) -> dict[str, torch.Tensor]:
        with self._readers(names) as readers:
            return {
                name: readers[name].get_slice(name)[(slice(None),) * len(self.tensors[name].shape)]
                for name in names
            }

    def _readers(self, names: Iterable[str]) -> AbstractContextManager[dict[str, Any]]:
        return _opened_files(self.folder, {name: self.tensors[name].file for name in names})

    def _check_unquantized(self) -> None:
        for name in self.trained:
            if (dtype := self.tensors[name].dtype) not in _UNQUANTIZED:
                raise UserError(
                    f"{self.folder} is quantised, as {name} is {dtype}; train from its "
                    "unquantised weights"
                )

    def _check_complete(self, model: CausalLM) -> None:
        """Against the way of naming that the files come closest to."""
        found = set(self.trained.values())
        whole = {place.weight for place in found if place.expert is None}
        fused = all(place.expert is None for place in found)
        namings = (places(model, prefixes, fused) for prefixes in model.family.prefixes)
        naming = max(namings, key=lambda names: len(names.keys() & self.tensors.keys()))
        naming |= engine_tower_name_map(model)
        if missing := [n for n, it in naming.items() if it not in found and it.weight not in whole]:
            raise UserError(
                f"{self.folder} lacks {len(missing)} of the model's tensors, such as {missing[0]}"
            )

    def _check_fit(self, model: CausalLM, first_rows: Mapping[str, str]) -> None:
        # Such as biases or layers that the config leaves out. Old files also hold rotary tables.
        bodies = (*(prefixes.body for prefixes in model.family.prefixes), *model.family.towers)
        for name in sorted(self.tensors.keys() - self.trained.keys() - set(self.towers)):
            if name.startswith(bodies) and not name.endswith("inv_freq"):
                raise UserError(f"the config of {self.folder} has no place for its tensor {name}")
        first_names: dict[WeightSlice, str] = {}
        for name, place in self.trained.items():
            if self.tensors[name].shape != list(place.shape):
                raise UserError(
                    f"{name} in {self.folder} has shape {self.tensors[name].shape}, but the "
                    f"model's config gives {list(place.shape)}"
                )
            if first_rows[name] != first_rows[first := first_names.setdefault(place, name)]:
                raise UserError(
                    f"the config of {self.folder} ties {name} to {first}, but they differ; set "
                    "policy.hf_config_overrides.tie_word_embeddings=false"
                )


def identify(folder: Path) -> tuple[str, dict[str, StoredTensor]]:
    """The fingerprint of the model in `folder`, and its tensors."""
    tensors, first_rows = _read_headers(folder)
    return _fingerprint(first_rows), tensors


def _fingerprint(first_rows: Mapping[str, str]) -> str:
    return hashlib.sha256(json.dumps(first_rows, sort_keys=True).encode()).hexdigest()


def _read_headers(folder: Path) -> tuple[dict[str, StoredTensor], dict[str, str]]:
    """Each tensor, and a hash of its first row."""
    if (folder / WEIGHTS_FILE).exists():
        files = [WEIGHTS_FILE]
    elif (folder / INDEX_FILE).exists():
        files = sorted(set(read_json(folder / INDEX_FILE)["weight_map"].values()))
    else:
        raise UserError(f"{folder} has no {WEIGHTS_FILE}; weights must be in safetensors files")
    tensors, first_rows = {}, {}
    for file in files:
        with _opened(folder / file) as reader:
            for name in reader.keys():  # noqa: SIM118 (a reader is not iterable)
                stored = reader.get_slice(name)
                row = stored[:1] if stored.get_shape() else reader.get_tensor(name)
                dtype = str(row.dtype).removeprefix("torch.")
                tensors[name] = StoredTensor(file, stored.get_shape(), dtype)
                first_rows[name] = hashlib.sha256(row.float().numpy().tobytes()).hexdigest()
    return tensors, first_rows


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        reader = safe_open(path, framework="pt")
    except (OSError, SafetensorError) as error:
        raise UserError(f"cannot read the weights in {path}: {error}") from error
    with reader:
        yield reader


def read_tensors(
    folder: Path, stored: Mapping[str, StoredTensor], names: Iterable[str]
) -> dict[str, torch.Tensor]:
    """The tensors `names`, from the files in `folder` that `stored` gives for them."""
    with _opened_files(folder, {name: stored[name].file for name in names}) as readers:
        return {name: reader.get_tensor(name) for name, reader in readers.items()}


@contextmanager
def _opened_files(folder: Path, files: Mapping[str, str]) -> Iterator[dict[str, Any]]:
    """The open file of each tensor."""
    with ExitStack() as stack:
        opened = {file: stack.enter_context(_opened(folder / file)) for file in {*files.values()}}
        yield {name: opened[file] for name, file in files.items()}
