"""Fitting into a device's memory: token budgets, and making room for the generator."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from nemo_rl.config.policy import PolicyConfig
from nemo_rl.kernels.paths import compiles_blocks
from nemo_rl.models.causal_lm import CausalLM
from nemo_rl.models.costs import Costs
from nemo_rl.parallel.one_rank import stays_gathered
from nemo_rl.parallel.pieces import local
from nemo_rl.parallel.vocabulary import keeps_logits

_GIB = 2**30
_CHUNK_OF_LOGITS = 3 * _GIB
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


def tokens_that_fit(model: CausalLM, config: PolicyConfig, device: torch.device) -> int:
    """A power of two for each slice, so that runs agree. Call it before the first update."""
    on_device = [local(weight) for weight in model.parameters() if weight.device.type == "cuda"]
    gradients_and_moments = 3 * sum(weight.nbytes for weight in on_device)
    block = max(sum(weight.numel() for weight in block.parameters()) for block in model.blocks)
    gathered = 16 * (model.costs.head_size // model.mesh.tp.size + block)
    if stays_gathered(config.layout, dist.get_world_size()):
        gathered += 2 * model.costs.parameters
    free, total = torch.cuda.mem_get_info(device)
    allowed = int(torch.cuda.get_per_process_memory_fraction(device) * total)
    free = min(free, allowed - torch.cuda.memory_reserved(device))
    return _tokens_in(free - gradients_and_moments - gathered, model.costs, config)


def trains_at_full_speed_in(memory: int, costs: Costs, config: PolicyConfig, ranks: int) -> bool:
    """A cautious guess, before any worker has started, at whether `memory` bytes are plenty."""
    # Weights, gradients and two moments in float32; a gathered copy and a reference in bfloat16.
    shards = ranks // config.layout.dp_replicate_size
    state = 20 * costs.parameters // shards + 16 * costs.head_size + 2 * _GIB
    needed = max(*token_budgets(config, _BUSY), config.max_total_sequence_length)
    return _tokens_in(memory - state, costs, config) >= needed


def bytes_per_token(costs: Costs, config: PolicyConfig) -> int:
    """Of a micro-batch that trains on a GPU."""
    layout, gpu = config.layout, torch.device("cuda")
    dtype: torch.dtype = getattr(torch, layout.precision)
    numbers = costs.activations_per_token(
        layout.activation_checkpointing, compiles_blocks(gpu, dtype)
    )
    if keeps_logits(layout, gpu, config.logprob_chunk_size):
        numbers += costs.vocab_size
    return dtype.itemsize * numbers


def _tokens_in(room: float, costs: Costs, config: PolicyConfig) -> int:
    layout = config.layout
    per_token = bytes_per_token(costs, config)
    tokens = max(int(0.8 * (room - _CHUNK_OF_LOGITS) / per_token), 1)
    slices = layout.ranks_per_row if layout.sequence_parallel else layout.context_parallel_size
    return slices * min(1 << (tokens.bit_length() - 1), _LARGEST_AUTO_BUDGET)


def stay_out_of(share: float, device: torch.device) -> None:
    """For engines that stay awake. Left alone, torch would cache memory until none was free."""
    context = _GIB / torch.cuda.mem_get_info(device)[1]
    torch.cuda.set_per_process_memory_fraction(1 - share - context, device)


def leaves_room(share: float, device: torch.device) -> bool:
    """Whether `share` of the GPU's memory is free, with some to spare for a weight sync."""
    free, total = torch.cuda.mem_get_info(device)
    return bool(free >= share * total + 2 * _GIB)


class HostParking:
    """Holds tensors' contents in host memory. The tensors, and all references to them, remain."""

    def __init__(self) -> None:
        self._parked: list[tuple[torch.UntypedStorage, torch.UntypedStorage]] = []

    def park(self, tensors: Iterable[Tensor]) -> None:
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
