"""This module gives each sharded matrix, whole, to one rank, and returns that rank's result.

It knows only which box of each weight each rank holds, so it serves every layout. The work comes
in rounds, to bound its memory. In a round, one all-to-all brings every rank the matrices that it
owns, and another takes the results to all the ranks that hold a part of them. Every weight counts
as a stack [matrices, rows, columns], so a plain matrix is a stack of one.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from nemo_rl.parallel.collectives import Axis
from nemo_rl.parallel.shards import LocalShard

ROUND_ELEMENTS = 2**26
"""A rank owns at most this many elements in a round, unless a single matrix is larger."""

Index = tuple[slice, ...]


class Box(NamedTuple):
    """A box is a rectangular part of a stack."""

    starts: tuple[int, ...]
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def overlap(self, other: "Box") -> "Box":
        starts = tuple(map(max, self.starts, other.starts))
        stops = map(min, self._stops(), other._stops())
        return Box(starts, tuple(max(b - a, 0) for a, b in zip(starts, stops, strict=True)))

    def within(self, outer: "Box") -> Index:
        """Return the index of this box in a tensor that holds `outer`."""
        bounds = zip(self.starts, self._stops(), outer.starts, strict=True)
        return tuple(slice(start - origin, stop - origin) for start, stop, origin in bounds)

    def _stops(self) -> list[int]:
        return [start + size for start, size in zip(self.starts, self.shape, strict=True)]


class Job(NamedTuple):
    """A job is some whole matrices of one weight, on which one rank works."""

    name: str
    box: Box
    candidates: Sequence[int]
    """One of these ranks will own it."""

    @property
    def cost(self) -> int:
        """This is proportional to the work of multiplying each matrix by its own transpose."""
        return self.box.size * min(self.box.shape[1:])


class Piece(NamedTuple):
    """A piece is the part of a job that travels between its owner and one rank that holds it."""

    peer: int
    key: str | int
    """On a holder this is the weight's name, and on the owner the job's place in `Round.jobs`."""
    place: Index
    """This is where the piece lies in the holder's shard, or in the owner's job."""
    shape: tuple[int, ...]


@dataclass
class Round:
    """This is one rank's part in a round. Every list of pieces is in the order of the peers."""

    ranks: Axis
    jobs: list[Job] = field(default_factory=list)
    """This rank owns these."""
    to_owners: list[Piece] = field(default_factory=list)
    from_holders: list[Piece] = field(default_factory=list)
    to_holders: list[Piece] = field(default_factory=list)
    from_owners: list[Piece] = field(default_factory=list)

    def gather(self, read: Callable[[str, Index], Tensor], like: Tensor) -> list[Tensor]:
        """Return each of `jobs` whole, with the dtype and device of `like`.

        `read` gives the values at an index of this rank's shard of the named weight, as a stack.
        """
        sent = (read(str(piece.key), piece.place) for piece in self.to_owners)
        wholes = [like.new_empty(job.box.shape) for job in self.jobs]
        for piece, values in self._exchange(self.to_owners, sent, self.from_holders, like):
            wholes[int(piece.key)][piece.place] = values
        return wholes

    def scatter(self, wholes: Sequence[Tensor], like: Tensor) -> Iterator[tuple[Piece, Tensor]]:
        """Send out the results of `jobs`, and return the pieces of this rank's shards."""
        sent = [wholes[int(piece.key)][piece.place] for piece in self.to_holders]
        return self._exchange(self.to_holders, sent, self.from_owners, like)

    def _exchange(
        self, sent: list[Piece], values: Iterable[Tensor], received: list[Piece], like: Tensor
    ) -> Iterator[tuple[Piece, Tensor]]:
        sent_counts, received_counts = self._counts(sent), self._counts(received)
        message = like.new_empty(sum(sent_counts))
        for place, tensor in zip(_views(message, sent), values, strict=True):
            place.copy_(tensor)
        arrived = self.ranks.all_to_all(message, sent_counts, received_counts)
        return zip(received, _views(arrived, received), strict=True)

    def _counts(self, pieces: list[Piece]) -> list[int]:
        counts = [0] * self.ranks.size
        for piece in pieces:
            counts[piece.peer] += math.prod(piece.shape)
        return counts


