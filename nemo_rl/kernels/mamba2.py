"""This module computes the scan of Mamba2 as matmuls over chunks of tokens.

Each head has a state S [key_dim, value_dim]. For each token:

    S = exp(log_decay) * S + outer(key, value)
    output = query @ S

In the paper's terms, the query is C, the key is B, the value is dt * x, and log_decay is dt * A. A
GPU runs the same function as a CPU, and compiles it if the values are bfloat16.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import ClassVar, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from nemo_rl.kernels.recurrence import Carry, Documents
from nemo_rl.kernels.selection import compile_on_cuda, has_fast_kernels

T = TypeVar("T")

_CHUNK = 128
# The scan takes a span of this many chunks at a time, because the cost of passing states between
# chunks grows with the square of their number.
_CHUNKS_AT_ONCE = 64


@dataclass(frozen=True)
class Mamba2Scan:
    """This `Recurrence` holds the inputs of the Mamba2 scan for consecutive tokens."""

    query: Tensor
    """[tokens, groups, key_dim]"""
    key: Tensor
    """[tokens, groups, key_dim]"""
    value: Tensor
    """[tokens, heads, value_dim] Neighboring heads form a group, which shares a query and a key."""
    log_decay: Tensor
    """[tokens, heads] This is the logarithm of the state's decay, in float32."""
    only_decays: ClassVar[bool] = True

    def scan(self, documents: Documents) -> Tensor:
        return self._scan(documents)[0]

    def scan_from(self, documents: Documents, states: Sequence[Tensor]) -> Tensor:
        # Neighbors that start from the same state read it in one matmul.
        starts, lengths = [], []
        by_document = zip(states, documents.lengths, strict=True)
        for _, neighbors in groupby(by_document, key=lambda pair: id(pair[0])):
            same_states, own_lengths = zip(*neighbors, strict=True)
            starts.append(same_states[0])
            lengths.append(sum(own_lengths))

        def effects(query: Tensor, from_start: Tensor, *starts: Tensor) -> Tensor:
            reads = map(_read, query.split(lengths), from_start.split(lengths), starts)
            return torch.cat([read.to(query.dtype) for read in reads])

        added = _unsaved(effects, self.query, self._decay_from_start(documents), *starts)
        return self.scan(documents) + added

    def scan_to_states(
        self, documents: Documents, wanted: Sequence[int]
    ) -> tuple[Tensor, list[Tensor]]:
        output, last_state = self._scan(documents)
        last = len(documents.lengths) - 1
        earlier = [index for index in wanted if index != last]

        def final_states(key: Tensor, value: Tensor, to_end: Tensor) -> list[Tensor]:
            keys = key.split(documents.lengths)
            decayed = (value * to_end[..., None]).to(value.dtype).unflatten(1, (key.shape[1], -1))
            values = decayed.split(documents.lengths)
            written = (torch.einsum("tgk,tghv->ghkv", keys[it], values[it]) for it in earlier)
            return [state.flatten(0, 1).float() for state in written]

        states = []
        if earlier:  # The scan gives only its last state.
            sums = self._decay_sums(documents)
            at_end = sums.index_select(1, documents.bounds[documents.numbers() + 1])
            to_end = (at_end - sums[:, 1:]).float().exp().T
            states = _unsaved(final_states, self.key, self.value, to_end)
        return output, [*states, last_state] if last in wanted else states

    def carries(self, documents: Documents) -> list[Carry]:
        queries = self.query[: sum(documents.lengths)].split(documents.lengths)
        decays = self._decay_from_start(documents).split(documents.lengths)
        return [
            Carry(from_start[-1, :, None, None], partial(_read, query, from_start))
            for query, from_start in zip(queries, decays, strict=True)
        ]

    def _decay_from_start(self, documents: Documents) -> Tensor:
        """Return how much of its document's starting state each token has left: [tokens, heads]."""
        sums = self._decay_sums(documents)
        at_start = sums.index_select(1, documents.bounds[documents.numbers()])
        return (sums[:, 1:] - at_start).float().exp().T

    def _decay_sums(self, documents: Documents) -> Tensor:
        """Return the sums [heads, tokens + 1] of `log_decay` before each position.

        They are in float64, since long sums are subtracted from each other.
        """
        return F.pad(self.log_decay[: sum(documents.lengths)].T.double().cumsum(1), (1, 0))

    def _scan(self, documents: Documents) -> tuple[Tensor, Tensor]:
        """Return the outputs of `scan`, and the state after the last token."""
        tokens, heads, value_dim = self.value.shape
        # Padding neither writes nor decays, and belongs to the last document.
        padding = -tokens % _CHUNK
        document = F.pad(documents.numbers(), (0, padding), value=len(documents.lengths) - 1)
        document_before = F.pad(document[_CHUNK - 1 : -1 : _CHUNK], (1, 0))
        inputs = (self.query, self.key, self.value, self.log_decay)
        padded = [F.pad(tensor, (0, 0) * (tensor.ndim - 1) + (0, padding)) for tensor in inputs]
        chunked = [tensor.unflatten(0, (-1, _CHUNK)) for tensor in (*padded, document)]

        scan = (
            _compiled_scan
            if has_fast_kernels(self.value.device, self.value.dtype)
            else _scan_chunks
        )
        state = self.log_decay.new_zeros(heads, self.key.shape[-1], value_dim)
        # The first state needs a gradient if later ones do, so that one compilation serves all.
        state.requires_grad_(self.log_decay.requires_grad)
        outputs = []
        spans = (tensor.split(_CHUNKS_AT_ONCE) for tensor in (*chunked, document_before))
        for span in zip(*spans, strict=True):
            output, state = scan(state, *span)
            outputs.append(output)
        return torch.cat(outputs).flatten(0, 1)[:tokens], state


