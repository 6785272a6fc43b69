"""Routed experts run as grouped matmuls. The router and any shared expert stay transformers'."""

from collections.abc import Callable
from typing import Any, ClassVar

from torch import Tensor, nn
from transformers.activations import ReLUSquaredActivation, SiLUActivation

from nemo_rl.kernels.compiling import graph_break
from nemo_rl.kernels.grouped import grouped_linear
from nemo_rl.parallel.dispatch.base import Mlp, SplitBackward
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
    gate_up_proj: Tensor
    down_proj: Tensor
    fused: Callable[..., SplitBackward] | None = None
    """If it is set, it turns the weights into one kernel for both matmuls and the activation."""

    def compute(self, tokens: Tensor, counts: Tensor) -> Tensor:
        if self.fused:
            return self._compute_fused(tokens, counts)
        gate, up = self._linear("gate_up_proj", tokens, counts).chunk(2, dim=-1)
        return self._linear("down_proj", self.activation(gate) * up, counts)

    def as_mlp(self) -> Mlp | None:
        is_silu = isinstance(self.activation, SiLUActivation | nn.SiLU)
        if is_silu and self.grouped_linear is grouped_linear and not self.fused:
            return Mlp(self.gate_up_proj, "swiglu", self.down_proj)
        return None

    def with_split_backward(self) -> SplitBackward | None:
        if self.fused and self.down_proj.requires_grad:
            return self.fused(self.gate_up_proj, self.down_proj, splits_backward=True)
        return None

    @graph_break
    def _compute_fused(self, tokens: Tensor, counts: Tensor) -> Tensor:
        assert self.fused
        return self.fused(self.gate_up_proj, self.down_proj)(tokens, counts)


class PlainExperts(Experts):
    """Each of these experts computes `down(activation(up(x)))`, with no gate."""

    parts = {"up_proj": ("up_proj",), "down_proj": ("down_proj",)}
    up_proj: Tensor
    down_proj: Tensor

    def compute(self, tokens: Tensor, counts: Tensor) -> Tensor:
        up = self._linear("up_proj", tokens, counts)
        return self._linear("down_proj", self.activation(up), counts)

    def as_mlp(self) -> Mlp | None:
        is_relu2 = isinstance(self.activation, ReLUSquaredActivation)
        if is_relu2 and self.grouped_linear is grouped_linear:
            return Mlp(self.up_proj, "relu2", self.down_proj)
        return None
