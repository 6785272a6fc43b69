"""This module describes the images of a sample."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from torch import Tensor


@dataclass(frozen=True)
class Image:
    """An image is a run of a sample's tokens whose embeddings come from a picture.

    At least one more token follows it in the sample.
    """

    start: int
    """This is the position of its first token in the sample."""
    grid: tuple[int, int]
    """This is its height and width, in tokens."""
    digest: bytes
    """This is a hash of the image file's bytes, so equal digests mean equal pictures."""
    pixels: Callable[[], Tensor] = field(compare=False, repr=False)
    """This builds the vision tower's input. It is large, so a rank builds it only when needed."""

    @property
    def size(self) -> int:
        return self.grid[0] * self.grid[1]

    @property
    def stop(self) -> int:
        return self.start + self.size


Images = Sequence[Sequence[Image]]
"""This lists the images of each sample, in order."""
