"""This module defines the interface that the Gated DeltaNet and Mamba2 kernels share.

A "document" is a run of tokens that a kernel treats as one sequence.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, ClassVar, NamedTuple, Protocol

import torch
from torch import Tensor


@dataclass(frozen=True)
class Documents:
    """These documents lie end to end. No state may pass from one to the next."""

    lengths: list[int]
    """Each document has this many tokens."""
    bounds: Tensor
    """[documents + 1] These are the cumulative lengths (`cu_seqlens`), on the device."""
    host_bounds: Tensor
    """[documents + 1] This is a copy of `bounds` on the CPU."""

    @classmethod
    def of(cls, lengths: list[int], device: torch.device) -> "Documents":
        bounds = torch.tensor([0, *accumulate(lengths)])
        return cls(lengths, bounds.to(device, non_blocking=True), bounds)

    def numbers(self) -> Tensor:
        """Return the index of each token's document, as [tokens]."""
        return torch.repeat_interleave(self.bounds.diff(), output_size=sum(self.lengths))


class Carry(NamedTuple):
    """A carry says what a starting state adds to the results of a scan that began from zeros.

    Those results are the tokens' outputs and the final state. So a document can be scanned before
    its starting state is known.
    """

    transition: Tensor
    """This multiplies the starting state to give its contribution to the final state.

    It is [heads, key_dim, key_dim], or [heads, 1, 1] if the state only decays.
    """
    effect: Callable[[Tensor], Tensor]
    """This maps the starting state to its contribution to the tokens' outputs."""


class Recurrence(Protocol):
    """This dataclass holds some tokens' inputs to a recurrence that is linear in its state.

    A state is [heads, key_dim, value_dim], in float32. Outputs are [tokens, heads, value_dim].
    """

    __dataclass_fields__: ClassVar[dict[str, Any]]
    only_decays: ClassVar[bool]
    """It is true if a `Carry.transition` is one number for each head."""

    def scan(self, documents: Documents) -> Tensor:
        """Return the outputs, with each document starting from a zero state."""

    def scan_from(self, documents: Documents, states: Sequence[Tensor]) -> Tensor:
        """Return the outputs, with each document starting from its entry of `states`."""

    def scan_to_states(
        self, documents: Documents, wanted: Sequence[int]
    ) -> tuple[Tensor, list[Tensor]]:
        """Return the outputs of `scan`, and the final states of the `wanted` documents.

        Their indices must be in rising order.
        """

    def carries(self, documents: Documents) -> list[Carry]:
        """Return the `Carry` of each of `documents`, which may cover only the first tokens."""


def divided(
    recurrence: Recurrence, divide: Callable[[Tensor], Sequence[Tensor]]
) -> list[Recurrence]:
    """Return one recurrence for each of the parts into which `divide` cuts an input's tokens."""
    inputs = {name: it for name, it in vars(recurrence).items() if isinstance(it, Tensor)}
    return [
        replace(recurrence, **dict(zip(inputs, parts, strict=True)))
        for parts in zip(*map(divide, inputs.values()), strict=True)
    ]
