"""The trainer as a Ray actor holds it: with a process group, and a way to hand over its weights."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

from nemo_rl.config.policy import PolicyConfig
from nemo_rl.hf.pretrained import Pretrained
from nemo_rl.kernels.compiling import keep_caches
from nemo_rl.policy.backends import describe
from nemo_rl.policy.memory import HostParking, leaves_room, stay_out_of, tokens_that_fit
from nemo_rl.policy.trainer import Trainer
from nemo_rl.weight_sync.buckets import Bucket, in_buckets
from nemo_rl.weight_sync.transports import Broadcast, Parcel, Sender


@dataclass(frozen=True)
class Seat:
    rendezvous: str
    rank: int
    world_size: int
    device: torch.device
    engines_share: float = 0
    """Of the GPU, which engines hold at all times."""


class PolicyWorker(Trainer):
    def __init__(
        self, seat: Seat, config: PolicyConfig, source: Pretrained, with_reference: bool
    ) -> None:
        if seat.device.type == "cuda":
            torch.cuda.set_device(seat.device)
            keep_caches()
        if seat.engines_share:
            stay_out_of(seat.engines_share, seat.device)
        dist.init_process_group(
            "cpu:gloo,cuda:nccl" if seat.device.type == "cuda" else "gloo",
            seat.rendezvous,
            timedelta(days=7),  # The controller ends a hang, at cluster.hang_timeout_seconds.
            seat.world_size,
            seat.rank,
        )
        super().__init__(config, source, seat.device, with_reference)
        self._parking = HostParking()
        self._buckets: Iterator[Bucket] | None = None

    def device_name(self) -> str:
        return torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else "CPU"

    def shares_prompts(self) -> bool:
        return self.model.shares_prompts

    def kernels(self) -> str:
        return describe(self.config, self.model, self.device)

    def tokens_that_fit(self) -> int:
        return tokens_that_fit(self.model, self.config, self.device)

    def warm_up(self, tokens: int) -> None:
        """Compile and tune, by a pass over about `tokens` that changes nothing."""
        length = self.config.max_total_sequence_length
        ids = torch.arange(length) % self.model.config.vocab_size
        samples = [ids.roll(it) for it in range(max(1, tokens // length))]
        row = self.model.pack(samples, [torch.arange(length) > 0] * len(samples))
        output = self.model(row, chunk_size=self.config.logprob_chunk_size)
        output.logprobs.sampled.sum().backward()
        self.model.zero_grad()
        self._watch.clear()

    def finish_step(self) -> None:
        self.schedule.advance()

    def connect(self, broadcast: Broadcast | None, tenants: int) -> None:
        self._sender = Sender(broadcast, tenants, dist.get_rank(), self.device)

    def offer_weights(self, bucket_bytes: int) -> Parcel | None:
        """The next bucket of a sync, or None after its last."""
        self._buckets = self._buckets or in_buckets(self.weights(), bucket_bytes)
        bucket = next(self._buckets, None)
        return self._sender.offer(bucket) if bucket else None

    def send_weights(self) -> None:
        self._sender.send()

    def release_weights(self) -> None:
        """Once the generator has loaded them all."""
        self._buckets = None
        self._sender.release()

    def make_room(self, share: float, keep_weights: bool) -> bool:
        """Move state to the host until `share` of the GPU is free. Returns whether any moved."""
        moments = [value for entry in self.optimizer.state.values() for value in entry.values()]
        reference = list(self.reference.parameters()) if self.reference else []
        weights = [] if keep_weights else list(self.model.parameters())
        moved = False
        torch.cuda.empty_cache()
        for tensors in (moments, reference, weights):
            if tensors and not leaves_room(share, self.device):
                self._parking.park(t for t in tensors if torch.is_tensor(t) and t.is_cuda)
                torch.cuda.empty_cache()
                moved = True
        return moved

    def take_room_back(self) -> None:
        self._parking.restore()
