"""A bucket holds several named tensors in one flat buffer, so that one transfer moves them all."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

ALIGNMENT = 256
"""Each tensor in a buffer starts at a multiple of this many bytes."""

NamedTensors = Iterable[tuple[str, Tensor]]
Section = Literal["mtp", "frozen", "trained", "adapters"]
"""A sync sends its sections in this order. It leaves out "frozen" if the engines still have it."""


def aligned(size: int) -> int:
    """Round `size` up to a multiple of `ALIGNMENT`."""
    return -(-size // ALIGNMENT) * ALIGNMENT


class TensorMeta(NamedTuple):
    """This describes one tensor in a buffer. `start` and `end` are offsets in bytes."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    start: int

    @property
    def end(self) -> int:
        return self.start + math.prod(self.shape) * self.dtype.itemsize

    def view(self, buffer: Tensor) -> Tensor:
        """Return this tensor as a view of `buffer`, which is uint8."""
        return buffer[self.start : self.end].view(self.dtype).view(self.shape)


@dataclass
class Bucket:
    """A bucket holds whole tensors of one section, under the names that an engine reads."""

    section: Section
    entries: list[TensorMeta]
    data: Tensor
    """[bytes] This is the buffer, as uint8."""

    def tensors(self) -> list[tuple[str, Tensor]]:
        """Return each tensor with its name, as a view of `data`."""
        return [(entry.name, entry.view(self.data)) for entry in self.entries]

    def release(self) -> None:
        """Let go of the buffer, even if a loop variable somewhere still refers to this bucket."""
        del self.data
