"""This module estimates the GPU memory that one rank needs to train, from shapes alone."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import nn

from nemo_rl.config.muon import MUON
from nemo_rl.config.policy import PolicyConfig
from nemo_rl.kernels.logits import tokens_per_chunk
from nemo_rl.kernels.selection import compiles_blocks
from nemo_rl.models.causal_lm import CausalLM
from nemo_rl.models.costs import Costs, TowerCosts
from nemo_rl.models.matrices import hidden_matrices
from nemo_rl.parallel.dispatch.window import WINDOW_BYTES
from nemo_rl.parallel.fused_matmuls import WORKSPACE_BYTES
from nemo_rl.parallel.layout import Layout
from nemo_rl.parallel.schedule import warm_up_passes
from nemo_rl.parallel.shards import local
from nemo_rl.parallel.single_rank import stays_gathered
from nemo_rl.parallel.vocabulary import keeps_logit_gradients
from nemo_rl.policy.muon import workspace_bytes
from nemo_rl.policy.optimizer import moments

_GPU = torch.device("cuda")
_MASTER = torch.float32.itemsize  # Master weights, gradients, moments and logits have this size.
# Random routers send most tokens to the same few experts, so the busiest EP rank is planned to get
# this many times the mean.
_RANDOM_ROUTER_LOAD = 5


@dataclass(frozen=True)
class RankParameterCounts:
    """These are the numbers of parameters on one rank of a parallelized model."""

    costs: Costs
    held: int
    """The rank stores this many parameters, after every axis has sharded them, FSDP included."""
    frozen: int
    """This many of the `held` parameters get no gradient."""
    blocks: list[int]
    """This is the number of parameters in each block, once FSDP has all-gathered it.

    The blocks of an MTP head that is trained come last.
    """
    outside_blocks: int
    """The embedding, head and last norm have this many parameters, once FSDP has gathered them."""
    head_rows: int
    """This TP rank computes logits for this many tokens of the vocabulary, padding included.

    It is 0 on a pipeline stage that has no head, and with a score head.
    """
    largest_full_weight: int
    """This is the number of elements in the largest unsharded weight, as a weight sync sends it."""
    block_numbers: list[int]
    """These are the places of `blocks` in the whole model. An MTP head's have none."""
    all_blocks: int
    """The whole model has this many blocks."""
    in_flight: float = 1
    """A pipeline stage holds the activations of this many micro-batches at its peak."""
    in_matrices: int = 0
    """This many of the `held` parameters are in the trained matrices that Muon would step."""
    largest_matrix: int = 0
    """The largest of those has this many elements, unsharded. Each expert's counts on its own."""

    @property
    def only_predicts(self) -> bool:
        """It is true if no weight is trained, so that the model has no backward pass."""
        return self.frozen == self.held

    @classmethod
    def of(cls, model: CausalLM) -> "RankParameterCounts":
        def size(module: nn.Module) -> int:
            return sum(weight.numel() for weight in module.parameters())

        numbers = [number for part in model.parts for number in part.blocks]
        costs = replace(
            model.costs,
            saved_activations=model.costs.saved_on_stage(numbers, model.parts[-1].is_last),
            tower=TowerCosts() if model.tower is None else model.costs.tower,
        )
        tables, pp, parts = model.vocabulary_tables, model.mesh.pp, len(model.parts)
        has_head = model.parts[-1].is_last and model.score is None
        matrices = hidden_matrices(model)
        blocks = [*model.blocks, *model.mtp_blocks]
        return cls(
            costs,
            held=sum(local(weight).numel() for weight in model.parameters()),
            frozen=sum(
                local(weight).numel() for weight in model.parameters() if not weight.requires_grad
            ),
            blocks=[*map(size, blocks)],
            outside_blocks=size(model) - sum(map(size, [*blocks, *model.tower_units[-1:]])),
            head_rows=len(tables[-1].get_parameter("weight")) if has_head else 0,
            largest_full_weight=max(math.prod(spec.shape) for spec in model.shard_specs.values()),
            block_numbers=numbers,
            all_blocks=model.dimensions.blocks,
            in_flight=(warm_up_passes(pp.rank, pp.size, parts) + 1) / parts,
            in_matrices=sum(local(model.get_parameter(name)).numel() for name in matrices),
            largest_matrix=max(
                (math.prod(model.shard_specs[name].shape[-2:]) for name in matrices), default=0
            ),
        )


