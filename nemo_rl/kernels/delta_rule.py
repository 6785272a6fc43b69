"""The gated delta rule of Gated DeltaNet.

For each token: S *= exp(decay); S += key (write * (value - key S)); output = query S. Queries and
keys are first given unit length, and queries are scaled by key_dim ** -0.5.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from nemo_rl.kernels.recurrence import Carry, Documents
from nemo_rl.kernels.selection import has_fast_kernels

_CHUNK = 64


@dataclass(frozen=True)
class DeltaRule:
    query: Tensor
    """[tokens, key_heads, key_dim]"""
    key: Tensor
    value: Tensor
    """[tokens, heads, value_dim] Neighbouring heads share a key head."""
    decay: Tensor
    """[tokens, heads] A logarithm, in float32."""
    write: Tensor
    """[tokens, heads]"""

    def scan(self, documents: Documents) -> Tensor:
        return self._scan(documents, None)[0]

    def scan_to_state(self, documents: Documents) -> tuple[Tensor, Tensor]:
        heads, value_dim = self.value.shape[1:]
        shape = (len(documents.lengths), heads, self.key.shape[-1], value_dim)
        output, states = self._scan(documents, self.decay.new_zeros(shape))
        return output, states[-1]

    def carry(self, tokens: int) -> Carry:
        """With no values to write, a scan from the identity leaves the transition as its state."""
        heads, key_dim = self.value.shape[1], self.key.shape[-1]
        nothing = self.value.new_zeros(tokens, heads, key_dim)
        query, key, decay, write = (it[:tokens] for it in (self.query, self.key, *self._gates))
        identity = torch.eye(key_dim, device=key.device).repeat(1, heads, 1, 1)
        reads, transitions = DeltaRule(query, key, nothing, decay, write)._scan(
            Documents.of([tokens], key.device), identity
        )
        return Carry(
            transitions[0], lambda state: torch.einsum("thk,hkv->thv", reads, state.to(reads.dtype))
        )

    @property
    def _gates(self) -> tuple[Tensor, Tensor]:
        return self.decay, self.write

    def _scan(self, documents: Documents, starts: Tensor | None) -> tuple[Tensor, Tensor]:
        """Given each document's starting state, each one's final state comes second."""
        scan = _fla if has_fast_kernels(self.value.device, self.value.dtype) else _reference
        return scan((self.query, self.key, self.value, *self._gates), documents, starts)


def _fla(
    inputs: tuple[Tensor, ...], documents: Documents, starts: Tensor | None
) -> tuple[Tensor, Tensor]:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    output, states = chunk_gated_delta_rule(
        *(it[None] for it in inputs),
        initial_state=starts,
        output_final_state=starts is not None,
        use_qk_l2norm_in_kernel=True,
        cu_seqlens=documents.bounds,
        cu_seqlens_cpu=documents.host_bounds,
    )
    return output.squeeze(0), states


def _reference(
    inputs: tuple[Tensor, ...], documents: Documents, starts: Tensor | None
) -> tuple[Tensor, Tensor]:
    query, key, value, decay, write = (it.float().transpose(0, 1) for it in inputs)
    heads, key_dim = len(value), key.shape[-1]
    query, key = (
        (it * (it.square().sum(-1, keepdim=True) + 1e-6).rsqrt()).repeat_interleave(
            heads // len(it), dim=0
        )
        for it in (query, key)
    )
    by_head = (query * key_dim**-0.5, key, value, decay[..., None], write[..., None])
    outputs, states = [], []
    by_document = zip(*(it.split(documents.lengths, 1) for it in by_head), strict=True)
    for number, document in enumerate(by_document):
        state = key.new_zeros(heads, key_dim, value.shape[-1]) if starts is None else starts[number]
        for chunk in zip(*(it.split(_CHUNK, 1) for it in document), strict=True):
            output, state = _chunk(state, *chunk)
            outputs.append(output)
        states.append(state)
    return torch.cat(outputs, 1).transpose(0, 1).to(inputs[2].dtype), torch.stack(states)


def _chunk(
    state: Tensor, query: Tensor, key: Tensor, value: Tensor, decay: Tensor, write: Tensor
) -> tuple[Tensor, Tensor]:
    """[heads, tokens, ...] What each token writes depends on those before: a triangular system."""
    total = decay.cumsum(1)
    from_start, between = total.exp(), (total - total.mT).tril().exp().tril()
    written = torch.linalg.solve_triangular(
        write * (key @ key.mT) * between,
        write * (value - from_start * (key @ state)),
        upper=False,
        unitriangular=True,
    )
    output = from_start * (query @ state) + ((query @ key.mT) * between) @ written
    return output, from_start[:, -1:] * state + (key * between[:, -1:].mT).mT @ written
