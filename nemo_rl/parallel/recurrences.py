"""This module runs convolutions and recurrences over one rank's slice of a `DocumentTree`.

One mechanism serves context parallelism and prefix sharing, since under both a document continues
from another. A convolution borrows the last few tokens before the document, and a recurrence gets
the state that the parent ends in. `axis` always holds the ranks of all the slices.
"""

from collections.abc import Sequence
from enum import IntEnum
from itertools import groupby
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_rl.batch.document_tree import DocumentTree
from nemo_rl.kernels.convolution import causal_convolution, convolve_windows
from nemo_rl.kernels.recurrence import Recurrence, divided
from nemo_rl.parallel.collectives import Axis


def tree_convolution(
    inputs: Tensor, weight: Tensor, bias: Tensor | None, tree: DocumentTree, axis: Axis
) -> Tensor:
    """Run `causal_convolution` along each sample. `inputs` and the result are [tokens, channels].

    Every document is convolved on its own. If it has a parent, its first few outputs are then
    computed again, with the tokens before it.
    """
    output = causal_convolution(inputs, weight, bias, tree.documents(tree.own))
    if tree.is_flat:
        return output
    halo = tree.halo(weight.shape[-1])
    # The windows are gathered in float32, so that a shared token's gradients are summed in float32.
    read = F.pad(axis.all_gather(inputs.index_select(0, halo.sent)).float(), (0, 0, 0, 1))
    windows = read.index_select(0, halo.windows.flatten()).unflatten(0, halo.windows.shape)
    return output.index_copy(0, halo.readers, convolve_windows(windows, weight, bias).to(output))


def tree_scan(recurrence: Recurrence, tree: DocumentTree, axis: Axis) -> Tensor:
    """Scan a recurrence along each sample, and return this slice's [tokens, heads, value_dim].

    A document that starts in state S ends in state `transition @ S + produced`, where neither
    tensor depends on S. So the scan has three steps, however deep the tree is:

    1. Scan the roots and the inner documents from a zero state, and find the inner ones' carries.
    2. All-gather the transitions and the produced states that other slices need, and chain them
       into each parent's true final state.
    3. Add the effect of that state to each inner document, and scan the leaves starting from it.
    """
    if tree.is_flat:
        return recurrence.scan(tree.documents(tree.own))
    order = _ScanOrder(tree)
    inner, roots, leaves = (order.documents[kind] for kind in _Kind)
    from_zero, *from_parents = divided(recurrence, order.divide)

    scanned = [*inner, *roots]
    wanted = [index for index, document in enumerate(scanned) if document in tree.continued]
    output, produced = from_zero.scan_to_states(tree.documents(scanned), wanted)
    carries = from_zero.carries(tree.documents(inner)) if inner else []
    transitions = {it: carry.transition for it, carry in zip(inner, carries, strict=True)}
    steps = {
        scanned[index]: _Step(transitions.get(scanned[index]), state)
        for index, state in zip(wanted, produced, strict=True)
    }

    gathered = None
    if axis.size > 1:
        gathered, imported = _all_gather(steps, tree, axis, recurrence.only_decays)
        steps |= imported
    starts = _starting_states(steps, tree)

    pieces = list(output.split(order.lengths(_Kind.INNER, _Kind.ROOT)))
    for index, (document, carry) in enumerate(zip(inner, carries, strict=True)):
        pieces[index] = (pieces[index] + carry.effect(starts[document])).to(output.dtype)
    if leaves:
        of_leaves = from_parents[0].scan_from(tree.documents(leaves), [starts[it] for it in leaves])
        pieces += of_leaves.split(order.lengths(_Kind.LEAF))
    output = order.joined(pieces)
    # Adding an empty sum keeps the all-gather in the autograd graph of a rank that uses none of it.
    return output if gathered is None else output + gathered[:0].sum()


class _Kind(IntEnum):
    INNER = 0
    """The document has a parent, and its own final state is needed too."""
    ROOT = 1
    """It has no parent."""
    LEAF = 2
    """It has a parent, and nothing continues from it."""


