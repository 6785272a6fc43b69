"""`parallelize` turns a model on the meta device into this rank's shard of it."""

from collections.abc import Mapping, Sequence, Set

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._composable import checkpoint

from nemo_rl.kernels import selection
from nemo_rl.kernels.compiling import compiled, mark_inputs_dynamic
from nemo_rl.parallel.collectives import ALONE, Axis
from nemo_rl.parallel.dispatch.fused import FusedDispatcher
from nemo_rl.parallel.experts import RoutedExperts
from nemo_rl.parallel.float32_gather import gather_in_float32
from nemo_rl.parallel.fsdp import (
    allow_view_outputs,
    prefetch_in_backward,
    prefetch_next_block,
    reshard,
    reshard_around_passes,
    shard,
)
from nemo_rl.parallel.fused_matmuls import reserve_workspace
from nemo_rl.parallel.layout import Dimensions, Layout, check_layout
from nemo_rl.parallel.mesh import Mesh, default_group
from nemo_rl.parallel.shards import LocalShard, ShardSpec, ShardSpecs, local
from nemo_rl.parallel.single_rank import divert_gradients, stays_gathered
from nemo_rl.parallel.stages import Part
from nemo_rl.parallel.tensor import SequenceSharded, Split
from nemo_rl.parallel.vocabulary import split_vocabulary


class Parallelizable(nn.Module):
    """This base class declares what `parallelize` reads from a model, and what it adds to it."""

    dimensions: Dimensions
    blocks: Sequence[nn.Module]
    """These are the transformer blocks, which take hidden states [1, tokens, width].

    Each is an FSDP unit, and is also the unit of any activation checkpointing and compilation.
    """
    mtp_blocks: Sequence[nn.Module] = ()
    """These are an MTP head's blocks. They are treated like `blocks`, but belong to no part."""
    splits: Mapping[nn.Module, Split]
    """TP splits these modules. Whatever lies between them must treat each token on its own."""
    vocabulary_tables: Sequence[nn.Module]
    """These are the input embedding and, unless it is tied, the output embedding."""
    tower_units: Sequence[nn.Module] = ()
    """These are a vision tower's blocks, and then the tower itself. Only FSDP shards them."""
    float32_weights: Set[str] = frozenset()
    """FSDP must not cast the weights with these names to the compute dtype."""

    parts: Sequence[Part]
    """`blocks` holds these runs of the whole model's blocks. There is one, unless it is a stage."""
    tied_weight: str | None = None
    """If the stage at the other end of the pipeline has a copy of a weight, this is its name."""

    mesh: Mesh
    """This holds the model's process groups. `parallelize` sets it, and `shard_specs` too."""
    shard_specs: dict[str, ShardSpec]
    """This says how TP or EP has sharded each entry of the state dict."""

    def keep_stage(self, layout: Layout, stage: int) -> None:
        """Remove all that a pipeline stage does not hold, and update the attributes above."""
        raise NotImplementedError

    def local_shards(self) -> dict[str, LocalShard]:
        """Return this rank's shard of each entry of the state dict, as a view of its memory."""
        return {
            name: self.shard_specs[name].local_shard(tensor)
            for name, tensor in self.state_dict().items()
        }

    def zero_grad(self, set_to_none: bool = True) -> None:
        reshard(self)
        super().zero_grad(set_to_none)


