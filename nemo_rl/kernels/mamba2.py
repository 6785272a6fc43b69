"""This module computes the scan of Mamba2.

Each head has a state S [key_dim, value_dim]. For each token:

    S = exp(log_decay) * S + step * outer(key, value)
    output = query @ S

In the paper's terms, the query is C, the key is B, the value is x, the step is dt, and log_decay is
dt * A. The heads that share a key head are called a group.
"""

from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_rl.kernels.recurrence import Carry, Documents, Recurrence, decays_in_chunk, reference_scan
from nemo_rl.kernels.selection import has_fast_kernels


@dataclass(frozen=True)
class Mamba2Scan(Recurrence):
    """This holds the inputs of the Mamba2 scan."""

    step: Tensor
    """[tokens, heads] This is the strength with which a token writes to the state, in float32."""
    only_decays: ClassVar[bool] = True

    def carries(self, documents: Documents) -> list[Carry]:
        queries = self.query[: sum(documents.lengths)].split(documents.lengths)
        decays = self._decay_from_start(documents).split(documents.lengths)
        return [
            Carry(from_start[-1, :, None, None], partial(_read, query, from_start))
            for query, from_start in zip(queries, decays, strict=True)
        ]

    def _decay_from_start(self, documents: Documents) -> Tensor:
        """Return how much of its document's starting state each token has left: [tokens, heads]."""
        # The sums are in float64, since long sums are subtracted from each other.
        sums = F.pad(self.log_decay[: sum(documents.lengths)].T.double().cumsum(1), (1, 0))
        at_start = sums.index_select(1, documents.bounds[documents.numbers()])
        return (sums[:, 1:] - at_start).float().exp().T

    def _scan(
        self, documents: Documents, initial_states: Tensor | None, with_final_states: bool
    ) -> tuple[Tensor, Tensor]:
        inputs = (self.query, self.key, self.value, self.log_decay, self.step)
        if not has_fast_kernels(self.value.device, self.value.dtype):
            return reference_scan(_chunk, inputs, documents, initial_states)
        from nemo_rl.kernels import mamba2_chunked  # Only Linux has Triton.

        return mamba2_chunked.scan(inputs, documents, initial_states, with_final_states)


def _read(query: Tensor, from_start: Tensor, state: Tensor) -> Tensor:
    """Return what a starting `state` adds to the outputs of tokens that have `from_start` of it."""
    by_group = state.to(query.dtype).unflatten(0, (query.shape[1], -1))
    return torch.einsum("tgk,ghkv->tghv", query, by_group).flatten(1, 2) * from_start[..., None]


def _chunk(
    state: Tensor, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, step: Tensor
) -> tuple[Tensor, Tensor]:
    from_start, between = decays_in_chunk(log_decay)
    written = step * value
    output = from_start * (query @ state) + ((query @ key.mT) * between) @ written
    return output, from_start[:, -1:] * state + (key * between[:, -1:].mT).mT @ written
