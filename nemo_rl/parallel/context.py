"""Context parallelism (CP) cuts a packed row into consecutive slices, one for each CP rank.

Three operations depend on other slices. Attention gets their tokens by an all-to-all, as in
DeepSpeed Ulysses. A convolution borrows the last few tokens of the previous slice. A recurrence
gets the state that the earlier slices end in. For convolutions and recurrences, each slice is
further divided among the TP ranks. A document is one sample's run of tokens in a slice.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from nemo_rl.kernels.convolution import causal_convolution
from nemo_rl.kernels.recurrence import Documents, Recurrence
from nemo_rl.parallel.collectives import Axis


def ulysses_attention(
    attend: Callable[[Tensor, Tensor, Tensor], Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cp: Axis,
) -> Tensor:
    """Attend over the whole packed row, as DeepSpeed Ulysses does.

    `query`, `key`, `value` and the result are [this rank's tokens, heads, head_dim].

    A rank starts with all heads for its slice of the tokens. After an all-to-all it has some of the
    heads for all tokens, and runs `attend` on those. A second all-to-all turns the output back into
    slices. Key-value heads are first repeated until their number is a multiple of `cp.size`.
    """
    repeats = cp.size // math.gcd(cp.size, key.shape[1])
    key, value = (states.repeat_interleave(repeats, dim=1) for states in (key, value))

    def to_whole_row(states: Tensor) -> Tensor:
        return cp.all_to_all(states.unflatten(1, (cp.size, -1)).transpose(0, 1)).flatten(0, 1)

    output = attend(to_whole_row(query), to_whole_row(key), to_whole_row(value))
    return cp.all_to_all(output.unflatten(0, (cp.size, -1))).transpose(0, 1).flatten(1, 2)


def context_parallel_convolution(
    inputs: Tensor, weight: Tensor, bias: Tensor | None, documents: Documents, axis: Axis
) -> Tensor:
    """Run `causal_convolution` over `inputs` [tokens, channels], this rank's slice of a row.

    `axis` holds the ranks of all the slices. A document that began in the previous slice needs that
    slice's last few tokens, the halo, so the ranks all-gather those. The result has the shape of
    `inputs`.
    """
    if axis.size == 1:
        return causal_convolution(inputs, weight, bias, documents)
    reach = weight.shape[-1] - 1
    borrowed = min(reach, documents.earlier)
    halo = axis.all_gather(inputs[None, len(inputs) - reach :])[axis.rank - 1, reach - borrowed :]
    extended = Documents.of(
        [borrowed + documents.lengths[0], *documents.lengths[1:]], inputs.device
    )
    return causal_convolution(torch.cat([halo, inputs]), weight, bias, extended)[borrowed:]


def context_parallel_scan(recurrence: Recurrence, documents: Documents, axis: Axis) -> Tensor:
    """Scan this rank's slice of a recurrence, and return [tokens, heads, value_dim].

    Ranks exchange states, not tokens. A slice that starts in state S ends in state
    `transition @ S + produced`, where neither tensor depends on S. Each rank scans its slice from a
    zero state, and the ranks all-gather `transition` and `produced`. From those, each rank computes
    its true initial state, and adds that state's effect to its output.
    """
    if axis.size == 1:
        return recurrence.scan(documents)
    output, produced = recurrence.scan_to_state(documents)
    first_length = documents.lengths[0]
    transition, effect = recurrence.carry(first_length)
    # A state that must not carry over is multiplied by zero, and never skipped, so that all ranks
    # have the same autograd graph.
    continues = documents.earlier > 0
    transition = transition * (continues and len(documents.lengths) == 1)

    apply = torch.mul if transition.shape[-1] == 1 else torch.matmul
    states = [torch.zeros_like(produced)]
    for their_transition, their_state in zip(
        axis.all_gather(transition[None]), axis.all_gather(produced[None]), strict=True
    ):
        states.append(apply(their_transition, states[-1]) + their_state)
    initial_state = torch.stack(states)[axis.rank] * continues
    return torch.cat(
        [(output[:first_length] + effect(initial_state)).to(output.dtype), output[first_length:]]
    )
