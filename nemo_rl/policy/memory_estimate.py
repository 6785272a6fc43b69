"""The GPU memory that one rank needs in order to train, worked out from shapes alone."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import nn

from nemo_rl.config.policy import PolicyConfig
from nemo_rl.kernels.logits import tokens_per_chunk
from nemo_rl.kernels.selection import compiles_blocks
from nemo_rl.models.causal_lm import CausalLM
from nemo_rl.models.costs import Costs
from nemo_rl.parallel.shards import local
from nemo_rl.parallel.single_rank import stays_gathered
from nemo_rl.parallel.vocabulary import keeps_logits
from nemo_rl.policy.optimizer import moments

_GPU = torch.device("cuda")
_MASTER = torch.float32.itemsize  # Of weights, gradients, moments, and logits.


@dataclass(frozen=True)
class RankParameterCounts:
    """One rank's part of a parallelized model, in numbers of parameters."""

    costs: Costs
    held: int
    """After every axis, FSDP included."""
    frozen: int
    """Those of `held` that have no gradient."""
    blocks: list[int]
    """As FSDP gathers them."""
    outside_blocks: int
    """The embedding, the head and the last norm, which FSDP gathers together."""
    head_rows: int
    """Those that this TP rank computes with, padding included."""
    largest_whole: int
    """Of a weight that no axis has cut, as a sync sends it."""

    @classmethod
    def of(cls, model: CausalLM) -> "RankParameterCounts":
        def size(module: nn.Module) -> int:
            return sum(weight.numel() for weight in module.parameters())

        return cls(
            model.costs,
            held=sum(local(weight).numel() for weight in model.parameters()),
            frozen=sum(local(it).numel() for it in model.parameters() if not it.requires_grad),
            blocks=[*map(size, model.blocks)],
            outside_blocks=size(model) - sum(map(size, [*model.blocks, *model.tower_units[-1:]])),
            head_rows=len(model.vocabulary_tables[-1].get_parameter("weight")),
            largest_whole=max(math.prod(piece.shape) for piece in model.shard_specs.values()),
        )


class PersistentBytes(NamedTuple):
    """Bytes that last from one micro-batch to the next."""

    weights: int
    gradients: int
    optimizer: int
    reference: int

    def on_gpu(self, config: PolicyConfig) -> "PersistentBytes":
        return PersistentBytes(0, 0, 0, 0) if config.dtensor_cfg.cpu_offload else self


class TransientBytes(NamedTuple):
    """Bytes that a micro-batch holds besides, at one moment."""

    gathered: int
    """Weights in the compute dtype, and their gradients on the way to being reduced."""
    activations: int


def persistent_bytes(
    share: RankParameterCounts, config: PolicyConfig, with_reference: bool
) -> PersistentBytes:
    master, trained = _MASTER * share.held, _MASTER * (share.held - share.frozen)
    reference = itemsize(config) * share.held if with_reference else 0
    if share.costs.is_frozen:  # The base needs no master weights, and is its own reference.
        master, reference = trained + itemsize(config) * share.frozen, 0
    return PersistentBytes(master, trained, moments(config.optimizer) * trained, reference)


def transient_bytes(
    share: RankParameterCounts, config: PolicyConfig, ranks: int, tokens: int
) -> list[TransientBytes]:
    """At the fullest moments of a backward pass over `tokens`: head, blocks and embedding."""
    layout, size = config.layout, itemsize(config)
    compiled = compiles_blocks(_GPU, getattr(torch, config.precision))
    # Compiled code keeps less by computing it again, which it cannot across another's kernel.
    in_pieces = config.fp8_cfg.enabled or config.backend.linear == "te"
    kept, passing = share.costs.activations(layout, compiled and not in_pieces)
    head = share.head_rows * share.costs.width
    if stays_gathered(layout, ranks) and not share.costs.is_frozen:
        gathered, per_weight = size * share.held, size
        at_the_end = size * (share.outside_blocks + 2 * head)
    else:
        # A gradient is copied to float32 to be reduced, while the next block is gathered.
        gathered, per_weight = size * share.outside_blocks, 2 * size + _MASTER
        at_the_end = (size + _MASTER) * share.outside_blocks + size * head
    if share.costs.is_frozen:  # The adapters' gradients are too small to count.
        head, at_the_end, per_weight = 0, 0, 2 * size
    if config.fp8_cfg.is_native:
        # Transformer Engine keeps each weight for the backward pass, by rows and by columns.
        narrow = [share.blocks[it] for it in config.fp8_cfg.covers(len(share.blocks))]
        gathered += 2 * (max(narrow) if layout.activation_checkpointing else sum(narrow))
        if config.backend.te_op_fuser:  # It keeps its copy of gate and up, checkpointed or not.
            gathered += size * sum(narrow) * 2 // 3

    in_head = _in_head(share, config, tokens // layout.context_parallel_size)
    return [
        TransientBytes(
            gathered + in_head.gathered, int(size * tokens * kept) + in_head.activations
        ),
        *(
            TransientBytes(
                gathered + size * head + per_weight * weights, int(size * tokens * (kept + more))
            )
            for weights, more in set(zip(share.blocks, passing, strict=True))
        ),
        TransientBytes(at_the_end, 0),
    ]


def _in_head(share: RankParameterCounts, config: PolicyConfig, targets: int) -> TransientBytes:
    size, rows, width = itemsize(config), share.head_rows, share.costs.width
    chunk = min(targets, config.logprob_chunk_size or tokens_per_chunk(_GPU, rows))
    inputs_and_logits = 3 * size * targets * width + _MASTER * chunk * rows
    if keeps_logits(config.layout, _GPU, config.logprob_chunk_size):
        return TransientBytes(0, inputs_and_logits + size * targets * rows)
    gradient = 0 if share.costs.is_frozen else _MASTER * rows * width
    gradient_and_last_block = gradient + size * share.blocks[-1]
    return TransientBytes(gradient_and_last_block, inputs_and_logits + size * chunk * rows)


def itemsize(config: PolicyConfig) -> int:
    dtype: torch.dtype = getattr(torch, config.precision)
    return dtype.itemsize
