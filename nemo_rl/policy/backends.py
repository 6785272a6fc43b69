"""This module prepares a model to run: it sets its kernels, adds LoRA, and parallelizes it.

The keys `backend`, `fp8_cfg` and `cuda_graph_scope` of the policy's config choose the kernels.
"""

from functools import partial
from types import MethodType

import torch
import torch.distributed as dist
from torch import nn

from nemo_rl.config.policy import PolicyConfig
from nemo_rl.errors import UserError
from nemo_rl.kernels import cudnn_delta_rule, mxfp8, selection, te
from nemo_rl.models.block_graphs import use_block_graphs
from nemo_rl.models.causal_lm import CausalLM
from nemo_rl.models.cuda_graphs import use_graphs
from nemo_rl.models.layers.dense import Linear, RMSNorm
from nemo_rl.models.layers.experts import Experts, GatedExperts
from nemo_rl.models.layers.recurrent import GatedDeltaNet
from nemo_rl.models.lora import LoraSpec
from nemo_rl.parallel.fp8_gather import gather_in_fp8
from nemo_rl.parallel.parallelize import parallelize
from nemo_rl.parallel.tensor import AttentionTP


def prepare(
    model: CausalLM,
    config: PolicyConfig,
    device: torch.device,
    lora: LoraSpec | None = None,
    group: dist.ProcessGroup | None = None,
) -> None:
    """Choose the kernels of a `model` on the meta device, add any adapters, and parallelize it.

    The model is changed in place, and its weights are zero until the caller loads them. `group` has
    the ranks that hold the model between them, by default all ranks. An FP8
    recipe or a fused kernel that the GPU cannot run is refused, and so is a layout that does not
    suit the model or the number of ranks.
    """
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        config.fp8_cfg.check_runs_on(gpu.name, te.fp8_recipes((gpu.major, gpu.minor)))
        if config.backend.gdn == "cudnn":
            cudnn_delta_rule.check_gpu(gpu.name, (gpu.major, gpu.minor))
    in_fp8 = config.fp8_cfg.covers(len(model.blocks))
    for number, block in enumerate(model.blocks):
        if number in in_fp8:
            _use_fp8(block, model, config)
        else:
            _use_full_precision(block, model, config)
    if config.backend.rms_norm == "te":
        for path, module in list(model.model.named_modules()):
            kind = model.family.norms.get(type(module).__name__)
            if kind and hasattr(module, "weight"):  # Some of Gemma 4's have none.
                norm = RMSNorm(module, te.rms_norm, zero_centered=kind == "zero-centered")
                model.model.set_submodule(path, norm)
    if config.backend.attn == "te":
        for module, split in model.splits.items():
            if isinstance(split, AttentionTP):
                vars(module)["attention_kernel"] = te.attention
    if config.backend.gdn == "cudnn":
        _use_cudnn_gdn(model, device)
    if config.layout.fuses_dispatch:
        for module in model.modules():
            if forward := model.family.overlapped.get(type(module).__name__):
                module.forward = MethodType(forward, module)
    if selection.captures_graphs(device):
        compiles = selection.compiles_blocks(device, getattr(torch, config.precision))
        use_graphs(model, config.cuda_graph_scope, compiles)

    # The FP8 layers are noted by path, since LoRA and TP will replace some of their modules.
    fp8_layers = [
        (model.blocks[number], path)
        for number in in_fp8
        for path, module in model.blocks[number].named_modules()
        if isinstance(module, Linear | Experts)
    ]
    if lora:
        lora.check_stages(model.stage_parts(config.layout))
        lora.add_to(model)
    parallelize(model, config.layout, device, group)
    if selection.captures_graphs(device):
        use_block_graphs(model, config.cuda_graph_scope, device)
    if config.fp8_cfg.param_all_gather:
        gather_in_fp8(model, {block.get_submodule(path) for block, path in fp8_layers})


