"""A new model, read like a checkpoint whose tensors are drawn as they are asked for."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import groupby
from pathlib import Path
from typing import Any, Self

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers.models.auto import modeling_auto

from nemo_rl.hf.initialization import Initial, initial_weights
from nemo_rl.hf.model_config import ModelConfig
from nemo_rl.hf.name_mapping import engine_name_map
from nemo_rl.hf.pretrained import WEIGHTS_FILE, HfCheckpoint, StoredTensor
from nemo_rl.models.causal_lm import CausalLM
from nemo_rl.models.random_tensors import Distribution, RandomTensor, key_of

_FILE_BYTES = 5 * 10**9
_FROZEN_FOLDER = "frozen"


@dataclass(frozen=True)
class RandomInitCheckpoint(HfCheckpoint):
    """`folder` holds only a config. The weights are a function of that and of `seed`."""

    seed: int = 0
    initial: Mapping[str, Initial] = field(default_factory=dict)
    """For each of `tensors`."""

    @classmethod
    def draw(cls, folder: Path, config: ModelConfig, seed: int) -> Self:
        model = CausalLM(config.parsed)
        text, towers = initial_weights(config.parsed, seed)
        places = engine_name_map(model)
        initial = {name: replace(text[it.weight], shape=it.shape) for name, it in places.items()}
        initial |= towers

        # An export reads a whole weight for each file that holds one of its experts.
        groups = [[*it] for _, it in groupby(places, lambda name: places[name].weight)]
        groups += [[name] for name in towers]
        dtype, sensitive = config.parsed.dtype or config.text.dtype, model.family.float32_weights
        dtypes = dict.fromkeys(initial, dtype or torch.float32)
        dtypes |= {name: torch.float32 for name in places if name.endswith(sensitive)}
        sizes = {name: math.prod(it.shape) * dtypes[name].itemsize for name, it in initial.items()}
        tensors = {
            name: StoredTensor(file, [*initial[name].shape], str(dtypes[name]).split(".")[1])
            for name, file in _files(groups, sizes).items()
        }
        identity = json.dumps([seed, config.stated], sort_keys=True)
        described = cls.of(folder, _with_class(config), tensors, dict.fromkeys(tensors, identity))
        return replace(described, seed=seed, initial=initial)

    def base_for_export(self, policy_folder: Path) -> tuple[Path, str]:
        """The checkpoint gets its own copy, since no other file holds them."""
        frozen = [name for name in self.tensors if name not in self.trained]
        for file, names in groupby(frozen, lambda name: self.tensors[name].file):
            (policy_folder / _FROZEN_FOLDER).mkdir(exist_ok=True)
            tensors = {name: self.get_tensor(name) for name in names}
            save_file(tensors, policy_folder / _FROZEN_FOLDER / file)
        return Path(_FROZEN_FOLDER), self.fingerprint

    def get_slice(self, name: str) -> Tensor | RandomTensor:
        """In float32, to be indexed with a slice for each dimension."""
        initial = self.initial[name]
        if not isinstance(initial.values, Distribution):
            return torch.tensor(initial.values)
        return RandomTensor(initial.values, initial.shape, key_of(self.seed, name))

    def get_tensor(self, name: str) -> Tensor:
        stored = self.tensors[name]
        whole = self.get_slice(name)[(slice(None),) * len(stored.shape)]
        return whole.to(getattr(torch, stored.dtype))

    @contextmanager
    def _readers(self, names: Iterable[str]) -> Iterator[dict[str, Any]]:
        yield dict.fromkeys(names, self)


def _with_class(config: ModelConfig) -> ModelConfig:
    """vLLM needs `architectures`, which a config that was saved without a model lacks."""
    if config.stated.get("architectures"):
        return config
    classes = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    if config.text is not config.parsed:
        classes = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    entry = {"architectures": [classes[config.parsed.model_type]]}
    return replace(config, stated=config.stated | entry, changes=config.changes | entry)


def _files(groups: list[list[str]], sizes: Mapping[str, int]) -> dict[str, str]:
    """The file of each tensor in an export. A group is not parted."""
    numbers: dict[str, int] = {}
    count = filled = 0
    for group in groups:
        size = sum(sizes[name] for name in group)
        if not count or filled + size > _FILE_BYTES:
            count, filled = count + 1, 0
        numbers |= dict.fromkeys(group, count)
        filled += size
    return {
        name: f"model-{number:05d}-of-{count:05d}.safetensors" if count > 1 else WEIGHTS_FILE
        for name, number in numbers.items()
    }
