"""The scan of Mamba2, as matmuls over chunks.

For each token: S = exp(decay) S + key value; output = query S. In the paper's terms the query is C,
the key B, the value dt x, and the decay dt A. A GPU runs the same function, compiled.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_rl.kernels.recurrence import Carry, Documents
from nemo_rl.kernels.selection import compile_on_cuda, has_fast_kernels

_CHUNK = 128
_CHUNKS_AT_ONCE = 64  # Passing states between chunks costs the square of their number.


@dataclass(frozen=True)
class Mamba2Scan:
    query: Tensor
    """[tokens, groups, key_dim]"""
    key: Tensor
    value: Tensor
    """[tokens, heads, value_dim] Neighbouring heads share a group."""
    decay: Tensor
    """[tokens, heads] A logarithm, in float32."""

    def scan(self, documents: Documents) -> Tensor:
        return self.scan_to_state(documents)[0]

    def scan_to_state(self, documents: Documents) -> tuple[Tensor, Tensor]:
        tokens, heads, value_dim = self.value.shape
        # Padding neither writes nor decays, and belongs to the last document.
        padding = -tokens % _CHUNK
        numbers = F.pad(documents.numbers(), (0, padding), value=len(documents.lengths) - 1)
        before = F.pad(numbers[_CHUNK - 1 : -1 : _CHUNK], (1, 0))
        inputs = (self.query, self.key, self.value, self.decay)
        padded = [F.pad(it, (0, 0) * (it.ndim - 1) + (0, padding)) for it in inputs]
        chunked = [it.unflatten(0, (-1, _CHUNK)) for it in (*padded, numbers)]

        scan = (
            _fused_scan if has_fast_kernels(self.value.device, self.value.dtype) else _scan_chunks
        )
        state = self.decay.new_zeros(heads, self.key.shape[-1], value_dim)
        state.requires_grad_(self.decay.requires_grad)  # As later spans' do: one compilation.
        outputs = []
        for span in zip(*(it.split(_CHUNKS_AT_ONCE) for it in (*chunked, before)), strict=True):
            output, state = scan(state, *span)
            outputs.append(output)
        return torch.cat(outputs).flatten(0, 1)[:tokens], state

    def carry(self, tokens: int) -> Carry:
        query, from_start = self.query[:tokens], self.decay[:tokens].cumsum(0).exp()

        def effect(state: Tensor) -> Tensor:
            by_group = state.to(query.dtype).unflatten(0, (query.shape[1], -1))
            reads = torch.einsum("tgk,ghkv->tghv", query, by_group).flatten(1, 2)
            return reads * from_start[..., None]

        return Carry(from_start[-1, :, None, None], effect)


def _scan_chunks(
    state: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    decay: Tensor,
    document: Tensor,
    before: Tensor,
) -> tuple[Tensor, Tensor]:
    """Inputs are [chunks, tokens, ...]. `before` [chunks] is the document that precedes each.

    In the subscripts: chunk c, tokens t and s, group g, head of the group h, key k and value v.
    """
    dtype, groups, last = value.dtype, key.shape[2], document[:, -1]
    value = value.unflatten(2, (groups, -1))
    total = decay.cumsum(1).unflatten(2, (groups, -1))

    by_head = total.permute(0, 2, 3, 1)
    same = (document[:, :, None] == document[:, None]).tril()[:, None, None]
    between = _exp_where(same, by_head[..., None] - by_head[..., None, :])
    scores = torch.einsum("ctgk,csgk->cgts", query, key)[:, :, None] * between
    within = torch.einsum("cghts,csghv->ctghv", scores.to(dtype), value)

    to_end = _exp_where((document == last[:, None])[..., None, None], total[:, -1:] - total)
    produced = torch.einsum("csgk,csghv->cghkv", key, (value * to_end[..., None]).to(dtype))
    # The state at each edge between chunks is a decayed sum of what was produced up to it.
    sources = torch.cat([state[None], produced.flatten(1, 2).float()])
    at_edges = F.pad(total[:, -1].flatten(1).double().cumsum(0), (0, 0, 1, 0)).T
    owners = torch.cat([before[:1], last])
    linked = (owners[:, None] == owners).tril()
    passed = _exp_where(linked, (at_edges[:, :, None] - at_edges[:, None]).float())
    states = torch.einsum("hed,dhkv->ehkv", passed, sources)

    starts = states[:-1].to(dtype).unflatten(1, (groups, -1))
    from_start = _exp_where((document == before[:, None])[..., None, None], total)
    carried = torch.einsum("ctgk,cghkv->ctghv", query, starts) * from_start[..., None]
    return (within + carried).to(dtype).flatten(2, 3), states[-1].contiguous()


_fused_scan = compile_on_cuda(_scan_chunks)


def _exp_where(mask: Tensor, exponent: Tensor) -> Tensor:
    """Masked first: what is left out would overflow."""
    return exponent.masked_fill(~mask, -torch.inf).exp()