def _unsaved(function: Callable[..., T], *inputs: Tensor) -> T:
    """Call a cheap `function` with large intermediates, and repeat it in the backward pass."""
    result: T = checkpoint(function, *inputs, use_reentrant=False, preserve_rng_state=False)
    return result


def _read(query: Tensor, from_start: Tensor, state: Tensor) -> Tensor:
    """Return what a starting `state` adds to the outputs of tokens that have `from_start` of it."""
    by_group = state.to(query.dtype).unflatten(0, (query.shape[1], -1))
    return torch.einsum("tgk,ghkv->tghv", query, by_group).flatten(1, 2) * from_start[..., None]


def _scan_chunks(
    state: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    document: Tensor,
    document_before: Tensor,
) -> tuple[Tensor, Tensor]:
    """Scan one span of chunks from `state`, and return its outputs and its final state.

    The inputs are [chunks, tokens, ...], and `document` numbers each token's document.
    `document_before` [chunks] is the document of the token just before each chunk.

    The einsum subscripts are: chunk c, tokens t and s, group g, head of the group h, key k, value
    v, and chunk edges e and d. An edge is a point where a chunk starts or ends, so n chunks have n
    + 1 edges.
    """
    dtype = value.dtype
    groups = key.shape[2]
    last_document = document[:, -1]
    value = value.unflatten(2, (groups, -1))
    cumulative = log_decay.cumsum(1).unflatten(2, (groups, -1))

    # 1. Each token reads what its own chunk has written so far in the same document.
    by_head = cumulative.permute(0, 2, 3, 1)
    same = (document[:, :, None] == document[:, None]).tril()[:, None, None]
    between = _exp_where(same, by_head[..., None] - by_head[..., None, :])
    scores = torch.einsum("ctgk,csgk->cgts", query, key)[:, :, None] * between
    within = torch.einsum("cghts,csghv->ctghv", scores.to(dtype), value)

    # 2. Each chunk produces a state. The state at an edge between chunks is the decayed sum of
    # the starting state and of all that its document has produced before that edge.
    to_end = _exp_where(
        (document == last_document[:, None])[..., None, None], cumulative[:, -1:] - cumulative
    )
    produced = torch.einsum("csgk,csghv->cghkv", key, (value * to_end[..., None]).to(dtype))
    summands = torch.cat([state[None], produced.flatten(1, 2).float()])
    at_edges = F.pad(cumulative[:, -1].flatten(1).double().cumsum(0), (0, 0, 1, 0)).T
    edge_document = torch.cat([document_before[:1], last_document])
    linked = (edge_document[:, None] == edge_document).tril()
    passed = _exp_where(linked, (at_edges[:, :, None] - at_edges[:, None]).float())
    states = torch.einsum("hed,dhkv->ehkv", passed, summands)

    # 3. Each token reads the state at its chunk's start, if that belongs to its document.
    starts = states[:-1].to(dtype).unflatten(1, (groups, -1))
    from_start = _exp_where((document == document_before[:, None])[..., None, None], cumulative)
    carried = torch.einsum("ctgk,cghkv->ctghv", query, starts) * from_start[..., None]
    return (within + carried).to(dtype).flatten(2, 3), states[-1].contiguous()


_compiled_scan = compile_on_cuda(_scan_chunks)


def _exp_where(mask: Tensor, exponent: Tensor) -> Tensor:
    """Return exp(exponent) where `mask` is true, and 0 elsewhere.

    The mask is applied first, because the masked exponents would overflow.
    """
    return exponent.masked_fill(~mask, -torch.inf).exp()