class PersistentBytes(NamedTuple):
    """These bytes stay allocated from one micro-batch to the next."""

    weights: int
    gradients: int
    optimizer: int
    reference: int
    side_models: int = 0
    """These are the weights of frozen side models. A trained one counts in the other fields."""

    def on_gpu(self, config: PolicyConfig) -> "PersistentBytes":
        """Return the bytes that are on the GPU: all of them, or zeros under `cpu_offload`."""
        return PersistentBytes(0, 0, 0, 0) if config.dtensor_cfg.cpu_offload else self


class TransientBytes(NamedTuple):
    """A micro-batch holds these bytes at one moment, on top of the persistent ones."""

    gathered: int
    """These hold all-gathered weights in the compute dtype, and gradients not yet reduced."""
    activations: int


def persistent_bytes(
    counts: RankParameterCounts, config: PolicyConfig, with_reference: bool
) -> PersistentBytes:
    """Estimate the bytes of one rank's weights, gradients, optimizer state and reference model.

    The reference counts only if `with_reference` is true. Under LoRA it takes no bytes even then,
    since it is the policy with its adapters off.
    """
    if counts.only_predicts:
        return PersistentBytes(0, 0, 0, 0, side_models=itemsize(config) * counts.held)
    master = _MASTER * counts.held
    trained = _MASTER * (counts.held - counts.frozen)
    reference = itemsize(config) * counts.held if with_reference else 0
    if counts.costs.is_frozen:  # The base needs no master weights, and is its own reference.
        master = trained + itemsize(config) * counts.frozen
        reference = 0
    optimizer = moments(config.optimizer) * trained
    if config.optimizer.name == MUON:
        optimizer -= _MASTER * counts.in_matrices
    return PersistentBytes(master, trained, optimizer, reference)


