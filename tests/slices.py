"""These helpers run a context-parallel operation slice after slice, in one process."""

import torch

from nemo_rl.batch.document_tree import DocumentTree
from nemo_rl.kernels.delta_rule import DeltaRule
from nemo_rl.kernels.mamba2 import Mamba2Scan
from nemo_rl.parallel.recurrences import tree_convolution, tree_scan


class Relay:
    """An axis whose ranks take turns. No rank depends on a later one, so zeros stand for those."""

    def __init__(self, size):
        self.size, self.rank, self._shared = size, 0, [[] for _ in range(size)]

    def all_gather(self, part):
        turn = len(self._shared[self.rank])
        self._shared[self.rank].append(part)
        earlier = [shared[turn] for shared in self._shared[: self.rank + 1]]
        return torch.cat(earlier + [torch.zeros_like(part)] * (self.size - len(earlier)))


def in_slices(operation, lengths, slices, *inputs, follows=None):
    """Run `operation(tree, axis, *inputs)` on each slice of a row with segments of `lengths`."""
    follows = follows or [-1] * len(lengths)
    axis, outputs = Relay(slices), []
    for rank, parts in enumerate(zip(*(tensor.chunk(slices) for tensor in inputs), strict=True)):
        axis.rank = rank
        tree = DocumentTree(lengths, follows, rank, slices, inputs[0].device)
        outputs.append(operation(tree, axis, *parts))
    return torch.cat(outputs)


def slow_decay(raw):
    return -0.01 * raw.float().sigmoid()


def delta_rule(tree, axis, query, key, value, decay, write, library="fla"):
    rule = DeltaRule(query, key, value, slow_decay(decay), (write - 2).sigmoid(), library)
    return tree_scan(rule, tree, axis)


def mamba2(tree, axis, query, key, value, decay, step):
    scan = Mamba2Scan(query, key, value, slow_decay(decay), step.float().sigmoid())
    return tree_scan(scan, tree, axis)


def convolution(weight, bias):
    return lambda tree, axis, inputs: tree_convolution(inputs, weight, bias, tree, axis)