def describe(config: PolicyConfig, model: CausalLM, device: torch.device) -> str:
    """Describe the kernels that `model` runs, for the log."""
    backend = config.backend
    fp8 = config.fp8_cfg
    chosen = {
        "attention": backend.attn,
        "experts": backend.experts,
        "linear layers": backend.linear,
        "norms": backend.rms_norm,
    }
    others = {name: "Transformer Engine" for name, library in chosen.items() if library == "te"}
    if fp8.enabled:
        layers = fp8.covers(model.dimensions.blocks)
        how = f"{fp8.recipe}, {'emulated' if fp8.emulate else 'by Transformer Engine'}"
        others[f"FP8 in blocks {layers[0]} to {layers[-1]}"] = how
    if scopes := ", ".join(config.cuda_graph_scope):
        others["CUDA graphs"] = scopes if selection.captures_graphs(device) else "none on a CPU"
    if not model.routed_layers:
        others.pop("experts", None)
    if config.layout.fuses_dispatch:
        others["dispatcher"] = "fused"
    if config.layout.overlaps_tp:
        others["TP's collectives"] = "overlapped" if device.type == "cuda" else "in turn on a CPU"
    dtype = getattr(torch, config.precision)
    runs_gdn = GatedDeltaNet.operation in model.operations
    if backend.gdn == "cudnn" and runs_gdn and selection.has_fast_kernels(device, dtype):
        others[GatedDeltaNet.operation] = "cuDNN"
    if model.family.attends_in_chunks and selection.has_fast_kernels(device, dtype):
        others["attention"] = "matmuls in chunks, where flash attention has no kernel"
    return selection.describe(model.operations, device, dtype, others)


def _use_cudnn_gdn(model: CausalLM, device: torch.device) -> None:
    for module in model.modules():
        if isinstance(module, GatedDeltaNet):
            if device.type == "cuda":
                cudnn_delta_rule.check_heads(module.key_dim, module.value_dim)
            module.library = "cudnn"


def _use_full_precision(block: nn.Module, model: CausalLM, config: PolicyConfig) -> None:
    """Switch a block's matmuls to Transformer Engine where `config.backend` asks for it.

    This is for a block that does not run in FP8. Its matmuls stay in the compute dtype.
    """
    for path, module in _matmuls(block, model):
        if isinstance(module, Experts):
            if config.backend.experts == "te":
                module.grouped_linear = te.grouped_linear
        elif config.backend.linear == "te":
            block.set_submodule(path, Linear(module, te.linear))


def _use_fp8(block: nn.Module, model: CausalLM, config: PolicyConfig) -> None:
    """Make the layers that `_matmuls` lists run in FP8, by Transformer Engine or emulated."""
    recipe = config.fp8_cfg.recipe
    interleave = config.backend.glu_interleave_size
    linear = partial(te.linear, recipe=recipe)
    grouped = partial(te.grouped_linear, recipe=recipe)
    emulate = config.fp8_cfg.emulate
    for path, module in _matmuls(block, model):
        if not isinstance(module, Experts):
            block.set_submodule(path, Linear(module, mxfp8.linear if emulate else linear))
        elif interleave and isinstance(module, GatedExperts):
            _check_it_fuses()
            module.fused = partial(te.GroupedSwiglu, recipe=recipe, interleave=interleave)
        else:
            module.grouped_linear = mxfp8.grouped_linear if emulate else grouped


def _matmuls(block: nn.Module, model: CausalLM) -> list[tuple[str, nn.Module]]:
    """Return the linear layers and experts whose kernel may be replaced, with their paths.

    The small layers that `Family.gates` names are left out. So are routers, which are neither
    `nn.Linear` nor `Experts`.
    """
    return [
        (path, module)
        for path, module in block.named_modules()
        if isinstance(module, nn.Linear | Experts)
        and path.rpartition(".")[2] not in model.family.gates
    ]


def _check_it_fuses() -> None:
    if not te.fuses_grouped_swiglu():
        raise UserError(
            "policy.backend.te_op_fuser is on, and Transformer Engine cannot fuse the grouped MLP "
            "here: it needs compute capability 10, and nvidia-cudnn-frontend with its CuTe DSL "
            "kernels"
        )
