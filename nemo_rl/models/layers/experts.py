"""Routed experts as grouped matmuls. The router and any shared expert stay transformers' own."""

from collections.abc import Callable
from typing import Any, ClassVar

from torch import Tensor

from nemo_rl.kernels.grouped import grouped_linear
from nemo_rl.parallel.experts import RoutedExperts


class Experts(RoutedExperts):
    parts: ClassVar[dict[str, tuple[str, ...]]]
    """For each parameter [experts, rows, columns], the layers of one expert that its rows hold."""

    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.count, self.activation = stock.num_experts, stock.act_fn
        self.grouped_linear: Callable[[Tensor, Tensor, Tensor], Tensor] = grouped_linear
        for name in self.parts:
            self.register_parameter(name, stock.get_parameter(name))

    def _linear(self, name: str, rows: Tensor, counts: Tensor) -> Tensor:
        return self.grouped_linear(rows, getattr(self, name), counts)


class GatedExperts(Experts):
    parts = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
    fused: Callable[..., Tensor] | None = None
    """One kernel for both layers."""

    def compute(self, rows: Tensor, counts: Tensor) -> Tensor:
        if self.fused:
            return self.fused(rows, self.gate_up_proj, self.down_proj, counts)
        gate, up = self._linear("gate_up_proj", rows, counts).chunk(2, dim=-1)
        return self._linear("down_proj", self.activation(gate) * up, counts)


class PlainExperts(Experts):
    parts = {"up_proj": ("up_proj",), "down_proj": ("down_proj",)}

    def compute(self, rows: Tensor, counts: Tensor) -> Tensor:
        up = self._linear("up_proj", rows, counts)
        return self._linear("down_proj", self.activation(up), counts)
