"""This module draws any shard of a random weight, a chunk at a time, without building the rest."""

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
"""One stream of random numbers fills this many elements. Changing it changes what a seed gives."""


@dataclass(frozen=True)
class Distribution:
    """This is a distribution from which each element of a new weight is drawn independently."""

    kind: Literal["normal", "uniform", "constant"]
    shift: float
    scale: float = 0.0
    """An element is `shift` + `scale` x (a standard normal number, or a uniform one in [0, 1))."""
    steps: tuple[tuple[str, tuple[Any, ...]], ...] = ()
    """These in-place tensor methods, each with its arguments, are then applied in order."""


def key_of(seed: int, name: str) -> int:
    """Return the random key of the weight `name` under `seed`."""
    return int.from_bytes(hashlib.sha256(f"{seed} {name}".encode()).digest())


@dataclass(frozen=True)
class RandomTensor:
    """This is a random tensor whose elements are drawn only when it is sliced.

    An element's random number depends only on `key` and its position, and not on the slice.
    """

    distribution: Distribution
    shape: tuple[int, ...]
    key: int

    def __getitem__(self, index: Sequence[slice]) -> Tensor:
        box = [range(size)[part] for size, part in zip(self.shape, index, strict=True)]
        values = torch.empty([len(span) for span in box], dtype=torch.float32)
        self._fill(values, box, 0)
        return values

    def _fill(self, values: Tensor, box: list[range], origin: int) -> None:
        """Fill `values` with the elements that `box` selects, one range for each dimension.

        `box` indexes a subtensor made of the last `len(box)` dimensions, which begins at index
        `origin` of the flattened tensor.
        """
        rows = box[0]
        inner = self.shape[len(self.shape) - len(box) + 1 :]
        stride = math.prod(inner)
        if stride > _CHUNK:
            for row, part in zip(rows, values, strict=True):
                self._fill(part, box[1:], origin + row * stride)
            return
        index = [slice(span.start, span.stop) for span in box[1:]]
        at_once = _CHUNK // stride
        for row, part in zip(rows[::at_once], values.split(at_once), strict=False):
            flat = self._flat(origin + row * stride, len(part) * stride)
            part.copy_(flat.view(-1, *inner)[:, *index])

    def _flat(self, start: int, count: int) -> Tensor:
        """Return `count` elements of the flattened tensor, from `start`."""
        numbers = range(start // _CHUNK, (start + count - 1) // _CHUNK + 1)
        chunks = torch.cat([_chunk(self, number) for number in numbers])
        return chunks[start % _CHUNK :][:count]


@lru_cache(maxsize=1)  # Most runs of rows begin in the chunk where the last one ended.
def _chunk(tensor: RandomTensor, number: int) -> Tensor:
    """Draw one chunk with NumPy. torch's normal numbers vary by device and instruction set."""
    distribution = tensor.distribution
    size = min(_CHUNK, math.prod(tensor.shape) - number * _CHUNK)
    if distribution.kind == "constant":
        values = torch.full([size], distribution.shift, dtype=torch.float32)
    else:
        stream = np.random.default_rng([tensor.key, number])
        draw = stream.standard_normal if distribution.kind == "normal" else stream.random
        values = torch.from_numpy(draw(size, np.float32) * distribution.scale + distribution.shift)
    for method, arguments in distribution.steps:
        getattr(values, method)(*arguments)
    return values
