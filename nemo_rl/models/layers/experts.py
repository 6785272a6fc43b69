"""Routed experts run as grouped matmuls. The router and any shared expert stay transformers'."""

from collections.abc import Callable
from typing import Any, ClassVar

from torch import Tensor

from nemo_rl.kernels.grouped import grouped_linear
from nemo_rl.parallel.experts import RoutedExperts


class Experts(RoutedExperts):
    """This takes over the parameters of a Hugging Face experts module, under their names."""

    parts: ClassVar[dict[str, tuple[str, ...]]]
    """This names the layers of one expert that each parameter [experts, outputs, inputs] stacks."""

    def __init__(self, hf_module: Any) -> None:
        super().__init__()
        self.count = hf_module.num_experts
        self.activation = hf_module.act_fn
        self.grouped_linear: Callable[[Tensor, Tensor, Tensor], Tensor] = grouped_linear
        for name in self.parts:
            self.register_parameter(name, hf_module.get_parameter(name))

    def _linear(self, name: str, tokens: Tensor, counts: Tensor) -> Tensor:
        return self.grouped_linear(tokens, getattr(self, name), counts)


class GatedExperts(Experts):
    """Each of these experts computes `down(activation(gate(x)) * up(x))`."""

    parts = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
    fused: Callable[..., Tensor] | None = None
    """If it is set, this one kernel computes both matmuls and the activation."""

    def compute(self, tokens: Tensor, counts: Tensor) -> Tensor:
        if self.fused:
            return self.fused(tokens, self.gate_up_proj, self.down_proj, counts)
        gate, up = self._linear("gate_up_proj", tokens, counts).chunk(2, dim=-1)
        return self._linear("down_proj", self.activation(gate) * up, counts)


class PlainExperts(Experts):
    """Each of these experts computes `down(activation(up(x)))`, with no gate."""

    parts = {"up_proj": ("up_proj",), "down_proj": ("down_proj",)}

    def compute(self, tokens: Tensor, counts: Tensor) -> Tensor:
        up = self._linear("up_proj", tokens, counts)
        return self._linear("down_proj", self.activation(up), counts)
