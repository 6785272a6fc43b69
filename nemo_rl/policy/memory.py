"""This module sizes micro-batches to fit a GPU's memory, and makes room there for the generator."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from nemo_rl.config.policy import PolicyConfig
from nemo_rl.emulation import gpus_on_card, memory_info
from nemo_rl.models.causal_lm import CausalLM
from nemo_rl.parallel.shards import local
from nemo_rl.policy.memory_estimate import RankParameterCounts, persistent_bytes, transient_bytes

_GIB = 2**30
_CONTEXT = _GIB  # CUDA's context takes this much of a GPU.
_NCCL = 2 * _GIB  # NCCL's buffers take this much, if there are several ranks.
SYNC_MARGIN = 2 * _GIB  # An offload leaves this much more free, for the weight sync.
# Activations are planned to fill this fraction of their room. The rest is for the estimate's error,
# for uneven routing, and for gaps between allocations.
_FILLED = 0.75
_FULL_SPEED_TOKENS = 8192  # This many tokens keep a GPU near its full speed.
_LARGEST_AUTO_BUDGET = 65_536  # Even a model of 135M then keeps the GPU busier than the host.


class TokenBudgets(NamedTuple):
    """These limit a micro-batch's tokens, in training and in a forward-only pass (`logprob`)."""

    train: int
    logprob: int


def token_budgets(config: PolicyConfig, fitting: int | None) -> TokenBudgets:
    """Return the micro-batches' token budgets that `config` asks for.

    `fitting` is how many tokens a GPU has room to train on, or None on a CPU.

    With `sequence_packing` or `dynamic_batching` on, a budget that is given as a number is used as
    it is. On a GPU, "auto" becomes `fitting`, but at least one sample of full length.

    For "auto" on a CPU, and whenever `sequence_packing` and `dynamic_batching` are both off, a
    budget is `max_total_sequence_length` times `train_micro_batch_size`. If `logprob_batch_size` is
    set, it replaces `train_micro_batch_size` in the forward-only budget.

    Where a row is a pair, each of those samples of full length stands for two.

    The fused dispatcher's buffers are as large in a forward-only pass as in training, so with it
    the forward-only budget is at most the other.
    """
    length = config.max_row_tokens
    configured = config.token_budgets
    train = length * config.train_micro_batch_size
    logprob = length * (config.logprob_batch_size or config.train_micro_batch_size)
    if configured is not None:
        if fitting is not None:
            train = logprob = max(length, fitting)
        if configured.train_mb_tokens != "auto":
            train = configured.train_mb_tokens
        if configured.logprob_mb_tokens != "auto":
            logprob = configured.logprob_mb_tokens
    return TokenBudgets(train, min(logprob, train) if config.layout.fuses_dispatch else logprob)


def overhead(ranks: int) -> int:
    """Estimate the bytes of GPU memory that a worker holds outside torch's allocator."""
    return _CONTEXT + _NCCL if ranks > 1 else _CONTEXT


def tokens_in(room: int, counts: RankParameterCounts, config: PolicyConfig, ranks: int) -> int:
    """Estimate the tokens of the largest micro-batch that can be trained in `room` bytes.

    For a model that only predicts, the micro-batch is that of a forward pass.

    A micro-batch is cut into one slice for each CP rank, and with SP, for each TP rank as well. The
    result is the number of slices times the length of one slice. That length is rounded down to a
    power of two, so that runs with slightly different free memory usually get the same result. It
    is at most `_LARGEST_AUTO_BUDGET` tokens, and at least 1 even if 1 does not fit.
    """
    layout = config.layout
    tokens = _LARGEST_AUTO_BUDGET
    slices = layout.cp_tp_size if layout.sequence_parallel else layout.context_parallel_size
    while tokens > 1 and any(
        peak.gathered + peak.activations / _FILLED > room
        for peak in transient_bytes(counts, config, ranks, slices * tokens)
    ):
        tokens //= 2
    return slices * tokens


def bytes_to_come(model: CausalLM, config: PolicyConfig) -> int:
    """Estimate the GPU memory that a model's gradients and optimizer state will take."""
    state = persistent_bytes(RankParameterCounts.of(model), config, with_reference=False)
    return state.on_gpu(config).gradients + state.on_gpu(config).optimizer


def tokens_that_fit(
    model: CausalLM, config: PolicyConfig, device: torch.device, reserved: int = 0
) -> int:
    """Return the estimate of `tokens_in` for the memory that is now free on `device`.

    Call this before the first update: it sets aside room for gradients and optimizer state, and
    `reserved` bytes for those of other models.
    """
    counts = RankParameterCounts.of(model)
    ranks = model.mesh.all_stages.size
    free, total = memory_info(device)
    allowed = int(torch.cuda.get_per_process_memory_fraction(device) * gpus_on_card() * total)
    # NCCL has yet to take its buffers. A cap on the allocator already leaves room for them.
    free = min(free - (overhead(ranks) - _CONTEXT), allowed - torch.cuda.memory_reserved(device))
    return tokens_in(free - bytes_to_come(model, config) - reserved, counts, config, ranks)


def trains_at_full_speed_in(
    room: int, counts: RankParameterCounts, config: PolicyConfig, ranks: int
) -> bool:
    """Return whether `room` bytes are enough to train on the larger of the two token budgets.

    A budget of "auto" is taken to be `_FULL_SPEED_TOKENS`. There must also be room for one sample
    of full length. `room` is what is left after the weights, gradients and optimizer state.
    """
    needed = max(*token_budgets(config, _FULL_SPEED_TOKENS), config.max_row_tokens)
    return tokens_in(room, counts, config, ranks) >= needed


def cap_memory_fraction(engine_fraction: float, ranks: int, device: torch.device) -> None:
    """Limit this worker's torch allocator, so that it leaves `engine_fraction` of GPU memory.

    That memory belongs to colocated engines that never sleep. With no limit, torch would cache
    memory until none was free. The limit also leaves room for what the worker holds outside the
    allocator: CUDA's context, and NCCL's buffers if `ranks` is above 1. On an emulated GPU, all
    this is counted within the worker's share of the card.
    """
    outside = overhead(ranks) / memory_info(device)[1]
    fraction_of_card = (1 - engine_fraction - outside) / gpus_on_card()
    torch.cuda.set_per_process_memory_fraction(fraction_of_card, device)


def leaves_room(fraction: float, device: torch.device) -> bool:
    """Return whether `fraction` of the GPU is free, and `SYNC_MARGIN` more."""
    free, total = memory_info(device)
    return bool(free >= fraction * total + SYNC_MARGIN)


class CpuOffload:
    """This moves tensors' data to host memory and back. References to the tensors stay valid."""

    def __init__(self) -> None:
        self._offloaded: list[tuple[torch.UntypedStorage, torch.UntypedStorage]] = []

    def offload(self, tensors: Iterable[Tensor]) -> None:
        """Copy each tensor's storage to the host, and free it on its device.

        The tensors must not be used until `restore`. One that is already offloaded is skipped.
        """
        for tensor in tensors:
            storage = local(tensor).untyped_storage()
            if storage.nbytes():
                host = torch.empty(storage.nbytes(), dtype=torch.uint8, pin_memory=tensor.is_cuda)
                self._offloaded.append((storage, host.untyped_storage().copy_(storage)))
                storage.resize_(0)

    def restore(self) -> None:
        """Put back the data of every tensor that was offloaded."""
        while self._offloaded:
            storage, host = self._offloaded.pop()
            storage.resize_(host.nbytes())
            storage.copy_(host)
