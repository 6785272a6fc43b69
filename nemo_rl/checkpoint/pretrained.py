"""A model in the Hugging Face layout: its config, and its tensors read slice by slice."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from nemo_rl.checkpoint.model_config import ModelConfig
from nemo_rl.errors import UserError
from nemo_rl.files import read_json
from nemo_rl.models.causal_lm import CausalLM
from nemo_rl.parallel.shards import local, local_region

WEIGHTS_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"


@dataclass(frozen=True)
class StoredTensor:
    file: str
    shape: list[int]
    dtype: str
    """Its name in torch, such as `bfloat16`."""


@dataclass(frozen=True)
class Pretrained:
    folder: Path
    config: ModelConfig
    tensors: dict[str, StoredTensor]
    fingerprint: str
    """Tells models apart wherever they are stored: a hash of each tensor's name and first row."""

    @classmethod
    def open(cls, folder: Path, config: ModelConfig) -> "Pretrained":
        """Read the headers in `folder`, and check that they hold every parameter of `config`."""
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
        fingerprint = hashlib.sha256(json.dumps(first_rows, sort_keys=True).encode()).hexdigest()
        pretrained = cls(folder, config, tensors, fingerprint)
        pretrained._check_complete(CausalLM(config.parsed), first_rows)
        return pretrained

    def names_on_disk(self, model: CausalLM) -> dict[str, str]:
        """For each stored tensor that `model` holds, the name that it has there."""
        held = {name: name for name in model.state_dict()} | model.aliases
        return {stored: name for stored, name in held.items() if stored in self.tensors}

    def load_into(self, model: CausalLM) -> None:
        """Fill `model`, reading only this rank's part of each tensor."""
        state = model.state_dict()
        with ExitStack() as stack:
            files = {stored.file for stored in self.tensors.values()}
            readers = {file: stack.enter_context(_opened(self.folder / file)) for file in files}
            for stored, name in self.names_on_disk(model).items():
                if local(state[name]).numel():
                    part = readers[self.tensors[stored].file].get_slice(stored)
                    local(state[name]).copy_(part[local_region(state[name])])

    def _check_complete(self, model: CausalLM, first_rows: Mapping[str, str]) -> None:
        state, names = model.state_dict(), self.names_on_disk(model)
        found = set(names.values())
        if missing := [name for name in state if name not in found]:
            raise UserError(
                f"{self.folder} lacks {len(missing)} of the model's tensors, such as {missing[0]}"
            )
        # Such as biases or layers that the config leaves out. Old files also hold rotary tables.
        unused = [it for it in self.tensors if it.startswith("model.") and it not in names]
        if unused := [it for it in unused if not it.endswith("inv_freq")]:
            raise UserError(f"the config of {self.folder} has no place for its tensor {unused[0]}")
        for stored, name in names.items():
            if self.tensors[stored].shape != list(state[name].shape):
                raise UserError(
                    f"{stored} in {self.folder} has shape {self.tensors[stored].shape}, but the "
                    f"model's config gives {list(state[name].shape)}"
                )
            if first_rows[stored] != first_rows.get(name, first_rows[stored]):
                raise UserError(
                    f"the config of {self.folder} ties {stored} to {name}, but they differ; set "
                    "policy.hf_config_overrides.tie_word_embeddings=false"
                )


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        reader = safe_open(path, framework="pt")
    except (OSError, SafetensorError) as error:
        raise UserError(f"cannot read the weights in {path}: {error}") from error
    with reader:
        yield reader


def read_tensor(path: Path, name: str) -> torch.Tensor:
    with _opened(path) as reader:
        tensor: torch.Tensor = reader.get_tensor(name)
    return tensor
