"""Muon moves each hidden matrix along its momentum, with all singular values brought near 1.

That needs the whole matrix, so `torch.optim.Muon` cannot work on the shards that TP and EP make.
This one keeps the momentum sharded like its weight, and has one rank orthogonalize each matrix.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import AdamW, Optimizer

from nemo_rl.config.muon import MuonSettings
from nemo_rl.models.causal_lm import CausalLM
from nemo_rl.models.matrices import RowSplit, hidden_matrices
from nemo_rl.parallel.gradients import parameter_groups
from nemo_rl.parallel.shards import local
from nemo_rl.parallel.whole_matrices import ROUND_ELEMENTS, Index, Round, as_stack, plan_rounds

_DTYPE = torch.bfloat16  # As in torch's Muon, the iteration needs no more.
_LEAST_NORM = 1e-7


class Muon(Optimizer):
    """This steps a parallelized model: its hidden matrices by Muon, and all else by AdamW.

    The first parameter group has the matrices. A stage's ranks must build and step it together.
    """

    def __init__(self, model: CausalLM, settings: MuonSettings) -> None:
        by_mesh = parameter_groups(model)
        self._settings = settings
        self._splits = hidden_matrices(model)
        self._matrices = {name: model.get_parameter(name) for name in self._splits}
        matrices = set(self._matrices.values())
        others = [[it for it in group["params"] if it not in matrices] for group in by_mesh]
        self._adamw = _adamw([{"params": weights} for weights in others if weights], settings)
        groups = [{"params": list(self._matrices.values())}]
        defaults = {name: getattr(settings, name) for name in ("lr", "weight_decay", "momentum")}
        super().__init__(groups + (self._adamw.param_groups if self._adamw else []), defaults)

        shards = {
            name: model.shard_specs[name].local_shard(weight)
            for name, weight in self._matrices.items()
        }
        self.rounds = plan_rounds(shards, model.mesh.stage)
        self._like = torch.empty(0, dtype=_DTYPE, device=model.mesh.device_type)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Take one step. A matrix must have a gradient on all ranks or on none, as under FSDP."""
        group = self.param_groups[0]
        if self._adamw:
            self._scale_adamw_rate(group["lr"])
            # `load_state_dict` replaces both of these.
            self._adamw.state, self._adamw.param_groups = self.state, self.param_groups[1:]
            self._adamw.step()
        stepped = {name: it for name, it in self._matrices.items() if it.grad is not None}
        if not stepped:
            return
        momenta, gradients = [], []
        for weight in stepped.values():
            assert weight.grad is not None
            if "momentum_buffer" not in self.state[weight]:
                self.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
            momenta.append(local(self.state[weight]["momentum_buffer"]))
            gradients.append(local(weight.grad))
        torch._foreach_lerp_(momenta, gradients, 1 - group["momentum"])
        weights = {name: as_stack(local(weight)) for name, weight in stepped.items()}
        torch._foreach_mul_(list(weights.values()), 1 - group["lr"] * group["weight_decay"])
        for plan in self.rounds:
            for piece, update in plan.scatter(self._updates(plan), self._like):
                if piece.key in weights:
                    part = weights[str(piece.key)][piece.place]
                    part.add_(update.to(part.device), alpha=-group["lr"])

    def _scale_adamw_rate(self, scheduled: float) -> None:
        """Keep AdamW's rate in its configured proportion to Muon's, which is now `scheduled`.

        A scheduler gives every group the same `eta_min` or `max_lr`, which suits only Muon.
        """
        lr, adamw_lr = self._settings.lr, self._settings.adamw_lr
        if lr and adamw_lr is not None:
            for group in self.param_groups[1:]:
                group["lr"] = adamw_lr * (scheduled / lr)

    def _updates(self, plan: Round) -> list[Tensor]:
        """Return the update, before the learning rate, of each job that this rank owns."""
        wholes = plan.gather(self._direction, self._like)
        return _orthogonalized(wholes, [self._splits[it.name] for it in plan.jobs], self._settings)

    def _direction(self, name: str, index: Index) -> Tensor:
        """Return what is to be orthogonalized, at `index` of this rank's shard of a weight."""
        weight = self._matrices[name]
        if weight.grad is None:
            return torch.zeros(())
        momentum = as_stack(local(self.state[weight]["momentum_buffer"]))[index]
        if not self._settings.nesterov:
            return momentum
        return as_stack(local(weight.grad))[index].lerp(momentum, self.param_groups[0]["momentum"])


