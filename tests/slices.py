"""These helpers run a context-parallel operation slice after slice, in one process."""

import torch

from nemo_rl.batch.packing import pack
from nemo_rl.kernels.delta_rule import DeltaRule
from nemo_rl.kernels.mamba2 import Mamba2Scan
from nemo_rl.parallel.context import context_parallel_convolution, context_parallel_scan


class Relay:
    """An axis whose ranks take turns. No rank depends on a later one, so zeros stand for those."""

    def __init__(self, size):
        self.size, self.rank, self._shared = size, 0, [[] for _ in range(size)]

    def all_gather(self, part):
        turn = len(self._shared[self.rank])
        self._shared[self.rank].append(part)
        earlier = [shared[turn] for shared in self._shared[: self.rank + 1]]
        return torch.cat(earlier + [torch.zeros_like(part)] * (self.size - len(earlier)))


def in_slices(operation, lengths, slices, *inputs):
    """`operation(documents, axis, *inputs)` on each slice of a row of documents of `lengths`."""
    samples = [torch.zeros(length + 1, dtype=torch.long) for length in lengths]
    row = pack(samples, [sample.bool() for sample in samples], inputs[0].device, slices, False)
    assert len(row.tokens) == sum(lengths)
    axis, outputs = Relay(slices), []
    for rank, parts in enumerate(zip(*(tensor.chunk(slices) for tensor in inputs), strict=True)):
        axis.rank = rank
        outputs.append(operation(row.documents_in_slice(axis.rank, axis.size), axis, *parts))
    return torch.cat(outputs)


def slow_decay(raw):
    return -0.01 * raw.float().sigmoid()


def delta_rule(documents, axis, query, key, value, decay, write, library="fla"):
    rule = DeltaRule(query, key, value, slow_decay(decay), (write - 2).sigmoid(), library)
    return context_parallel_scan(rule, documents, axis)


def mamba2(documents, axis, query, key, value, decay):
    return context_parallel_scan(Mamba2Scan(query, key, value, slow_decay(decay)), documents, axis)


def convolution(weight, bias):
    return lambda documents, axis, inputs: context_parallel_convolution(
        inputs, weight, bias, documents, axis
    )
