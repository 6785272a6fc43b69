"""This module plans which rank sends which bytes of a sync to which, once for a whole run.

A sync is a sequence of rounds. In a round, a bucket is built for an *audience*: the ranks that need
its tensors. The bucket's bytes are cut into one equal part for each rank of the audience. The
workers that hold a part's values send them to that rank, and the audience then all-gathers the
parts. So a value leaves the workers once, however many engines there are.

Planning is arithmetic on offsets and shapes. It touches no tensor and no process group.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import NamedTuple

import numpy as np
import torch

from nemo_rl.weight_sync.buckets import Section, TensorMeta, aligned
from nemo_rl.weight_sync.manifest import Holdings, Manifest, Needs, SentTensor

Ranks = tuple[int, ...]


class Piece(NamedTuple):
    """A piece is a rectangular block of values that goes from a worker's shard into a bucket."""

    weight: str
    in_shard: tuple[int | slice, ...]
    """This indexes the worker's shard of `weight`."""
    entry: int
    """This is the number of the piece's tensor among the bucket's entries."""
    in_entry: tuple[slice, ...]
    dtype: torch.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(index.stop - index.start for index in self.in_entry)

    @property
    def size(self) -> int:
        """This is the number of bytes that the piece takes in a message."""
        return aligned(math.prod(self.shape) * self.dtype.itemsize)

    def view(self, message: torch.Tensor, start: int) -> torch.Tensor:
        """Return the piece's values as a view of `message`, in which they begin at byte `start`."""
        return TensorMeta(self.weight, self.dtype, self.shape, start).view(message)


