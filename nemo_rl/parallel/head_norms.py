"""This module splits attention whose queries and keys are normalized across all their heads."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from nemo_rl.kernels.compiling import graph_break
from nemo_rl.parallel.collectives import Axis
from nemo_rl.parallel.mesh import Mesh
from nemo_rl.parallel.shards import ShardSpecs
from nemo_rl.parallel.tensor import AttentionTP


@dataclass(frozen=True)
class AllHeadsNormTP(AttentionTP):
    """This splits attention by heads, though its `q_norm` and `k_norm` each span all of them."""

    def apply(self, module: Any, mesh: Mesh) -> ShardSpecs:
        for name in ("q_norm", "k_norm"):
            weight = module.get_parameter(f"{name}.weight")
            module.set_submodule(name, _SplitRMSNorm(weight, module.config.rms_norm_eps, mesh.tp))
        return super().apply(module, mesh)


class _SplitRMSNorm(nn.Module):
    """This is an RMS norm over features of which each TP rank has a part.

    Neighboring ranks may have the same part, as when they share a key-value head. The weight is
    small, so every rank has all of it.
    """

    def __init__(self, weight: nn.Parameter, eps: float, tp: Axis) -> None:
        super().__init__()
        self.weight = weight
        self._eps = eps
        self._tp = tp

    def forward(self, part: Tensor) -> Tensor:
        values = part.float()
        mean_square = _mean_over(self._tp, values.square().mean(-1, keepdim=True))
        weights = self.weight.view(-1, part.shape[-1])
        own_weight = weights[self._tp.rank * len(weights) // self._tp.size]
        return own_weight * (values * (mean_square + self._eps).rsqrt()).to(part.dtype)


def _mean_over_ranks(tp: Axis, term: Tensor) -> Tensor:
    return tp.all_reduce(term) / tp.size


_mean_over = graph_break(_mean_over_ranks, tokens_at=1)
