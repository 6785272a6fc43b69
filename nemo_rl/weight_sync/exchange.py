"""An exchange carries out one rank's plan, with the same collectives on NCCL and on gloo.

It cannot deadlock. Every rank goes through the same rounds in the same order, and in a round it
first joins the all-to-all of all ranks, and then the all-gather of at most one audience.

On a GPU, a collective starts after the work that is queued on the current stream, and `wait` makes
that stream wait for it. So copies and collectives run in the order of the code, and torch's
allocator may reuse a round's buffers although the host runs ahead.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from nemo_rl.weight_sync.buckets import Bucket
from nemo_rl.weight_sync.plan import Piece, RankPlan, Ranks, Round

_NAN_BYTE = 255  # A float whose bytes all have this value is NaN, whatever its dtype.


class Exchange:
    """This is one rank's end of the exchange of shards for buckets.

    `join` returns the process group of some ranks on a type of device. On a worker, `shards`
    returns its present shard of each weight.
    """

    def __init__(
        self,
        plan: RankPlan,
        join: Callable[[Ranks, str], Any],
        device: torch.device,
        shards: Callable[[], Mapping[str, Tensor]] = dict,
    ) -> None:
        self._plan = plan
        self._device = device
        self._shards = shards
        self._everyone = tuple(range(plan.size))
        audiences = {planned.bucket.audience for planned in plan.rounds if planned.bucket}
        # Joining a group may block, so all ranks join theirs in one order.
        self._groups = {
            ranks: join(ranks, device.type)
            for ranks in sorted({self._everyone, *audiences})
            if len(ranks) > 1
        }

    def buckets(self, with_frozen: bool) -> Iterator[Bucket]:
        """Run one sync, and yield the buckets that this rank gets. Every rank must iterate."""
        shards = self._shards()
        for planned in self._plan.rounds:
            is_wanted = with_frozen or planned.section != "frozen"
            if is_wanted and (bucket := self._run(planned, shards)):
                yield bucket
                bucket.release()

    @torch.no_grad()
    def _run(self, planned: Round, shards: Mapping[str, Tensor]) -> Bucket | None:
        arrived = self._all_to_all(planned, shards)
        if planned.bucket is None:
            return None
        audience, part_size = planned.bucket.audience, planned.bucket.part_size
        # The buffer starts as NaN. Reused memory would hold the last sync's weights, and so would
        # hide a value that was never written from the engine's check.
        data = self._buffer(part_size * len(audience)).fill_(_NAN_BYTE)
        tensors = [entry.view(data) for entry in planned.bucket.entries]
        for piece in planned.own:
            tensors[piece.entry][piece.in_entry].copy_(shards[piece.weight][piece.in_shard])
        for piece, values in arrived:
            tensors[piece.entry][piece.in_entry].copy_(values)
        if len(audience) > 1:
            own_part = data.view(-1, part_size)[audience.index(self._plan.rank)]
            self._groups[audience].all_gather_single(data, own_part).wait()
        return Bucket(planned.section, planned.bucket.entries, data)

    def _all_to_all(
        self, planned: Round, shards: Mapping[str, Tensor]
    ) -> list[tuple[Piece, Tensor]]:
        """Send the round's outgoing pieces, and return the incoming ones with their values."""
        if self._plan.size == 1:
            return []
        sent, sent_sizes, leaving = self._messages(planned.outgoing)
        received, received_sizes, arriving = self._messages(planned.incoming)
        for piece, values in leaving:
            values.copy_(shards[piece.weight][piece.in_shard])
        group = self._groups[self._everyone]
        group.all_to_all_single(received, sent, received_sizes, sent_sizes).wait()
        return arriving

    def _messages(
        self, pieces: dict[int, list[Piece]]
    ) -> tuple[Tensor, list[int], list[tuple[Piece, Tensor]]]:
        """Return a buffer for the messages of all ranks, their sizes, and a view for each piece."""
        sizes = [0] * self._plan.size
        starts = []
        end = 0
        for rank in sorted(pieces):
            for piece in pieces[rank]:
                starts.append((piece, end))
                size = piece.size
                sizes[rank] += size
                end += size
        buffer = self._buffer(end)
        views = [(piece, piece.view(buffer, start)) for piece, start in starts]
        return buffer, sizes, views

    def _buffer(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self._device)
