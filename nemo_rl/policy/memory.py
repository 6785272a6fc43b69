"""Fitting into a device's memory: token budgets, and making room for the generator."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from nemo_rl.config.policy import PolicyConfig
from nemo_rl.models.causal_lm import CausalLM
from nemo_rl.parallel.pieces import local

_GIB = 2**30
_LARGEST_AUTO_BUDGET = 32_768  # Beyond this a GPU is no busier.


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


def tokens_that_fit(model: CausalLM, device: torch.device) -> int:
    """A power of two for each slice, so that runs agree. Call it before the first update."""
    on_device = [local(weight) for weight in model.parameters() if weight.device.type == "cuda"]
    gradients_and_moments = 3 * sum(weight.nbytes for weight in on_device)
    block = max(sum(weight.numel() for weight in block.parameters()) for block in model.blocks)
    gathered = 16 * (model.costs.head_size // model.mesh.tp.size + block)
    logits = 3 * _GIB
    room = torch.cuda.mem_get_info(device)[0] - gradients_and_moments - gathered - logits
    layout = model.mesh.layout
    per_token = model.costs.activation_bytes_per_token(
        getattr(torch, layout.precision).itemsize, layout.activation_checkpointing
    )
    tokens = max(int(0.8 * room / per_token), 1)
    slices = layout.ranks_per_row if layout.sequence_parallel else layout.context_parallel_size
    return slices * min(1 << (tokens.bit_length() - 1), _LARGEST_AUTO_BUDGET)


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
