"""This module makes a randomly initialized model look like a Hugging Face model on disk."""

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

from nemo_rl.hf.initialization import InitialWeight, initial_weights
from nemo_rl.hf.model_config import ModelConfig
from nemo_rl.hf.name_mapping import mtp_name_map, new_file_name_map
from nemo_rl.hf.pretrained import HfCheckpoint
from nemo_rl.hf.weight_files import WEIGHTS_FILE, StoredTensor
from nemo_rl.models.causal_lm import CausalLM
from nemo_rl.models.mtp import MTP_PREFIX, MtpHead, mtp_config, mtp_layout
from nemo_rl.models.random_tensors import Distribution, RandomTensor, key_of

_FILE_BYTES = 5 * 10**9
_FROZEN_FOLDER = "frozen"


@dataclass(frozen=True)
class RandomInitCheckpoint(HfCheckpoint):
    """This is a new model, whose tensors are drawn at random as they are asked for.

    No weights are read from `folder`. The weights are a function of the config and of `seed`, so a
    tensor has the same values whenever it is drawn.
    """

    seed: int = 0
    initial: Mapping[str, InitialWeight] = field(default_factory=dict)
    """This gives the initial values of each of `tensors`."""

    @classmethod
    def draw(cls, folder: Path, config: ModelConfig, seed: int) -> Self:
        """Describe the model that `config` and `seed` define. No matrix is drawn yet."""
        layout = mtp_layout(config.parsed)
        model = CausalLM(config.parsed, with_mtp=layout is not None and layout.depth == 1)
        text, towers = initial_weights(config.parsed, seed)
        slices = new_file_name_map(model)
        if model.mtp is not None:
            text |= _initial_mtp(model.mtp, config, seed)
            slices |= mtp_name_map(model, model.family.sends_fused_experts)
        initial = {
            name: replace(text[weight_slice.weight], shape=weight_slice.shape)
            for name, weight_slice in slices.items()
        }
        initial |= towers

        # The experts of a weight go into one file, because an export reads the whole weight again
        # for each file that holds a part of it.
        groups = [list(names) for _, names in groupby(slices, lambda name: slices[name].weight)]
        groups += [[name] for name in towers]
        dtype = config.parsed.dtype or config.text.dtype
        sensitive = model.family.float32_weights
        dtypes = dict.fromkeys(initial, dtype or torch.float32)
        dtypes |= {name: torch.float32 for name in slices if name.endswith(sensitive)}
        sizes = {name: math.prod(initial[name].shape) * dtypes[name].itemsize for name in initial}
        tensors = {
            name: StoredTensor(file, [*initial[name].shape], str(dtypes[name]).split(".")[1])
            for name, file in _assign_files(groups, sizes).items()
        }
        identity = json.dumps([seed, config.raw], sort_keys=True)
        # The MTP head follows from the config too, and version 0.1.0's fingerprints leave it out.
        hashes = {name: identity for name in tensors if not name.startswith(MTP_PREFIX)}
        checkpoint = cls.of(folder, _with_architectures(config), tensors, hashes)
        return replace(checkpoint, seed=seed, initial=initial)

    def base_for_export(self, policy_folder: Path) -> tuple[Path, str]:
        """Save the tensors that the trainer leaves out, such as an unused tower, in the checkpoint.

        A random model has no files from which an export could read them. Return their folder,
        relative to `policy_folder`, and this model's fingerprint.
        """
        frozen = [name for name in self.tensors if name not in self.trained]
        for file, names in groupby(frozen, lambda name: self.tensors[name].file):
            (policy_folder / _FROZEN_FOLDER).mkdir(exist_ok=True)
            tensors = {name: self.get_tensor(name) for name in names}
            save_file(tensors, policy_folder / _FROZEN_FOLDER / file)
        return Path(_FROZEN_FOLDER), self.fingerprint

    def get_slice(self, name: str) -> Tensor | RandomTensor:
        """Return the tensor `name` in float32, for the caller to index with a slice per dimension.

        A weight of two or more dimensions is a `RandomTensor`, whose values are drawn only when it
        is indexed.
        """
        initial = self.initial[name]
        if not isinstance(initial.values, Distribution):
            return torch.tensor(initial.values)
        return RandomTensor(initial.values, initial.shape, key_of(self.seed, name))

    def get_tensor(self, name: str) -> Tensor:
        """Draw the whole tensor `name`, in its stored dtype."""
        stored = self.tensors[name]
        full_tensor = self.get_slice(name)[(slice(None),) * len(stored.shape)]
        return full_tensor.to(getattr(torch, stored.dtype))

    @contextmanager
    def _sliceable(self, names: Iterable[str]) -> Iterator[dict[str, Any]]:
        yield {name: self.get_slice(name) for name in names}


def _initial_mtp(head: MtpHead, config: ModelConfig, seed: int) -> dict[str, InitialWeight]:
    """Return the initial weights of the MTP head, by the trainer's names.

    Its blocks start as a model's own would, its norms as the last norm, and the layer that joins
    its inputs as the output layer.
    """
    own_config = mtp_config(config.parsed)
    assert own_config
    text, _ = initial_weights(own_config, seed)
    own = {name.replace("model.", "body.", 1): initial for name, initial in text.items()}
    norm = own[f"{head.last_norm_path}.weight"]
    own |= {"embedding_norm.weight": norm, "hidden_norm.weight": norm}
    own["join.weight"] = own["lm_head.weight"]
    return {MTP_PREFIX + name: own[name] for name in head.state_dict()}


def _with_architectures(config: ModelConfig) -> ModelConfig:
    """Return `config` with `architectures` filled in, unless it already has them.

    vLLM needs that key, and a config that was saved without a model lacks it.
    """
    if config.raw.get("architectures"):
        return config
    classes = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    if config.text is not config.parsed:
        classes = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    entry = {"architectures": [classes[config.parsed.model_type]]}
    return replace(config, raw=config.raw | entry, changes=config.changes | entry)


def _assign_files(groups: list[list[str]], sizes: Mapping[str, int]) -> dict[str, str]:
    """Map each tensor to its file in an export. Each list in `groups` stays in one file."""
    numbers: dict[str, int] = {}
    count = filled = 0
    for group in groups:
        size = sum(sizes[name] for name in group)
        if not count or filled + size > _FILE_BYTES:
            count += 1
            filled = 0
        numbers |= dict.fromkeys(group, count)
        filled += size
    return {
        name: f"model-{number:05d}-of-{count:05d}.safetensors" if count > 1 else WEIGHTS_FILE
        for name, number in numbers.items()
    }
