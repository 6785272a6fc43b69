"""This module says which tokens of a packed row follow which, for convolutions and recurrences.

The row is cut into *documents*. A cut falls where a segment starts, after the last token of a
shared prefix, and between the slices that the CP and TP ranks hold. A document either starts a
sample, or continues from the end of one earlier document, which is its parent.

For example, three replies to one prompt make four documents, of which the prompt is the parent of
the other three. If the second reply lies in two slices, its first half is the parent of its second.
"""

from bisect import bisect_left
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nemo_rl.kernels.recurrence import Documents


class Halo(NamedTuple):
    """This says what the first tokens of a slice's documents read of their ancestors' tokens."""

    readers: Tensor
    """[readers] These are the positions in this slice of the tokens that look past a cut."""
    sent: Tensor
    """[most] These are the positions in this slice of the tokens that any slice's readers read.

    They are padded, so that every slice has the same number.
    """
    windows: Tensor
    """[readers, taps] These index each reader's inputs, oldest first, among all slices' `sent`.

    The index after the last stands for a position before the sample's start.
    """


class DocumentTree:
    """This is the tree of a row's documents, as the holder of slice `rank` of `slices` sees it.

    `lengths` are those of the row's segments. `follows` gives the position in the row of the token
    before each segment's first, or -1 if the segment starts a sample. Documents are numbered along
    the whole row, so a parent has a lower number than its children.
    """

    def __init__(
        self,
        lengths: Sequence[int],
        follows: Sequence[int],
        rank: int,
        slices: int,
        device: torch.device,
    ) -> None:
        *starts, tokens = accumulate(lengths, initial=0)
        self.slice_length = tokens // slices
        edges = range(0, tokens + 1, self.slice_length)
        self._rank, self._device = rank, device
        self._follows = dict(zip(starts, follows, strict=True))
        self._cuts = sorted({*starts, *(token + 1 for token in follows), *edges})
        self.lengths = [stop - start for start, stop in pairwise(self._cuts)]
        ending_with = {stop - 1: number for number, stop in enumerate(self._cuts[1:])}
        self.parents = [ending_with.get(self._follows.get(cut, cut - 1)) for cut in self._cuts[:-1]]
        """This is each document's parent, or None."""
        firsts = [bisect_left(self._cuts, edge) for edge in edges]
        self.by_slice = [range(first, stop) for first, stop in pairwise(firsts)]
        self.own = self.by_slice[rank]
        """These are the documents of this slice."""
        self.is_flat = slices == 1 and all(parent is None for parent in self.parents)
        """It is true if one slice has the whole row, and each document is a whole sample."""
        self._documents: dict[tuple[int, ...], Documents] = {}
        self._halos: dict[int, Halo] = {}

    def documents(self, numbers: Sequence[int]) -> Documents:
        """Return the bounds that the documents with these `numbers` have when laid end to end."""
        key = tuple(numbers)
        if key not in self._documents:
            self._documents[key] = Documents.of([self.lengths[it] for it in key], self._device)
        return self._documents[key]

    @cached_property
    def exported(self) -> list[list[int]]:
        """For each slice, these are its documents on which a later slice depends.

        Every slice of several must send something that has a gradient, so one with no such document
        sends another. That is a root if it has any, since a root needs no second scan.
        """
        if len(self.by_slice) == 1:
            return [[]]
        exported: set[int] = set()
        for documents in reversed(self.by_slice):
            for document in reversed(documents):
                parent = self.parents[document]
                if parent is not None and (document in exported or parent not in documents):
                    exported.add(parent)
        return [
            [it for it in documents if it in exported]
            or [min(documents, key=lambda it: (self.parents[it] is not None, self.lengths[it]))]
            for documents in self.by_slice
        ]

    @cached_property
    def imported(self) -> set[int]:
        """These are the documents of earlier slices on which this slice depends."""
        ancestors: set[int] = set()
        for document in self.own:
            parent = self.parents[document]
            while parent is not None and parent not in ancestors:
                ancestors.add(parent)
                parent = self.parents[parent]
        return {document for document in ancestors if document not in self.own}

    @cached_property
    def continued(self) -> set[int]:
        """These are the documents of this slice whose final state is needed."""
        return {*self.own} & {*self.parents, *self.exported[self._rank]}

    def halo(self, taps: int) -> Halo:
        """Return the `Halo` of a convolution that reads a token and the `taps - 1` before it."""
        if taps not in self._halos:
            arrays = self._halo_on_host(taps)
            self._halos[taps] = Halo(
                *(torch.from_numpy(it).to(self._device, non_blocking=True) for it in arrays)
            )
        return self._halos[taps]

    def _halo_on_host(self, taps: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        readers = np.array(
            [
                token
                for (start, stop), parent in zip(pairwise(self._cuts), self.parents, strict=True)
                if parent is not None
                for token in range(start, min(start + taps - 1, stop))
            ],
            np.int64,
        )
        # These arrays have one more entry than the row has tokens, for the position -1.
        previous = np.arange(-1, self._cuts[-1])
        previous[[*self._follows, -1]] = [*self._follows.values(), -1]
        columns = [readers]
        for _ in range(taps - 1):
            columns.append(previous[columns[-1]])
        windows = np.stack(columns[::-1], axis=1)

        read = np.unique(windows[windows >= 0])
        slices = len(self.by_slice)
        by_slice = [read[read // self.slice_length == rank] for rank in range(slices)]
        most = max(1, *map(len, by_slice))
        places = np.full_like(previous, slices * most)
        for rank, tokens in enumerate(by_slice):
            places[tokens] = rank * most + np.arange(len(tokens))
        sent = np.pad(by_slice[self._rank], (0, most - len(by_slice[self._rank])))
        is_own = readers // self.slice_length == self._rank
        return (
            readers[is_own] % self.slice_length,
            sent % self.slice_length,
            places[windows[is_own]],
        )
