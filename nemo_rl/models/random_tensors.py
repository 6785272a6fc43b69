"""The distribution of a new weight, from which any box can be drawn without the rest."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

_CHUNK = 2**16
"""Neighbouring elements that one stream of random numbers fills. It decides what a seed gives."""


@dataclass(frozen=True)
class Distribution:
    """Of each element, independently."""

    kind: Literal["normal", "uniform", "constant"]
    shift: float
    scale: float = 0.0
    """An element is `shift` + `scale` x (a standard normal number, or a uniform one in [0, 1))."""
    steps: tuple[tuple[str, tuple[Any, ...]], ...] = ()
    """In-place methods of a tensor, with their arguments, that it then goes through."""


def key_of(seed: int, name: str) -> int:
    return int.from_bytes(hashlib.sha256(f"{seed} {name}".encode()).digest())


@dataclass(frozen=True)
class RandomTensor:
    """Slices like a tensor. An element depends only on `key` and its place."""

    distribution: Distribution
    shape: tuple[int, ...]
    key: int

    def __getitem__(self, index: Sequence[slice]) -> Tensor:
        box = [range(size)[part] for size, part in zip(self.shape, index, strict=True)]
        values = torch.empty([len(it) for it in box], dtype=torch.float32)
        self._fill(values, box, 0)
        return values

    def _fill(self, values: Tensor, box: list[range], origin: int) -> None:
        """`box` is in the last dimensions, of the part that starts at the flat place `origin`."""
        rows, inner = box[0], self.shape[len(self.shape) - len(box) + 1 :]
        stride = math.prod(inner)
        if stride > _CHUNK:
            for row, part in zip(rows, values, strict=True):
                self._fill(part, box[1:], origin + row * stride)
            return
        index, at_once = [slice(it.start, it.stop) for it in box[1:]], _CHUNK // stride
        for row, part in zip(rows[::at_once], values.split(at_once), strict=False):
            flat = self._flat(origin + row * stride, len(part) * stride)
            part.copy_(flat.view(-1, *inner)[:, *index])

    def _flat(self, start: int, count: int) -> Tensor:
        numbers = range(start // _CHUNK, (start + count - 1) // _CHUNK + 1)
        chunks = torch.cat([_chunk(self, number) for number in numbers])
        return chunks[start % _CHUNK :][:count]


@lru_cache(maxsize=1)  # Most runs of rows begin in the chunk where the last one ended.
def _chunk(tensor: RandomTensor, number: int) -> Tensor:
    """NumPy draws it, since torch's normal numbers depend on the device and its instruction set."""
    it, size = tensor.distribution, min(_CHUNK, math.prod(tensor.shape) - number * _CHUNK)
    if it.kind == "constant":
        values = torch.full([size], it.shift, dtype=torch.float32)
    else:
        stream = np.random.default_rng([tensor.key, number])
        draw = stream.standard_normal if it.kind == "normal" else stream.random
        values = torch.from_numpy(draw(size, np.float32) * it.scale + it.shift)
    for method, arguments in it.steps:
        getattr(values, method)(*arguments)
    return values
