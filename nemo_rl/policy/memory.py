"""Fitting into a device's memory: token budgets, and making room for the generator."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from nemo_rl.config.policy import PolicyConfig
from nemo_rl.models.causal_lm import CausalLM
from nemo_rl.parallel.shards import local
from nemo_rl.policy.memory_estimate import RankParameterCounts, persistent_bytes, transient_bytes

_GIB = 2**30
_CONTEXT, _NCCL = _GIB, 2 * _GIB
# The rest is for the estimate's error, for uneven routing, and for gaps between allocations.
_FILLED = 0.75
_BUSY = 8192  # Tokens that keep a GPU near its full speed.
_LARGEST_AUTO_BUDGET = 65_536  # Even a model of 135M then keeps the GPU busier than the host.


class TokenBudgets(NamedTuple):
    train: int
    logprob: int


def token_budgets(config: PolicyConfig, fitting: int | None) -> TokenBudgets:
    """`fitting` is how many tokens a GPU has room to train on, or None on a CPU."""
    length, stated = config.max_total_sequence_length, config.token_budgets
    train = length * config.train_micro_batch_size
    logprob = length * (config.logprob_batch_size or config.train_micro_batch_size)
    if stated is None:
        return TokenBudgets(train, logprob)
    if fitting is not None:
        train = logprob = max(length, fitting)
    return TokenBudgets(
        train if stated.train_mb_tokens == "auto" else stated.train_mb_tokens,
        logprob if stated.logprob_mb_tokens == "auto" else stated.logprob_mb_tokens,
    )


def overhead(ranks: int) -> int:
    """Bytes that a worker holds outside torch's allocator."""
    return _CONTEXT + _NCCL * (ranks > 1)


def tokens_in(room: int, share: RankParameterCounts, config: PolicyConfig, ranks: int) -> int:
    """The micro-batch for `room` bytes: a power of two for each slice, so that runs agree."""
    layout, tokens = config.layout, _LARGEST_AUTO_BUDGET
    slices = layout.cp_tp_size if layout.sequence_parallel else layout.context_parallel_size
    while tokens > 1 and any(
        it.gathered + it.activations / _FILLED > room
        for it in transient_bytes(share, config, ranks, slices * tokens)
    ):
        tokens //= 2
    return slices * tokens


def tokens_that_fit(model: CausalLM, config: PolicyConfig, device: torch.device) -> int:
    """Call it before the first update."""
    share, ranks = RankParameterCounts.of(model), model.mesh.stage.size
    coming = persistent_bytes(share, config, with_reference=False).on_gpu(config)
    free, total = torch.cuda.mem_get_info(device)
    allowed = int(torch.cuda.get_per_process_memory_fraction(device) * total)
    free = min(free, allowed - torch.cuda.memory_reserved(device))
    room = free - coming.gradients - coming.optimizer - (overhead(ranks) - _CONTEXT)
    return tokens_in(room, share, config, ranks)


def trains_at_full_speed_in(
    room: int, share: RankParameterCounts, config: PolicyConfig, ranks: int
) -> bool:
    """`room` is what the trainer's lasting state leaves."""
    needed = max(*token_budgets(config, _BUSY), config.max_total_sequence_length)
    return tokens_in(room, share, config, ranks) >= needed


def cap_memory_fraction(share: float, device: torch.device) -> None:
    """For engines that stay awake. Left alone, torch would cache memory until none was free."""
    context = _CONTEXT / torch.cuda.mem_get_info(device)[1]
    torch.cuda.set_per_process_memory_fraction(1 - share - context, device)


def leaves_room(share: float, device: torch.device) -> bool:
    """Whether `share` of the GPU's memory is free, with some to spare for a weight sync."""
    free, total = torch.cuda.mem_get_info(device)
    return bool(free >= share * total + 2 * _GIB)


class CpuOffload:
    """Holds tensors' contents in host memory. The tensors, and all references to them, remain."""

    def __init__(self) -> None:
        self._parked: list[tuple[torch.UntypedStorage, torch.UntypedStorage]] = []

    def offload(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            storage = local(tensor).untyped_storage()
            if storage.nbytes():
                host = torch.empty(storage.nbytes(), dtype=torch.uint8, pin_memory=tensor.is_cuda)
                self._parked.append((storage, host.untyped_storage().copy_(storage)))
                storage.resize_(0)

    def restore(self) -> None:
        while self._parked:
            storage, host = self._parked.pop()
            storage.resize_(host.nbytes())
            storage.copy_(host)
