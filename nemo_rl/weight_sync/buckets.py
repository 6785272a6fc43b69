"""A stream of named tensors, cut into flat buffers of bounded size."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

_ALIGNMENT = 256

NamedTensors = Iterable[tuple[str, Tensor]]


@dataclass(frozen=True)
class TensorMeta:
    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    start: int

    @property
    def end(self) -> int:
        return self.start + math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class Bucket:
    entries: list[TensorMeta]
    data: Tensor
    """[bytes]"""

    def tensors(self) -> list[tuple[str, Tensor]]:
        """Views of `data`."""
        return [
            (entry.name, self.data[entry.start : entry.end].view(entry.dtype).view(entry.shape))
            for entry in self.entries
        ]


def in_buckets(stream: NamedTensors, limit: int) -> Iterator[Bucket]:
    """No bucket passes `limit` bytes, except to hold one tensor that does."""
    entries: list[TensorMeta] = []
    tensors: list[Tensor] = []
    for name, tensor in stream:
        start = math.ceil(entries[-1].end / _ALIGNMENT) * _ALIGNMENT if entries else 0
        if entries and start + tensor.nbytes > limit:
            yield _drained(entries, tensors)
            entries, start = [], 0
        entries.append(TensorMeta(name, tensor.dtype, tuple(tensor.shape), start))
        tensors.append(tensor)
    if entries:
        yield _drained(entries, tensors)


def _drained(entries: list[TensorMeta], tensors: list[Tensor]) -> Bucket:
    bucket = Bucket(entries, tensors[0].new_empty(entries[-1].end, dtype=torch.uint8))
    torch._foreach_copy_([view for _, view in bucket.tensors()], tensors)
    tensors.clear()
    return bucket
