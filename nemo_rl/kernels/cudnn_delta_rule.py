"""This module computes the gated delta rule with cuDNN's kernel.

cuDNN's frontend builds and keeps a graph for each number of tokens and of documents. So documents
of padding are added, which bring both numbers to one of a few sizes.
"""

import torch.nn.functional as F
from torch import Tensor

from nemo_rl.errors import UserError
from nemo_rl.kernels.cuda_graphs import bucket
from nemo_rl.kernels.recurrence import Documents
from nemo_rl.kernels.selection import compile_on_cuda

_HEAD_DIM = 128
_CAPABILITIES = (9, 10)  # These are Hopper and the Blackwell of data centers.


def check_gpu(name: str, capability: tuple[int, int]) -> None:
    """Refuse a GPU for which cuDNN has no kernel."""
    if capability[0] not in _CAPABILITIES:
        _refuse(f"a Hopper or Blackwell GPU, not {name}")


def check_heads(key_dim: int, value_dim: int) -> None:
    """Refuse a size of head for which cuDNN has no kernel."""
    if {key_dim, value_dim} != {_HEAD_DIM}:
        _refuse(f"heads of {_HEAD_DIM}, not {key_dim} x {value_dim}")


def _refuse(need: str) -> None:
    raise UserError(f"policy.backend.gdn=cudnn needs {need}; set policy.backend.gdn=fla")


def padded_lengths(lengths: list[int]) -> list[int]:
    """Return the documents' `lengths`, followed by those of the padding, of which none is 0."""
    added = bucket(len(lengths) + 1, steps=2) - len(lengths)
    padding = bucket(sum(lengths) + added, steps=8) - sum(lengths)
    return [*lengths, *((padding + number) // added for number in range(added))]


def scan(
    inputs: tuple[Tensor, ...],
    documents: Documents,
    initial_states: Tensor | None,
    with_final_states: bool,
) -> tuple[Tensor, Tensor]:
    """Return the outputs and the final states, as `Recurrence._scan` describes."""
    from cudnn.linear_attention.ops import gated_delta_net

    query, key, value, log_decay, beta = inputs
    tokens, heads = value.shape[:2]
    lengths = padded_lengths(documents.lengths)
    # Hopper's kernel takes unit vectors, a key head for each head, and `beta` in float32.
    per_token = (_unit_heads(query, heads), _unit_heads(key, heads), value, log_decay, beta.float())
    if initial_states is not None:  # cuDNN's states are [documents, heads, value_dim, key_dim].
        initial_states = _padded(initial_states.mT, len(lengths))
    output, states = gated_delta_net(
        *(_padded(tensor, sum(lengths)) for tensor in per_token),
        Documents.of(lengths, value.device).bounds.int(),
        initial_state=initial_states,
        output_final_state=with_final_states,
    )
    if with_final_states:
        states = states[: len(documents.lengths)].mT
    return output[:tokens], states


@compile_on_cuda
def _unit_heads(vectors: Tensor, heads: int) -> Tensor:
    """Normalize `vectors` [tokens, key_heads, key_dim], and repeat them to `heads` heads."""
    exact = vectors.float()
    unit = exact * (exact.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
    return unit.repeat_interleave(heads // vectors.shape[1], dim=1).to(vectors.dtype)


def _padded(tensor: Tensor, length: int) -> Tensor:
    """Add zeros along the first dimension, up to `length`."""
    return F.pad(tensor, (0, 0) * (tensor.ndim - 1) + (0, length - len(tensor))).contiguous()