def parallelize(
    model: Parallelizable,
    layout: Layout,
    device: torch.device,
    group: dist.ProcessGroup | None = None,
) -> Mesh:
    """Split and shard `model` in place, and give it zeroed memory for the caller to load.

    It also applies any activation checkpointing, and compiles the blocks if they run in bfloat16 on
    a GPU and torch.compile is not turned off. The parameters become DTensors. Their gradients are
    summed over all samples of all ranks, never averaged, so that their scale does not depend on the
    layout. `group` has the ranks that hold the model between them, by default all ranks. With
    pipeline stages, the model keeps only this rank's stage.

    Return the mesh, which is also set as `model.mesh`. A layout that does not fit the ranks or the
    model is refused.
    """
    group = group or default_group()
    check_layout(layout, group.size(), model.dimensions)
    model.mesh = mesh = Mesh.build(layout, "cpu" if device.type == "meta" else device.type, group)
    if mesh.pp.size > 1:
        mesh.connect_stages(model.dimensions.all_kv_heads)
        model.keep_stage(layout, mesh.pp.rank)
    splits = model.splits if mesh.tp.size > 1 else {}
    experts = []
    if mesh.ep.size > 1:
        experts = [module for module in model.modules() if isinstance(module, RoutedExperts)]
    sequence_sharded = {
        module: split
        for module, split in splits.items()
        if isinstance(split, SequenceSharded) and module not in experts
    }

    all_blocks = (*model.blocks, *model.mtp_blocks)

    specs: ShardSpecs = {}
    for table in model.vocabulary_tables:
        specs |= split_vocabulary(table, mesh)
    for module, split in splits.items():
        specs |= split.apply(module, mesh)
    for module in experts:
        specs |= module.shard_over(mesh.ep)
    if layout.overlaps_tp and device.type != "meta":
        reserve_workspace(mesh, device)
    if layout.fuses_dispatch and device.type != "meta":
        dispatcher = FusedDispatcher(mesh, all_blocks, device)
        for module in experts:
            module.dispatcher = dispatcher
    if layout.activation_checkpointing:
        for block in (*all_blocks, *model.tower_units[:-1]):
            checkpoint(block, preserve_rng_state=False)
    if selection.compiles_blocks(device, getattr(torch, layout.precision)):
        _compile(all_blocks, sequence_sharded, experts)

    # FSDP takes the innermost units first, each with the axis that has already split it. Mixers and
    # the tower keep full weights under TP, so FSDP shards them over the TP ranks too.
    units: list[tuple[nn.Module, Axis]] = [(module, mesh.ep) for module in experts]
    units += [(module, ALONE) for module in (*sequence_sharded, *model.tower_units)]
    units += [(module, mesh.tp) for module in (*all_blocks, model)]
    uncast = {_owner_and_attribute(model, name) for name in model.float32_weights}
    for unit, split_over in units:
        specs |= shard(unit, split_over, specs, mesh)
        gather_in_float32(unit, uncast, getattr(torch, layout.precision))
    allow_view_outputs([*experts, *sequence_sharded, *model.tower_units])
    reshard_around_passes(model)
    blocks = iter(model.blocks)
    for part in model.parts:
        of_part = [next(blocks) for _ in part.blocks]
        if experts:
            prefetch_next_block(of_part)
        if mesh.pp.size > 1:
            prefetch_in_backward(of_part)

    _allocate(model, layout, device)
    if stays_gathered(layout, mesh.stage.size):
        divert_gradients([unit for unit, _ in units])
    model.shard_specs = {
        name: specs.get(_owner_and_attribute(model, name)) or ShardSpec(tuple(tensor.shape))
        for name, tensor in model.state_dict().items()
    }
    return mesh


def _compile(
    blocks: Sequence[nn.Module],
    sequence_sharded: Mapping[nn.Module, SequenceSharded],
    sharded_experts: Sequence[RoutedExperts],
) -> None:
    """Compile the `forward` of each block, and the `compute` of experts that EP has sharded.

    `Module.compile` is not used, since it would trace the hooks of FSDP and of checkpointing.
    """
    for block in blocks:
        block.forward = compiled(block.forward, tokens_at=1)
    for mixer, split in sequence_sharded.items():
        mark_inputs_dynamic(mixer, tokens_at=0 if split.is_flat else 1)
    for experts in sharded_experts:
        mark_inputs_dynamic(experts, tokens_at=0)
        experts.compute = compiled(experts.compute)  # type: ignore[method-assign]


def _owner_and_attribute(model: nn.Module, name: str) -> tuple[nn.Module, str]:
    owner, _, attribute = name.rpartition(".")
    return model.get_submodule(owner), attribute


def _allocate(model: nn.Module, layout: Layout, device: torch.device) -> None:
    """Give the parameters zeroed memory, and move the buffers to `device`.

    The parameters go to the host under `cpu_offload`, and otherwise to `device`. Buffers keep their
    values, since some of them, such as rotary tables, are in no checkpoint.
    """
    buffers = dict(model.named_buffers(remove_duplicate=False))
    model.to_empty(device="cpu" if layout.cpu_offload else device)
    for weight in model.parameters():
        local(weight).zero_()  # Nothing loads the padding of the vocabulary.
    for name, buffer in buffers.items():
        setattr(*_owner_and_attribute(model, name), buffer.to(device))
