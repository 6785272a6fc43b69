"""This module packs a stream of named tensors into flat buffers of bounded size."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

_ALIGNMENT = 256

NamedTensors = Iterable[tuple[str, Tensor]]


@dataclass(frozen=True)
class TensorMeta:
    """This describes one tensor in a bucket. `start` and `end` are offsets in bytes."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    start: int

    @property
    def end(self) -> int:
        return self.start + math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class Bucket:
    """A bucket holds one or more tensors in one buffer, so that one transfer moves them all."""

    entries: list[TensorMeta]
    data: Tensor
    """[bytes] This is the buffer, as uint8."""

    def tensors(self) -> list[tuple[str, Tensor]]:
        """Return each tensor with its name, as a view of `data`."""
        return [
            (entry.name, self.data[entry.start : entry.end].view(entry.dtype).view(entry.shape))
            for entry in self.entries
        ]


def in_buckets(stream: NamedTensors, limit: int) -> Iterator[Bucket]:
    """Copy the tensors of `stream`, in order, into buckets of at most `limit` bytes.

    A tensor that is larger than `limit` gets a bucket of its own. A bucket is yielded when the next
    tensor does not fit in it, or when the stream ends.
    """
    entries: list[TensorMeta] = []
    tensors: list[Tensor] = []
    for name, tensor in stream:
        start = math.ceil(entries[-1].end / _ALIGNMENT) * _ALIGNMENT if entries else 0
        if entries and start + tensor.nbytes > limit:
            yield _drain_into_bucket(entries, tensors)
            entries = []
            start = 0
        entries.append(TensorMeta(name, tensor.dtype, tuple(tensor.shape), start))
        tensors.append(tensor)
    if entries:
        yield _drain_into_bucket(entries, tensors)


def _drain_into_bucket(entries: list[TensorMeta], tensors: list[Tensor]) -> Bucket:
    """Copy `tensors` into a new bucket, and empty the list so that they can be freed."""
    bucket = Bucket(entries, tensors[0].new_empty(entries[-1].end, dtype=torch.uint8))
    torch._foreach_copy_([view for _, view in bucket.tensors()], tensors)
    tensors.clear()
    return bucket