def workspace_bytes(held: int, largest: int, replicas: int) -> int:
    """Estimate what a step allocates on a rank that has `held` elements of matrices.

    The largest matrix has `largest` elements. The iteration holds up to six copies of a round's
    matrices. The results then exist once, and once more in each message to and from each replica.
    """
    return _DTYPE.itemsize * max(min(held, ROUND_ELEMENTS), largest) * max(6, 1 + 2 * replicas)


def _adamw(groups: list[dict[str, Any]], settings: MuonSettings) -> AdamW | None:
    if not groups:
        return None
    lr = settings.lr if settings.adamw_lr is None else settings.adamw_lr
    return AdamW(groups, lr, settings.betas, settings.eps, settings.weight_decay, fused=True)


def _orthogonalized(
    stacks: list[Tensor], splits: Sequence[RowSplit], settings: MuonSettings
) -> list[Tensor]:
    """Return the update for each of `stacks`, which is emptied. Equal shapes share matmuls."""
    layers = [split.split(stacks.pop(0)) for split in splits]
    by_shape = defaultdict(list)
    for of_stack in layers:
        for place, layer in enumerate(of_stack):
            by_shape[layer.shape[1:]].append((of_stack, place))
    for (rows, columns), members in by_shape.items():
        counts = [len(of_stack[place]) for of_stack, place in members]
        updates = newton_schulz(torch.cat([it[place] for it, place in members]), settings)
        updates *= _scale(rows, columns, settings)
        for (of_stack, place), update in zip(members, updates.split(counts), strict=True):
            of_stack[place] = update
    return [split.join(of_stack) for split, of_stack in zip(splits, layers, strict=True)]


def newton_schulz(matrices: Tensor, settings: MuonSettings) -> Tensor:
    """Bring the singular values of each of `matrices` [n, rows, columns] near 1, or leave them 0.

    With X scaled to a norm of 1, a step is X = (a + b G + c G G) X, where G = X X^T.
    """
    a, b, c = settings.ns_coefficients
    is_tall = matrices.shape[1] > matrices.shape[2]
    matrices = matrices.mT if is_tall else matrices  # This makes G the smaller of the two.
    matrices = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=_LEAST_NORM)
    for _ in range(settings.ns_steps):
        gram = _multiply(torch.bmm, matrices, matrices.mT)
        gram = _multiply(torch.baddbmm, gram, gram, gram, beta=b, alpha=c)
        matrices = _multiply(torch.baddbmm, matrices, gram, matrices, beta=a)
    return matrices.mT if is_tall else matrices


def _multiply(matmul: Callable[..., Tensor], *operands: Tensor, **factors: float) -> Tensor:
    """Call `matmul`. On a CPU it computes in float32, and only the result is rounded.

    That is what a GPU's kernels do. A CPU that lacks instructions for bfloat16 would take about 30
    times as long in it.
    """
    first = operands[0]
    if first.is_cpu and first.dtype == _DTYPE:
        return matmul(*(it.float() for it in operands), **factors).to(_DTYPE)
    return matmul(*operands, **factors)


def _scale(rows: int, columns: int, settings: MuonSettings) -> float:
    """Return the factor on the learning rate for a matrix of this shape."""
    match settings.adjust_lr_fn:
        case "match_rms_adamw":
            return 0.2 * math.sqrt(max(rows, columns))
        case "original":
            return math.sqrt(max(1, rows / columns))
