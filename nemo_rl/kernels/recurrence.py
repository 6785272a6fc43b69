"""What the recurrent kernels share: the bounds of documents, and the form of a recurrence."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple, Protocol

import torch
from torch import Tensor


@dataclass(frozen=True)
class Documents:
    """The runs of a slice of tokens, between which no state may pass."""

    lengths: list[int]
    earlier: int
    """How many tokens the first document has in earlier slices."""
    bounds: Tensor
    host_bounds: Tensor

    @classmethod
    def of(cls, lengths: list[int], device: torch.device, earlier: int = 0) -> "Documents":
        bounds = torch.tensor([0, *accumulate(lengths)])
        return cls(lengths, earlier, bounds.to(device, non_blocking=True), bounds)

    def numbers(self) -> Tensor:
        """[tokens] The document of each token, counted from 0."""
        return torch.repeat_interleave(self.bounds.diff(), output_size=sum(self.lengths))


class Carry(NamedTuple):
    """What a run of tokens does with the state that it starts from."""

    transition: Tensor
    """[heads, key_dim, key_dim], or [heads, 1, 1] for a plain decay."""
    effect: Callable[[Tensor], Tensor]
    """From that state to its share of the run's outputs."""


class Recurrence(Protocol):
    """A slice's inputs to a recurrence that is linear in its state [heads, key_dim, value_dim].

    Outputs are [tokens, heads, value_dim]. States are float32.
    """

    def scan(self, documents: Documents) -> Tensor:
        """The outputs, with each document starting from a zero state."""

    def scan_to_state(self, documents: Documents) -> tuple[Tensor, Tensor]:
        """Those, and the state after the last token."""

    def carry(self, tokens: int) -> Carry:
        """For the first `tokens`, which are of one document."""
