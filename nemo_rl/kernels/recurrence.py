"""This module defines the interface that the Gated DeltaNet and Mamba2 kernels share.

A "document" is a run of tokens that a kernel treats as one sequence.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

CHUNK = 64
"""A scan takes this many tokens at a time."""


class Chunks(NamedTuple):
    """These cut each document into runs of `CHUNK` tokens, of which the last may be shorter."""

    spans: Tensor
    """[chunks, 3] A row has a chunk's first token, and where its document starts and stops."""
    first: Tensor
    """[documents] This is the index of each document's first chunk."""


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

    @cached_property
    def chunks(self) -> Chunks:
        spans: list[tuple[int, int, int]] = []
        first = []
        for start, stop in pairwise(self.host_bounds.tolist()):
            first.append(len(spans))
            spans += [(token, start, stop) for token in range(start, stop, CHUNK)]
        tables = (torch.tensor(table, device="cpu") for table in (spans, first))
        return Chunks(*(table.to(self.bounds.device, non_blocking=True) for table in tables))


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


@dataclass(frozen=True)
class Recurrence(ABC):
    """This holds consecutive tokens' inputs to a recurrence that is linear in its state.

    A state is [heads, key_dim, value_dim], in float32. Outputs are [tokens, heads, value_dim].
    """

    query: Tensor
    """[tokens, key_heads, key_dim]"""
    key: Tensor
    """[tokens, key_heads, key_dim]"""
    value: Tensor
    """[tokens, heads, value_dim] Neighboring heads share a key head."""
    log_decay: Tensor
    """[tokens, heads] This is the logarithm of the state's decay, in float32."""
    only_decays: ClassVar[bool]
    """It is true if a `Carry.transition` is one number for each head."""

    def scan(self, documents: Documents) -> Tensor:
        """Return the outputs, with each document starting from a zero state."""
        return self._scan(documents, None, with_final_states=False)[0]

    def scan_from(self, documents: Documents, states: Sequence[Tensor]) -> Tensor:
        """Return the outputs, with each document starting from its entry of `states`."""
        return self._scan(documents, torch.stack([*states]), with_final_states=False)[0]

    def scan_to_states(
        self, documents: Documents, wanted: Sequence[int]
    ) -> tuple[Tensor, list[Tensor]]:
        """Return the outputs of `scan`, and the final states of the `wanted` documents."""
        output, states = self._scan(documents, None, with_final_states=True)
        by_document = states.unbind()
        return output, [by_document[index] for index in wanted]

    @abstractmethod
    def carries(self, documents: Documents) -> list[Carry]:
        """Return the `Carry` of each of `documents`, which may cover only the first tokens."""

    @abstractmethod
    def _scan(
        self, documents: Documents, initial_states: Tensor | None, with_final_states: bool
    ) -> tuple[Tensor, Tensor]:
        """Return the outputs, and each document's final state.

        States are [documents, heads, key_dim, value_dim]. If `initial_states` is None, every
        document starts from zeros. Without `with_final_states`, the fast kernels omit the final
        states.
        """


def reference_scan(
    scan_chunk: Callable[..., tuple[Tensor, Tensor]],
    inputs: Sequence[Tensor],
    documents: Documents,
    initial_states: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Compute `Recurrence._scan` in plain torch and in float32, one chunk after another.

    `inputs` are the query, the key, the value, and then any gates [tokens, heads]. `scan_chunk`
    takes a state and one chunk of each input, as [heads, tokens, ...]. It returns the chunk's
    outputs and the next state.
    """
    query, key, value, *gates = (tensor.float().transpose(0, 1) for tensor in inputs)
    query, key = (it.repeat_interleave(len(value) // len(it), dim=0) for it in (query, key))
    by_head = (query, key, value, *(gate[..., None] for gate in gates))
    outputs, states = [], []
    by_document = zip(*(tensor.split(documents.lengths, 1) for tensor in by_head), strict=True)
    for number, document in enumerate(by_document):
        if initial_states is None:
            state = key.new_zeros(len(key), key.shape[-1], value.shape[-1])
        else:
            state = initial_states[number]
        for chunk in zip(*(tensor.split(CHUNK, 1) for tensor in document), strict=True):
            output, state = scan_chunk(state, *chunk)
            outputs.append(output)
        states.append(state)
    # The output is contiguous, as the fast kernels' are. Other strides would compile a block again.
    by_token = torch.cat([output.transpose(0, 1) for output in outputs]).contiguous()
    return by_token.to(inputs[2].dtype), torch.stack(states)


def decays_in_chunk(log_decay: Tensor) -> tuple[Tensor, Tensor]:
    """Return the decays `from_start` and `between` of a chunk's `log_decay` [heads, tokens, 1].

    `from_start[:, t]` is the decay from the chunk's start to token t. `between[:, t, s]` is the
    decay from token s to token t, and is 0 if s comes after t.
    """
    cumulative = log_decay.cumsum(1)
    return cumulative.exp(), (cumulative - cumulative.mT).tril().exp().tril()


def divided(
    recurrence: Recurrence, divide: Callable[[Tensor], Sequence[Tensor]]
) -> list[Recurrence]:
    """Return one recurrence for each of the parts into which `divide` cuts an input's tokens."""
    inputs = {name: it for name, it in vars(recurrence).items() if isinstance(it, Tensor)}
    return [
        replace(recurrence, **dict(zip(inputs, parts, strict=True)))
        for parts in zip(*map(divide, inputs.values()), strict=True)
    ]
