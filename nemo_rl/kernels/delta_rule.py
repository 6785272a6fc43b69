"""This module computes the gated delta rule, which is the recurrence of Gated DeltaNet.

Each head has a state S [key_dim, value_dim]. For each token:

    S = exp(log_decay) * S
    S = S + outer(key, beta * (value - key @ S))
    output = query @ S

Queries and keys are first normalized to unit length, and queries are scaled by key_dim ** -0.5.
"""

import os
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, Literal

import torch
from torch import Tensor

from nemo_rl.kernels import cudnn_delta_rule
from nemo_rl.kernels.fla_tuning import shorten_tuning
from nemo_rl.kernels.recurrence import Carry, Documents, Recurrence, decays_in_chunk, reference_scan
from nemo_rl.kernels.selection import has_fast_kernels

Library = Literal["fla", "cudnn"]


@dataclass(frozen=True)
class DeltaRule(Recurrence):
    """This holds the inputs of the gated delta rule."""

    beta: Tensor
    """[tokens, heads] This is the strength with which a token writes to the state."""
    library: Library = "fla"
    """This library's kernel runs, wherever the fast kernels do."""
    only_decays: ClassVar[bool] = False

    def carries(self, documents: Documents) -> list[Carry]:
        """Return the `Carry` of each of `documents`, which may cover only the first tokens.

        This runs the scan with the identity matrix as the starting state, and with `value` set to
        zero. The final state is then `Carry.transition`. Each token's output is a vector [key_dim]
        for each head, and that vector @ a real starting state is what the state adds to the token's
        real output.
        """
        tokens, heads, key_dim = sum(documents.lengths), self.value.shape[1], self.key.shape[-1]
        zero_values = self.value.new_zeros(tokens, heads, key_dim)
        query, key = self.query[:tokens], self.key[:tokens]
        log_decay, beta = self.log_decay[:tokens], self.beta[:tokens]
        identity = torch.eye(key_dim, device=key.device).repeat(len(documents.lengths), heads, 1, 1)
        rule = DeltaRule(query, key, zero_values, log_decay, beta, self.library)
        reads, transitions = rule._scan(documents, identity, with_final_states=True)
        return [
            Carry(transition, partial(_read, own))
            for transition, own in zip(transitions, reads.split(documents.lengths), strict=True)
        ]

    def _scan(
        self, documents: Documents, initial_states: Tensor | None, with_final_states: bool
    ) -> tuple[Tensor, Tensor]:
        fast = cudnn_delta_rule.scan if self.library == "cudnn" else _fla
        scan = fast if has_fast_kernels(self.value.device, self.value.dtype) else _reference
        inputs = (self.query, self.key, self.value, self.log_decay, self.beta)
        return scan(inputs, documents, initial_states, with_final_states)


def _read(reads: Tensor, state: Tensor) -> Tensor:
    return torch.einsum("thk,hkv->thv", reads, state.to(reads.dtype))


def _fla(
    inputs: tuple[Tensor, ...],
    documents: Documents,
    initial_states: Tensor | None,
    with_final_states: bool,
) -> tuple[Tensor, Tensor]:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    # On Hopper, fla 0.6.2 would build a backward kernel with TileLang, nvcc and a C++ compiler. Its
    # Triton kernel needs none of those, and has been right since Triton 3.7.1.
    os.environ.setdefault("FLA_TILELANG", "0")
    shorten_tuning()
    output, states = chunk_gated_delta_rule(
        *(tensor[None] for tensor in inputs),
        initial_state=initial_states,
        output_final_state=with_final_states,
        use_qk_l2norm_in_kernel=True,
        cu_seqlens=documents.bounds,
        cu_seqlens_cpu=documents.host_bounds,
    )
    return output.squeeze(0), states


def _reference(
    inputs: tuple[Tensor, ...],
    documents: Documents,
    initial_states: Tensor | None,
    with_final_states: bool,
) -> tuple[Tensor, Tensor]:
    query, key = (_l2_normalize(vectors.float()) for vectors in inputs[:2])
    normalized = query * key.shape[-1] ** -0.5, key, *inputs[2:]
    return reference_scan(_chunk, normalized, documents, initial_states)


def _l2_normalize(vectors: Tensor) -> Tensor:
    return vectors * (vectors.square().sum(-1, keepdim=True) + 1e-6).rsqrt()


def _chunk(
    state: Tensor, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    """What a token writes depends on earlier writes, so the writes solve a triangular system."""
    from_start, between = decays_in_chunk(log_decay)
    written = torch.linalg.solve_triangular(
        beta * (key @ key.mT) * between,
        beta * (value - from_start * (key @ state)),
        upper=False,
        unitriangular=True,
    )
    output = from_start * (query @ state) + ((query @ key.mT) * between) @ written
    return output, from_start[:, -1:] * state + (key * between[:, -1:].mT).mT @ written