def transient_bytes(
    counts: RankParameterCounts, config: PolicyConfig, ranks: int, tokens: int
) -> list[TransientBytes]:
    """Estimate one rank's bytes at each peak of a backward pass over a micro-batch.

    `tokens` is the size of the whole micro-batch, before CP or SP cuts it. The list has one peak in
    the head, one for each kind of block, and one in the embedding. A model that only predicts has
    the peaks of a forward pass instead.
    """
    if counts.only_predicts:
        return _in_a_forward_pass(counts, config, tokens)
    layout = config.layout
    size = itemsize(config)
    compiled = compiles_blocks(_GPU, getattr(torch, config.precision))
    # Compiled code keeps fewer activations because it recomputes some, which it cannot do across
    # another library's kernel.
    has_outside_kernels = config.fp8_cfg.enabled or config.backend.linear == "te"
    load = min(_RANDOM_ROUTER_LOAD, layout.expert_parallel_size) if config.init == "random" else 1
    torch_experts = config.backend.experts == "torch" and not config.fp8_cfg.enabled
    torch_experts &= not config.dtensor_cfg.lora_cfg.adapts_experts
    saved, added_by_block = counts.costs.activations(
        layout, compiled and not has_outside_kernels, load, torch_experts
    )
    in_tower = counts.costs.tower.saved(layout)
    in_blocks = saved - in_tower
    saved = counts.in_flight * in_blocks + _in_flight_in_tower(layout) * in_tower
    of_others = max(saved - in_blocks - in_tower, 0)  # They outlast this micro-batch's pass.
    head = counts.head_rows * counts.costs.width
    stage_size = ranks // layout.pipeline_parallel_size
    if stays_gathered(layout, stage_size) and not counts.costs.is_frozen:
        gathered = size * counts.held
        per_weight = size
        at_the_end = gathered + 2 * size * head
    else:
        # A gradient is copied to float32 to be reduced, while the next block is gathered.
        gathered = size * counts.outside_blocks
        per_weight = 2 * size + _MASTER
        at_the_end = (size + _MASTER) * counts.outside_blocks + size * head
    if counts.costs.is_frozen:  # The adapters' gradients are too small to count.
        head = at_the_end = 0
        per_weight = 2 * size
    if config.fp8_cfg.is_native:
        # Transformer Engine keeps each weight for the backward pass, by rows and by columns.
        covered = config.fp8_cfg.covers(counts.all_blocks)
        sizes = zip(counts.block_numbers, counts.blocks, strict=False)  # No MTP head is in FP8.
        fp8_blocks = [weights if number in covered else 0 for number, weights in sizes]
        all_passes = int(counts.in_flight * sum(fp8_blocks))
        gathered += 2 * (max(fp8_blocks) if layout.activation_checkpointing else all_passes)
        if config.backend.te_op_fuser:  # It keeps its copy of gate and up, checkpointed or not.
            gathered += size * sum(fp8_blocks) * 2 // 3
    if layout.fuses_dispatch:
        gathered += WINDOW_BYTES
        at_the_end += WINDOW_BYTES
    if layout.overlaps_tp:
        gathered += WORKSPACE_BYTES
        at_the_end += WORKSPACE_BYTES
        per_weight += size  # A module's column-parallel weights are copied into one matrix.

    if config.optimizer.name == MUON:  # Its step comes when the last pass has freed its memory.
        replicas = layout.dp_replicate_size
        workspace = workspace_bytes(counts.in_matrices, counts.largest_matrix, replicas)
        buffers = layout.fuses_dispatch * WINDOW_BYTES + layout.overlaps_tp * WORKSPACE_BYTES
        at_the_end = max(at_the_end, workspace + buffers)

    in_head = _in_head(counts, config, tokens // layout.context_parallel_size)
    return [
        TransientBytes(
            gathered + in_head.gathered, int(size * tokens * saved) + in_head.activations
        ),
        *(
            TransientBytes(
                gathered + size * head + per_weight * weights, int(size * tokens * (saved + added))
            )
            for weights, added in set(zip(counts.blocks, added_by_block, strict=True))
        ),
        TransientBytes(at_the_end, int(size * tokens * of_others)),
    ]


def _in_a_forward_pass(
    counts: RankParameterCounts, config: PolicyConfig, tokens: int
) -> list[TransientBytes]:
    """Estimate the peaks of a pass with gradients off: one in the head, and one in the blocks.

    A block is taken to hold at once all the activations that it would save in training.
    """
    layout, size = replace(config.layout, activation_checkpointing=False), itemsize(config)
    _, in_block = counts.costs.activations(layout, compiled=False)
    buffers = WINDOW_BYTES if layout.fuses_dispatch else 0
    buffers += WORKSPACE_BYTES if layout.overlaps_tp else 0
    # FSDP copies the weights that it has gathered out of its buffer, and gathers the next block's.
    outside = size * counts.outside_blocks
    gathered = max(2 * outside, outside + 3 * size * max(counts.blocks))
    peaks = [TransientBytes(buffers + gathered, int(size * tokens * max(in_block)))]
    if rows := counts.head_rows:
        targets = tokens // layout.context_parallel_size
        chunk = min(targets, config.logprob_chunk_size or tokens_per_chunk(_GPU, rows))
        in_head = 3 * size * targets * counts.costs.width + _MASTER * chunk * rows
        peaks.append(TransientBytes(buffers + outside, in_head))
    return peaks


def _in_flight_in_tower(layout: Layout) -> int:
    """Return how many micro-batches' activations the first part, and so a vision tower, holds.

    If stages are interleaved, that is more than the mean of the first stage's parts.
    """
    return layout.pipeline_parallel_size * min(layout.virtual_pipeline_parallel_size, 2)


def _in_head(counts: RankParameterCounts, config: PolicyConfig, targets: int) -> TransientBytes:
    """Estimate what the head adds to the peak, for this many `targets` on one rank."""
    size = itemsize(config)
    vocab_rows = counts.head_rows
    if not vocab_rows:
        return TransientBytes(0, 0)
    width = counts.costs.width
    chunk = min(targets, config.logprob_chunk_size or tokens_per_chunk(_GPU, vocab_rows))
    inputs_and_logits = 3 * size * targets * width + _MASTER * chunk * vocab_rows
    keeps = keeps_logit_gradients(config.layout, _GPU, config.logprob_chunk_size)
    if keeps and not counts.costs.caps_logits:
        return TransientBytes(0, inputs_and_logits + size * targets * vocab_rows)
    gradient = 0 if counts.costs.is_frozen else _MASTER * vocab_rows * width
    gradient_and_last_block = gradient + size * counts.blocks[-1]
    return TransientBytes(gradient_and_last_block, inputs_and_logits + size * chunk * vocab_rows)


def itemsize(config: PolicyConfig) -> int:
    """Return the bytes of one element in the compute dtype."""
    dtype: torch.dtype = getattr(torch, config.precision)
    return dtype.itemsize
