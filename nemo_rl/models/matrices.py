"""This module finds a model's hidden matrices: the weights that Muon orthogonalizes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from nemo_rl.models.causal_lm import CausalLM
from nemo_rl.models.layers.experts import Experts
from nemo_rl.models.layers.recurrent import FusedGatedDeltaNet, GatedDeltaNet, Mamba2
from nemo_rl.parallel.lora import Factors

_ROUTERS = ("gate", "router")  # A model of no declared family has these names for its routers.


@dataclass(frozen=True)
class RowSplit:
    """This says which rows of a fused weight belong to which of its linear layers."""

    widths: tuple[int, ...]
    """The layers have runs of these numbers of rows. A weight that is not fused has one run."""
    repeats: int = 1
    """The runs occur this many times, such as once for each head."""
    is_transposed: bool = False
    """If it is true, the weight is stored with its rows as columns."""

    def split(self, fused: Tensor) -> list[Tensor]:
        """Return the layers' matrices [n, their rows, columns] from `fused` [n, rows, columns]."""
        fused = fused.mT if self.is_transposed else fused
        runs = fused.unflatten(1, (self.repeats, -1)).split(list(self.widths), dim=2)
        return [run.flatten(1, 2) for run in runs]

    def join(self, matrices: Sequence[Tensor]) -> Tensor:
        """Undo `split`."""
        runs = [matrix.unflatten(1, (self.repeats, -1)) for matrix in matrices]
        fused = torch.cat(runs, dim=2).flatten(1, 2)
        return fused.mT if self.is_transposed else fused


def hidden_matrices(model: CausalLM) -> dict[str, RowSplit]:
    """Return, by name, each trained weight that is a matrix in a block, or a stack of experts'.

    The blocks include a vision tower's and an MTP head's. Routers and the family's `gates` are left
    out, since each of their rows scores something on its own. All of LoRA's factors count, each as
    one matrix or stack. The model may be whole or parallelized.
    """
    blocks = (*model.blocks, *model.mtp_blocks, *model.tower_units[:-1])
    inside = {module for block in blocks for module in block.modules()}
    specs = getattr(model, "shard_specs", None)
    found = {}
    for path, module in model.named_modules():
        parent, _, layer = path.rpartition(".")
        scores = module in model.routers or layer in (*_ROUTERS, *model.family.gates)
        if module not in inside or scores or isinstance(module, nn.Embedding):
            continue
        for name, weight in module.named_parameters(path, recurse=False):
            shape = specs[name].shape if specs else weight.shape
            if not weight.requires_grad:
                continue
            if isinstance(module, Experts):
                count = len(module.parts.get(name.rpartition(".")[2], ()))  # A bias has none.
                if count and module.is_transposed:
                    found[name] = RowSplit((1,) * count, shape[2] // count, is_transposed=True)
                elif count:
                    found[name] = RowSplit((shape[1] // count,) * count)
            elif isinstance(module, Factors):
                found[name] = RowSplit((shape[-2],))
            elif len(shape) == 2:
                found[name] = _row_split(model, model.get_submodule(parent), layer, shape[0])
    return found


def _row_split(model: CausalLM, parent: Any, layer: str, rows: int) -> RowSplit:
    """Return the split of the weight of the linear layer that `parent` calls `layer`."""
    if isinstance(parent, GatedDeltaNet) and layer == "in_proj_qkv":
        return RowSplit((parent.key_width, parent.key_width, parent.value_width))
    if isinstance(parent, FusedGatedDeltaNet) and layer == "in_proj_qkvz":
        return RowSplit(parent.qkvz_widths, parent.key_heads)
    if isinstance(parent, Mamba2) and layer == "in_proj":
        value, key = parent.value_width, parent.key_width
        return RowSplit((value, value, key, key, parent.heads))  # These are z, x, B, C and dt.
    if layer == "kv_b_proj":
        return RowSplit((parent.qk_nope_head_dim, parent.v_head_dim), parent.num_heads)
    heads, kv_heads = model.dimensions.query_heads, model.dimensions.kv_heads
    head_dim = getattr(parent, "head_dim", 0)
    by_name = {
        "q_proj": RowSplit((head_dim, head_dim), heads),  # Qwen3.5 has a gate beside each query.
        "qkv_proj": RowSplit((heads * head_dim, kv_heads * head_dim, kv_heads * head_dim)),
        "qkv": RowSplit((rows // 3,) * 3),
        "gate_up_proj": RowSplit((rows // 2,) * 2),
    }
    split = by_name.get(layer)
    return split if split and sum(split.widths) * split.repeats == rows else RowSplit((rows,))
