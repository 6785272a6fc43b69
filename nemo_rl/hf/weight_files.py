"""This module reads a model's safetensors files, slice by slice.

A quantized model is presented as its dequantized copy would be: each weight has its ordinary name
and shape and the dtype of the config, and there are no scales.
"""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from nemo_rl.errors import UserError
from nemo_rl.files import read_json
from nemo_rl.hf.dequantization import Header, QuantizedWeight, find_quantized, may_be_quantized
from nemo_rl.hf.quantization import dequantized_dtype, quantized_blocks

WEIGHTS_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"


@dataclass(frozen=True)
class StoredTensor:
    """This describes one tensor of a safetensors file.

    Its field names are also keys in a checkpoint's source.json.
    """

    file: str
    shape: list[int]
    dtype: str
    """This is the dtype's name in torch, such as `bfloat16`."""


@dataclass(frozen=True)
class WeightFiles:
    """These are the tensors in `folder`, which are read only when asked for."""

    folder: Path
    tensors: Mapping[str, StoredTensor]
    """A quantized weight is described as it is once dequantized, with the file of its elements."""
    quantized: Mapping[str, QuantizedWeight]
    """This says how each of `tensors` that is quantized is stored."""
    files: Mapping[str, str]
    """This gives the file of each tensor as it is stored. A scale may be in a file of its own."""

    @classmethod
    def open(cls, folder: Path) -> Self:
        """Read the headers of the files in `folder`, and refuse an unknown kind of quantization."""
        stored = _read_headers(folder)
        headers = {name: Header(tensor.shape, tensor.dtype) for name, tensor in stored.items()}
        if not may_be_quantized(headers):
            return cls.unquantized(folder, stored)
        config = read_json(folder / "config.json")
        blocks = quantized_blocks(config, str(folder), folder)
        if blocks is None:
            return cls.unquantized(folder, stored)
        quantized, plain = find_quantized(headers, blocks, str(folder))
        dtype = dequantized_dtype(config)
        tensors = {name: stored[name] for name in plain} | {
            name: StoredTensor(stored[weight.elements].file, weight.shape, dtype)
            for name, weight in quantized.items()
        }
        return cls(folder, tensors, quantized, {name: it.file for name, it in stored.items()})

    @classmethod
    def unquantized(cls, folder: Path, tensors: Mapping[str, StoredTensor]) -> Self:
        """Describe files that hold exactly `tensors`, without opening them."""
        return cls(folder, tensors, {}, {name: tensor.file for name, tensor in tensors.items()})

    def row_hashes(self) -> dict[str, str]:
        """Return a hash of each tensor's first row."""
        hashes = {}
        with self.sliceable(self.tensors) as slices:
            for name, tensor in self.tensors.items():
                rest = (slice(None),) * (len(tensor.shape) - 1)
                row = slices[name][(slice(1), *rest) if tensor.shape else ()]
                hashes[name] = hashlib.sha256(row.float().numpy().tobytes()).hexdigest()
        return hashes

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint_of(self.row_hashes())

    def read(self, names: Iterable[str]) -> dict[str, Tensor]:
        """Read the whole tensors `names`."""
        with self.sliceable(names) as slices:
            return {
                name: tensor[(slice(None),) * len(self.tensors[name].shape)].contiguous()
                for name, tensor in slices.items()
            }

    @contextmanager
    def sliceable(self, names: Iterable[str]) -> Iterator[dict[str, Any]]:
        """Map each of `names` to an object that reads the part that it is indexed with.

        An index must have one slice for each dimension. Each file is opened once.
        """
        with ExitStack() as stack:
            readers: dict[str, Any] = {}

            def reader_of(name: str) -> Any:
                if (file := self.files[name]) not in readers:
                    readers[file] = stack.enter_context(_open_file(self.folder / file))
                return readers[file]

            def open_tensor(name: str) -> Any:
                if weight := self.quantized.get(name):
                    dtype = getattr(torch, self.tensors[name].dtype)
                    return _Dequantizing(weight, {it: reader_of(it) for it in weight.parts}, dtype)
                return reader_of(name).get_slice(name)

            yield {name: open_tensor(name) for name in names}


@dataclass(frozen=True)
class _Dequantizing:
    """Indexing this dequantizes one part of a weight."""

    weight: QuantizedWeight
    readers: Mapping[str, Any]
    dtype: torch.dtype

    def __getitem__(self, index: Sequence[slice]) -> Tensor:
        # These tensors are mapped into memory, so only what is used of them is read from disk.
        parts = {name: reader.get_tensor(name) for name, reader in self.readers.items()}
        return self.weight.dequantize(parts, index).to(self.dtype)


def fingerprint_of(row_hashes: Mapping[str, str]) -> str:
    """Return the hash by which a model with these `row_hashes` is recognized in any folder."""
    return hashlib.sha256(json.dumps(row_hashes, sort_keys=True).encode()).hexdigest()


def _read_headers(folder: Path) -> dict[str, StoredTensor]:
    if (folder / WEIGHTS_FILE).exists():
        files = [WEIGHTS_FILE]
    elif (folder / INDEX_FILE).exists():
        files = sorted(set(read_json(folder / INDEX_FILE)["weight_map"].values()))
    else:
        raise UserError(f"{folder} has no {WEIGHTS_FILE}; weights must be in safetensors files")
    tensors = {}
    for file in files:
        with _open_file(folder / file) as reader:
            for name in reader.keys():  # noqa: SIM118 (a reader is not iterable)
                stored = reader.get_slice(name)
                row = stored[:1] if stored.get_shape() else reader.get_tensor(name)
                dtype = str(row.dtype).removeprefix("torch.")
                tensors[name] = StoredTensor(file, stored.get_shape(), dtype)
    return tensors


@contextmanager
def _open_file(path: Path) -> Iterator[Any]:
    try:
        reader = safe_open(path, framework="pt")
    except (OSError, SafetensorError) as error:
        raise UserError(f"cannot read the weights in {path}: {error}") from error
    with reader:
        yield reader
