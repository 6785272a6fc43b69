"""The trainer as a Ray actor holds it: with a process group, and a way to hand over its weights."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

from nemo_rl.config.policy import PolicyConfig
from nemo_rl.hf.pretrained import HfCheckpoint
from nemo_rl.kernels.compiling import keep_caches
from nemo_rl.policy.backends import describe
from nemo_rl.policy.memory import CpuOffload, cap_memory_fraction, leaves_room, tokens_that_fit
from nemo_rl.policy.trainer import Trainer
from nemo_rl.weight_sync.buckets import Bucket, in_buckets
from nemo_rl.weight_sync.transports import BucketHandle, Sender, SenderConfig


@dataclass(frozen=True)
class RankInfo:
    rendezvous: str
    rank: int
    world_size: int
    device: torch.device
    engine_memory_fraction: float = 0
    """Of the GPU, which engines hold at all times."""


class PolicyWorker(Trainer):
    def __init__(
        self, rank_info: RankInfo, config: PolicyConfig, source: HfCheckpoint, with_reference: bool
    ) -> None:
        if rank_info.device.type == "cuda":
            torch.cuda.set_device(rank_info.device)
            keep_caches()
        if rank_info.engine_memory_fraction:
            cap_memory_fraction(rank_info.engine_memory_fraction, rank_info.device)
        dist.init_process_group(
            "cpu:gloo,cuda:nccl" if rank_info.device.type == "cuda" else "gloo",
            rank_info.rendezvous,
            timedelta(days=7),  # The controller ends a hang, at cluster.hang_timeout_seconds.
            rank_info.world_size,
            rank_info.rank,
        )
        super().__init__(config, source, rank_info.device, with_reference)
        self._cpu_offload = CpuOffload()
        self._buckets: Iterator[Bucket] | None = None

    def device_name(self) -> str:
        return torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else "CPU"

    def shares_prefixes(self) -> bool:
        return self.model.shares_prefixes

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

    def connect(self, sender_config: SenderConfig) -> None:
        self._sender = Sender(sender_config, dist.get_rank(), self.device)

    def close(self) -> None:
        """Leave the process group, so that another run can start in this process."""
        dist.destroy_process_group()

    def next_bucket(self, bucket_bytes: int) -> BucketHandle | None:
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

    def offload(self, share: float, keep_weights: bool) -> bool:
        """Move state to the host until `share` of the GPU is free. Returns whether any moved."""
        moments = [value for entry in self.optimizer.state.values() for value in entry.values()]
        reference = list(self.reference.parameters()) if self.reference else []
        weights = [] if keep_weights else list(self.model.parameters())
        moved = False
        torch.cuda.empty_cache()
        for tensors in (moments, reference, weights):
            if tensors and not leaves_room(share, self.device):
                self._cpu_offload.offload(t for t in tensors if torch.is_tensor(t) and t.is_cuda)
                torch.cuda.empty_cache()
                moved = True
        return moved

    def onload(self) -> None:
        self._cpu_offload.restore()