class _ScanOrder:
    """This sorts a slice's tokens by the kind of their document, and puts them back.

    It moves runs of tokens. A run is one inner document, or neighboring documents of another kind.
    """

    def __init__(self, tree: DocumentTree) -> None:
        def run_of(document: int) -> tuple[_Kind, int | None]:
            if tree.parents[document] is None:
                return _Kind.ROOT, None
            return (_Kind.INNER, document) if document in tree.continued else (_Kind.LEAF, None)

        self.documents: dict[_Kind, list[int]] = {kind: [] for kind in _Kind}
        self._runs: dict[_Kind, list[int]] = {kind: [] for kind in _Kind}
        self._lengths: list[int] = []
        for run, ((kind, _), members) in enumerate(groupby(tree.own, run_of)):
            documents = list(members)
            self.documents[kind] += documents
            self._runs[kind].append(run)
            self._lengths.append(sum(tree.lengths[document] for document in documents))

    def lengths(self, *kinds: _Kind) -> list[int]:
        return [self._lengths[run] for run in self._runs_of(*kinds)]

    def divide(self, per_token: Tensor) -> list[Tensor]:
        """Return the tokens of the inner documents and the roots, and then any of the leaves."""
        pieces = per_token.split(self._lengths)
        parts = self._runs_of(_Kind.INNER, _Kind.ROOT), self._runs_of(_Kind.LEAF)
        return [_concatenated([pieces[run] for run in runs]) for runs in parts if runs]

    def joined(self, pieces: Sequence[Tensor]) -> Tensor:
        """Join one piece for each run, given in the order of `divide`, in the order of the row."""
        by_run = dict(zip(self._runs_of(*_Kind), pieces, strict=True))
        return _concatenated([by_run[run] for run in sorted(by_run)])

    def _runs_of(self, *kinds: _Kind) -> list[int]:
        return [run for kind in kinds for run in self._runs[kind]]


def _concatenated(pieces: list[Tensor]) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces)


class _Step(NamedTuple):
    """This is what a document does to a state. A root needs no transition."""

    transition: Tensor | None
    produced: Tensor


def _all_gather(
    steps: dict[int, _Step], tree: DocumentTree, axis: Axis, only_decays: bool
) -> tuple[Tensor, dict[int, _Step]]:
    """Return the gathered tensor, and the steps in it that this slice depends on."""
    own = [steps[document] for document in tree.exported[axis.rank]]
    heads, key_dim, value_dim = own[0].produced.shape
    width = 1 if only_decays else key_dim
    sent = [
        F.pad(produced, (width, 0))
        if transition is None
        else torch.cat([transition.expand(heads, key_dim, width), produced], dim=-1)
        for transition, produced in own
    ]
    most = max(map(len, tree.exported))
    gathered = axis.all_gather(F.pad(torch.stack(sent), (0, 0) * 3 + (0, most - len(sent))))
    received = gathered.unbind()
    # The steps are copied, or the backward pass would keep all that was gathered.
    return gathered, {
        document: _Step(*received[rank * most + index].clone().split([width, value_dim], dim=-1))
        for rank, documents in enumerate(tree.exported)
        for index, document in enumerate(documents)
        if document in tree.imported
    }


def _starting_states(steps: dict[int, _Step], tree: DocumentTree) -> dict[int, Tensor]:
    """Return the state in which each document of this slice starts, if it has a parent."""
    finals: dict[int, Tensor] = {}
    for document, (transition, produced) in sorted(steps.items()):
        finals[document] = produced
        if (parent := tree.parents[document]) is not None:
            assert transition is not None
            apply = torch.mul if transition.shape[-1] == 1 else torch.matmul
            finals[document] = apply(transition, finals[parent]) + produced
    parents = {document: tree.parents[document] for document in tree.own}
    return {document: finals[it] for document, it in parents.items() if it is not None}