@dataclass(frozen=True)
class BucketPlan:
    """This says what a bucket holds, and which ranks get it."""

    audience: Ranks
    entries: list[TensorMeta]

    @property
    def part_size(self) -> int:
        """Each rank of the audience assembles this many bytes of the bucket."""
        return aligned(-(-self.entries[-1].end // len(self.audience)))


@dataclass
class Round:
    """This is what one rank does in one round."""

    section: Section
    outgoing: dict[int, list[Piece]] = field(default_factory=dict)
    """The rank sends these pieces to other ranks, which are the keys."""
    incoming: dict[int, list[Piece]] = field(default_factory=dict)
    """The rank gets these pieces from other ranks, which are the keys."""
    own: list[Piece] = field(default_factory=list)
    """The rank copies these pieces from its own shards."""
    bucket: BucketPlan | None = None
    """The rank ends the round with this bucket, or with none."""


@dataclass(frozen=True)
class RankPlan:
    """This is one rank's share of the plan. All of the `size` ranks have the same rounds."""

    rank: int
    size: int
    rounds: list[Round]


def plan_sync(
    manifest: Manifest,
    holdings: Sequence[Holdings],
    needs: Sequence[Needs],
    colocated: bool,
    bucket_bytes: int,
) -> list[RankPlan]:
    """Return the plan of each rank. `holdings` has an entry for each worker, and they come first.

    If `colocated` is true, there are no other ranks: worker i receives for the engines on its
    device, which have `needs[i]`. Otherwise one more rank follows for each of `needs`.

    A bucket has at most `bucket_bytes`, except that a larger tensor gets a bucket of its own.
    """
    first_receiver = 0 if colocated else len(holdings)
    size = first_receiver + len(needs)
    receivers = dict(enumerate(needs, first_receiver))
    owners = _Owners(holdings)
    plans = [RankPlan(rank, size, []) for rank in range(size)]
    for section, tensors in manifest.items():
        for buckets in _schedule(tensors, receivers, bucket_bytes):
            rounds = [Round(section) for _ in plans]
            for audience, contents in buckets:
                _plan_bucket(audience, contents, owners, rounds)
            for plan, rank_round in zip(plans, rounds, strict=True):
                plan.rounds.append(rank_round)
    return plans


def _schedule(
    tensors: list[SentTensor], receivers: dict[int, Needs], bucket_bytes: int
) -> Iterator[list[tuple[Ranks, list[SentTensor]]]]:
    """Yield the buckets of each round, with their audiences, no two of which share a rank."""
    by_experts: dict[frozenset[int] | None, Ranks] = defaultdict(tuple)
    for rank, needs in receivers.items():
        by_experts[needs.experts] += (rank,)
    for_everyone = tensors
    if set(by_experts) != {None}:
        for_everyone = [tensor for tensor in tensors if tensor.source.expert is None]
    for contents in _in_buckets(for_everyone, bucket_bytes):
        yield [(tuple(receivers), contents)]
    if for_everyone is tensors:
        return

    # One worker may hold the experts of every audience, so their buckets share the limit.
    limit = bucket_bytes // len(by_experts)
    routed = [tensor for tensor in tensors if tensor.source.expert is not None]
    queues = []
    for experts, audience in by_experts.items():
        needed = [tensor for tensor in routed if experts is None or tensor.source.expert in experts]
        queues.append([(audience, contents) for contents in _in_buckets(needed, limit)])
    for buckets in zip_longest(*queues):
        yield [bucket for bucket in buckets if bucket]


def _in_buckets(tensors: list[SentTensor], limit: int) -> list[list[SentTensor]]:
    buckets: list[list[SentTensor]] = []
    filled = 0
    for tensor in tensors:
        size = aligned(math.prod(tensor.source.shape) * tensor.dtype.itemsize)
        if not buckets or filled + size > limit:
            buckets.append([])
            filled = 0
        buckets[-1].append(tensor)
        filled += size
    return buckets


def _plan_bucket(
    audience: Ranks, contents: list[SentTensor], owners: "_Owners", rounds: list[Round]
) -> None:
    """Add one bucket, and the pieces that fill it, to every rank's round."""
    entries: list[TensorMeta] = []
    for tensor in contents:
        start = aligned(entries[-1].end) if entries else 0
        entries.append(TensorMeta(tensor.name, tensor.dtype, tensor.source.shape, start))
    bucket = BucketPlan(audience, entries)
    for receiver in audience:
        rounds[receiver].bucket = bucket
    for number, tensor in enumerate(contents):
        for part, rows in _rows_by_part(entries[number], bucket.part_size):
            receiver = audience[part]
            for sender, piece in owners.pieces(tensor, number, rows, receiver):
                if sender == receiver:
                    rounds[receiver].own.append(piece)
                else:
                    rounds[sender].outgoing.setdefault(receiver, []).append(piece)
                    rounds[receiver].incoming.setdefault(sender, []).append(piece)


def _rows_by_part(entry: TensorMeta, part_size: int) -> Iterator[tuple[int, range]]:
    """Yield the number of each part that `entry` reaches into, with the rows that it has there.

    A row is an index of the first dimension. A row that spans two parts is in both.
    """
    if entry.end == entry.start:
        return
    row_size = math.prod(entry.shape[1:]) * entry.dtype.itemsize
    for part in range(entry.start // part_size, -(-entry.end // part_size)):
        start = max(part * part_size, entry.start) - entry.start
        end = min((part + 1) * part_size, entry.end) - entry.start
        yield part, range(start // row_size, -(-end // row_size))


class _Shards(NamedTuple):
    """These are the different shards of one weight."""

    starts: np.ndarray
    """[shards, dims] These are the shards' offsets in the weight."""
    ends: np.ndarray
    holders: list[list[int]]
    """These ranks hold each shard. There are several under HSDP, or if TP replicates the weight."""


class _Owners:
    """This finds the workers that hold a block of a weight, and spreads the sending over them."""

    def __init__(self, holdings: Sequence[Holdings]) -> None:
        holders: dict[str, dict[tuple[tuple[int, ...], ...], list[int]]] = defaultdict(dict)
        for rank, held in enumerate(holdings):
            for weight, shard in held.items():
                holders[weight].setdefault((shard.offset, shard.shape), []).append(rank)
        self._shards = {}
        for weight, by_box in holders.items():
            starts, shapes = (np.array(column, dtype=int) for column in zip(*by_box, strict=True))
            self._shards[weight] = _Shards(starts, starts + shapes, list(by_box.values()))
        self._bytes_sent: Counter[int] = Counter()

    def pieces(
        self, tensor: SentTensor, entry: int, rows: range, receiver: int
    ) -> Iterator[tuple[int, Piece]]:
        """Yield the pieces that make up `rows` of `tensor`, each with the rank that will send it.

        That is `receiver` itself if it holds the piece, and otherwise the least busy holder.
        """
        source = tensor.source
        shards = self._shards[source.weight]
        origin, shape = (np.array(values, dtype=int) for values in source.box)
        first_dim = len(shape) - len(source.shape)  # One expert's matrix has a dimension fewer.
        start, end = origin.copy(), origin + shape
        if source.shape:
            start[first_dim], end[first_dim] = origin[first_dim] + (rows.start, rows.stop)
        starts, ends = np.maximum(shards.starts, start), np.minimum(shards.ends, end)
        counts = (ends - starts).clip(min=0).prod(axis=1)
        if counts.sum() != (end - start).prod():
            raise ValueError(f"the workers' shards do not hold each value of {tensor.name} once")
        for number in counts.nonzero()[0]:
            in_shard = _slices(starts[number], ends[number], shards.starts[number])
            in_entry = _slices(starts[number], ends[number], origin)
            piece = Piece(
                source.weight,
                (*(index.start for index in in_shard[:first_dim]), *in_shard[first_dim:]),
                entry,
                in_entry[first_dim:],
                tensor.dtype,
            )
            sender = receiver
            if receiver not in shards.holders[number]:
                sender = min(shards.holders[number], key=self._bytes_sent.__getitem__)
                self._bytes_sent[sender] += piece.size
            yield sender, piece


def _slices(start: np.ndarray, end: np.ndarray, origin: np.ndarray) -> tuple[slice, ...]:
    """Return the index of the block from `start` to `end`, in a tensor that begins at `origin`."""
    return tuple(map(slice, (start - origin).tolist(), (end - origin).tolist()))