def _views(message: Tensor, pieces: list[Piece]) -> list[Tensor]:
    parts = message.split([math.prod(piece.shape) for piece in pieces]) if pieces else ()
    return [part.view(piece.shape) for part, piece in zip(parts, pieces, strict=True)]


def as_stack(tensor: Tensor) -> Tensor:
    """Return a view [matrices, rows, columns] of a matrix or a stack."""
    return tensor[None] if tensor.ndim == 2 else tensor


def plan_rounds(shards: Mapping[str, LocalShard], ranks: Axis) -> list[Round]:
    """Divide the matrices of the weights in `shards` among `ranks`, which must all call this."""
    own = {
        name: Box((0, *shard.offset)[-3:], tuple(as_stack(shard.values).shape))
        for name, shard in shards.items()
    }
    holders: dict[str, dict[Box, list[int]]] = {name: defaultdict(list) for name in own}
    for rank, boxes in enumerate(ranks.gather_objects(own)):
        for name, box in boxes.items():
            if box.size:
                holders[name][box].append(rank)
    jobs = [
        job
        for name, shard in shards.items()
        for job in _jobs(name, shard.full_shape, holders[name], ranks.size)
    ]
    return [_round(owned, holders, ranks) for owned in _assigned(jobs, ranks.size)]


def _jobs(
    name: str, shape: Sequence[int], holders: Mapping[Box, list[int]], ranks: int
) -> Iterator[Job]:
    """Cut a weight into jobs. Experts stay with the ranks that hold them, and so seldom travel."""
    *stacked, rows, columns = shape
    if not stacked:
        yield Job(name, Box((0, 0, 0), (1, rows, columns)), range(ranks))
        return
    by_experts: dict[tuple[int, int], list[int]] = defaultdict(list)
    for box, group in holders.items():
        by_experts[box.starts[0], box.shape[0]] += group
    for (first, count), group in by_experts.items():
        step = max(min(math.ceil(count / len(group)), ROUND_ELEMENTS // (rows * columns)), 1)
        for start in range(0, count, step):
            box = Box((first + start, 0, 0), (min(step, count - start), rows, columns))
            yield Job(name, box, group)


def _assigned(jobs: list[Job], ranks: int) -> list[list[tuple[int, Job]]]:
    """Return each round's jobs with their owners. Every rank computes the same answer.

    Each job goes to the candidate that has the least work so far, and into that rank's latest round
    if it fits there. The costliest come first, so a round's jobs take about equally long.
    """
    rounds: dict[int, list[tuple[int, Job]]] = defaultdict(list)
    costs, last_round, filled = [0] * ranks, [0] * ranks, [0] * ranks
    for job in sorted(jobs, key=lambda job: -job.cost):
        owner = min(job.candidates, key=costs.__getitem__)
        if filled[owner] and filled[owner] + job.box.size > ROUND_ELEMENTS:
            last_round[owner] += 1
            filled[owner] = 0
        rounds[last_round[owner]].append((owner, job))
        costs[owner] += job.cost
        filled[owner] += job.box.size
    return list(rounds.values())


def _round(
    owned: list[tuple[int, Job]], holders: Mapping[str, Mapping[Box, list[int]]], ranks: Axis
) -> Round:
    """List the pieces of the `owned` jobs that this rank sends and receives."""
    plan, me = Round(ranks), ranks.rank
    for owner, job in owned:
        for box, group in holders[job.name].items():
            if (owner != me and me not in group) or not (common := box.overlap(job.box)).size:
                continue
            source = min(group, key=lambda rank: abs(rank - owner))  # One copy is enough.
            if me in group:
                piece = Piece(owner, job.name, common.within(box), common.shape)
                plan.from_owners.append(piece)
                if me == source:
                    plan.to_owners.append(piece)
            if me == owner:
                piece = Piece(source, len(plan.jobs), common.within(job.box), common.shape)
                plan.from_holders.append(piece)
                plan.to_holders += [piece._replace(peer=rank) for rank in group]
        if me == owner:
            plan.jobs.append(job)
    for pieces in (plan.to_owners, plan.from_holders, plan.to_holders, plan.from_owners):
        pieces.sort(key=lambda piece: piece.peer)  # Both ends keep the jobs' order within a peer.
    return plan
