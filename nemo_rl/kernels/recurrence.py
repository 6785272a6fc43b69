"""This module defines the interface that the Gated DeltaNet and Mamba2 kernels share.

A "slice" is the part of a packed row that one context-parallel rank holds. A "document" is one
independent sequence in that row.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple, Protocol

import torch
from torch import Tensor


@dataclass(frozen=True)
class Documents:
    """These are the documents in a slice of tokens. No state may pass from one to the next."""

    lengths: list[int]
    """Each document has this many tokens within the slice."""
    earlier: int
    """The first document has this many more tokens in earlier slices, or 0 if it starts here."""
    bounds: Tensor
    """[documents + 1] These are the cumulative lengths (`cu_seqlens`), on the device."""
    host_bounds: Tensor
    """[documents + 1] This is a copy of `bounds` on the CPU."""

    @classmethod
    def of(cls, lengths: list[int], device: torch.device, earlier: int = 0) -> "Documents":
        bounds = torch.tensor([0, *accumulate(lengths)])
        return cls(lengths, earlier, bounds.to(device, non_blocking=True), bounds)

    def numbers(self) -> Tensor:
        """Return the index of each token's document, as [tokens]."""
        return torch.repeat_interleave(self.bounds.diff(), output_size=sum(self.lengths))


class Carry(NamedTuple):
    """A carry says what a starting state adds to the results of a scan that began from zeros.

    Those results are the tokens' outputs and the final state. With context parallelism, each rank
    scans its slice from zeros, and uses a carry to add the effect of the earlier slices afterward.
    """

    transition: Tensor
    """This multiplies the starting state to give its contribution to the final state.

    It is [heads, key_dim, key_dim], or [heads, 1, 1] if the state only decays.
    """
    effect: Callable[[Tensor], Tensor]
    """This maps the starting state to its contribution to the tokens' outputs."""


class Recurrence(Protocol):
    """This holds one slice's inputs to a recurrence that is linear in its state.

    A state is [heads, key_dim, value_dim], in float32. Outputs are [tokens, heads, value_dim].
    """

    def scan(self, documents: Documents) -> Tensor:
        """Return the outputs, with each document starting from a zero state."""

    def scan_to_state(self, documents: Documents) -> tuple[Tensor, Tensor]:
        """Return the outputs of `scan`, and the state after the last token."""

    def carry(self, tokens: int) -> Carry:
        """Return the `Carry` of the first `tokens` tokens, which must lie in one document."""
