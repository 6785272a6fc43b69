"""The reference for Muon is torch's Muon and AdamW, on the tiny models' whole tensors.

It says by hand which rows of a fused weight are one layer's, and shares no code with the product.
"""

import re

import torch
from torch.utils._python_dispatch import TorchDispatchMode

SETTINGS = {"lr": 0.01, "weight_decay": 0.1, "betas": (0.8, 0.9), "eps": 1e-6, "adamw_lr": 0.003}
_MATRIX = re.compile(
    r"(layers|blocks)\.\d+\..*((_proj|_mqa|_proj_qkvz?|_proj_z|attn\.qkv|attn\.proj|fc[12])(\.weight)?"
    r"|adapter\.(up|down))$"
)
_RUNS = {
    "in_proj_qkv.weight": [32, 32, 128],
    "mixer.in_proj.weight": [128, 128, 32, 32, 4],
    "qkv_proj.weight": [128, 64, 64],
}


def _rows_of_each_layer(name, count):
    rows = torch.arange(count)
    for ending, runs in _RUNS.items():
        if name.endswith(ending):
            return rows.split(runs)
    if name.endswith("self_attn.q_proj.weight") and count == 256:
        is_gate = rows // 32 % 2 == 1
        return rows[~is_gate], rows[is_gate]
    if name.endswith("in_proj_qkvz.weight"):
        return [part.flatten() for part in rows.view(2, -1).split([16, 16, 64, 64], dim=1)]
    if name.endswith("kv_b_proj.weight"):
        return [part.flatten() for part in rows.view(4, -1).split([24, 16], dim=1)]
    if name.endswith("attn.qkv.weight"):
        return rows.chunk(3)
    return rows.chunk(2 if name.endswith(("gate_up_proj", "gate_up_proj.weight")) else 1)


class _Float32Matmuls(TorchDispatchMode):
    """This gives torch's Muon the matmuls that ours uses on a CPU.

    The iteration amplifies a rounding, so two kernels that sum in other orders end 0.8% apart.
    """

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default):
            return operation(*(it.float() for it in args), **kwargs or {}).to(args[0].dtype)
        return operation(*args, **kwargs or {})


class _Transposed(tuple):
    """This is the index of a matrix that is stored as [inputs, outputs]."""


def _part(tensor, index):
    return (tensor[tuple(index)].T if isinstance(index, _Transposed) else tensor[index]).clone()


class Reference:
    """This holds a parameter for each matrix of `weights`, and for each other weight."""

    def __init__(self, weights, adjust_lr_fn="match_rms_adamw", **muon):
        self.weights = {name: weight.clone() for name, weight in weights.items()}
        self.parts, matrices, others = [], [], []
        for name, weight in weights.items():
            indices = [...]
            is_matrix = _MATRIX.search(name)
            if is_matrix and f"{name}_bias" in weights:  # gpt-oss's experts
                step = 2 if "gate_up" in name else 1
                columns = [slice(first, None, step) for first in range(step)]
                indices = [_Transposed((e, ..., it)) for e in range(len(weight)) for it in columns]
            elif is_matrix:
                layers = _rows_of_each_layer(name, weight.shape[-2])
                experts = [(it,) for it in range(len(weight))] if weight.ndim == 3 else [()]
                indices = [(*expert, rows) for expert in experts for rows in layers]
            for index in indices:
                self.parts.append((name, index, _part(weight, index)))
                (matrices if is_matrix else others).append(self.parts[-1][2])
        lr, decay, betas, eps, adamw_lr = SETTINGS.values()
        self.optimizers = [torch.optim.Muon(matrices, lr, decay, adjust_lr_fn=adjust_lr_fn, **muon)]
        if others:
            self.optimizers.append(torch.optim.AdamW(others, adamw_lr, betas, eps, decay))

    def step(self, gradients, rate=1):
        """Step at `rate` times the first learning rates, and return the weights."""
        for name, index, part in self.parts:
            part.grad = _part(gradients[name], index) if name in gradients else None
        for optimizer in self.optimizers:
            optimizer.param_groups[0]["lr"] = rate * optimizer.defaults["lr"]
            with _Float32Matmuls():
                optimizer.step()
        for name, index, part in self.parts:
            self.weights[name][index] = part.T if isinstance(index, _Transposed) else part
        return {name: weight.clone() for name, weight in self.weights.items()}
