"""Context parallelism: attention and recurrences over a row that is cut into slices."""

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
    """[tokens, heads, head_dim] Trade a slice of all heads for some heads of the whole row."""
    repeats = cp.size // math.gcd(cp.size, key.shape[1])
    key, value = (states.repeat_interleave(repeats, dim=1) for states in (key, value))
    output = attend(
        *(
            cp.all_to_all(states.unflatten(1, (cp.size, -1)).transpose(0, 1)).flatten(0, 1)
            for states in (query, key, value)
        )
    )
    return cp.all_to_all(output.unflatten(0, (cp.size, -1))).transpose(0, 1).flatten(1, 2)


def context_parallel_convolution(
    inputs: Tensor, weight: Tensor, bias: Tensor | None, documents: Documents, axis: Axis
) -> Tensor:
    """[tokens, channels] A document that began in the slice before needs its last few tokens."""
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
    """[tokens, heads, value_dim] Pass on the state, not the tokens.

    A slice turns the state S that it is handed into `transition @ S + produced`. Each rank scans
    from a zero state, shares those two, and adds what its true starting state would have given.
    """
    if axis.size == 1:
        return recurrence.scan(documents)
    output, produced = recurrence.scan_to_state(documents)
    first = documents.lengths[0]
    transition, effect = recurrence.carry(first)
    # Multiplied by zero and never skipped, so that all ranks have the same autograd graph.
    continues = documents.earlier > 0
    transition = transition * (continues and len(documents.lengths) == 1)

    apply = torch.mul if transition.shape[-1] == 1 else torch.matmul
    states = [torch.zeros_like(produced)]
    for their_transition, their_state in zip(
        axis.all_gather(transition[None]), axis.all_gather(produced[None]), strict=True
    ):
        states.append(apply(their_transition, states[-1]) + their_state)
    handed = torch.stack(states)[axis.rank] * continues
    return torch.cat([(output[:first] + effect(handed)).to(output.dtype), output[first:]])
