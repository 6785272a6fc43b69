"""`parallelize`: from a model on the meta device to its shards on this rank."""

from collections.abc import Mapping, Sequence, Set

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._composable import checkpoint

from nemo_rl.kernels import selection
from nemo_rl.kernels.compiling import compiled, mark_inputs_dynamic
from nemo_rl.parallel.collectives import ALONE, Axis
from nemo_rl.parallel.experts import RoutedExperts
from nemo_rl.parallel.float32_gather import gather_in_float32
from nemo_rl.parallel.fsdp import reshard, reshard_around_passes, shard
from nemo_rl.parallel.layout import Dimensions, Layout, check_layout
from nemo_rl.parallel.mesh import Mesh, default_stage
from nemo_rl.parallel.shards import LocalShard, ShardSpec, ShardSpecs, local
from nemo_rl.parallel.single_rank import divert_gradients, stays_gathered
from nemo_rl.parallel.tensor import SequenceSharded, Split
from nemo_rl.parallel.vocabulary import split_vocabulary


class Parallelizable(nn.Module):
    """What `parallelize` needs to know of a model, and what it leaves on it."""

    dimensions: Dimensions
    blocks: Sequence[nn.Module]
    """The units that are checkpointed, compiled and gathered. They take [1, tokens, width]."""
    splits: Mapping[nn.Module, Split]
    """Under TP. Whatever lies between these modules must treat each token on its own."""
    vocabulary_tables: Sequence[nn.Module]
    tower_units: Sequence[nn.Module] = ()
    """A vision tower's blocks, and then the tower. Only FSDP splits them."""
    float32_weights: Set[str] = frozenset()
    """The names of weights that FSDP must not cast to the compute dtype."""

    mesh: Mesh
    shard_specs: dict[str, ShardSpec]
    """For each entry of the state dict."""

    def local_shards(self) -> dict[str, LocalShard]:
        """This rank's box of each entry of the state dict, sharing its memory."""
        return {
            name: self.shard_specs[name].local_shard(it) for name, it in self.state_dict().items()
        }

    def zero_grad(self, set_to_none: bool = True) -> None:
        reshard(self)
        super().zero_grad(set_to_none)


def parallelize(
    model: Parallelizable,
    layout: Layout,
    device: torch.device,
    stage: dist.ProcessGroup | None = None,
) -> Mesh:
    """Split and shard `model` in place, and give it zeroed memory for the caller to load.

    Its parameters become DTensors. Their gradients are summed over all samples of all ranks,
    never averaged, so that no layout changes them. `stage` is the group of the ranks that hold
    the model between them, by default all ranks.
    """
    stage = stage or default_stage()
    check_layout(layout, stage.size(), model.dimensions)
    model.mesh = mesh = Mesh.build(layout, "cpu" if device.type == "meta" else device.type, stage)
    splits = model.splits if mesh.tp.size > 1 else {}
    experts = [it for it in model.modules() if isinstance(it, RoutedExperts) and mesh.ep.size > 1]
    mixers = [module for module, split in splits.items() if isinstance(split, SequenceSharded)]

    pieces: ShardSpecs = {}
    for table in model.vocabulary_tables:
        pieces |= split_vocabulary(table, mesh)
    for module, split in splits.items():
        pieces |= split.apply(module, mesh, model.dimensions.kv_heads)
    for module in experts:
        pieces |= module.spread_over(mesh.ep)
    if layout.activation_checkpointing:
        for block in (*model.blocks, *model.tower_units[:-1]):
            checkpoint(block, preserve_rng_state=False)
    if selection.compiles_blocks(device, getattr(torch, layout.precision)):
        _compile(model.blocks, mixers, experts)

    # Innermost first. What TP leaves whole is sharded over the TP ranks too.
    units: list[tuple[nn.Module, Axis]] = [(module, mesh.ep) for module in experts]
    units += [(module, ALONE) for module in (*mixers, *model.tower_units)]
    units += [(module, mesh.tp) for module in (*model.blocks, model)]
    uncast = {_place(model, name) for name in model.float32_weights}
    for unit, cut_over in units:
        pieces |= shard(unit, cut_over, pieces, mesh)
        gather_in_float32(unit, uncast, getattr(torch, layout.precision))
    reshard_around_passes(model)

    _allocate(model, layout, device)
    if stays_gathered(layout, stage.size()):
        divert_gradients([unit for unit, _ in units])
    model.shard_specs = {
        name: pieces.get(_place(model, name)) or ShardSpec(tuple(tensor.shape))
        for name, tensor in model.state_dict().items()
    }
    return mesh


def _compile(
    blocks: Sequence[nn.Module], mixers: Sequence[nn.Module], spread: Sequence[RoutedExperts]
) -> None:
    """Not with `Module.compile`, which would trace the hooks of FSDP and of checkpointing."""
    for block in blocks:
        block.forward = compiled(block.forward, tokens_at=1)
    for mixer in mixers:
        mark_inputs_dynamic(mixer, tokens_at=1)
    for experts in spread:
        mark_inputs_dynamic(experts, tokens_at=0)
        experts.compute = compiled(experts.compute)  # type: ignore[method-assign]


def _place(model: nn.Module, name: str) -> tuple[nn.Module, str]:
    owner, _, attribute = name.rpartition(".")
    return model.get_submodule(owner), attribute


def _allocate(model: nn.Module, layout: Layout, device: torch.device) -> None:
    """Buffers, such as rotary tables, are in no checkpoint and must keep their values."""
    buffers = dict(model.named_buffers(remove_duplicate=False))
    model.to_empty(device="cpu" if layout.cpu_offload else device)
    for weight in model.parameters():
        local(weight).zero_()  # Nothing loads the padding of the vocabulary.
    for name, buffer in buffers.items():
        setattr(*_place(model, name), buffer.to(device))
