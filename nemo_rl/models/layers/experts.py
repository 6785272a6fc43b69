"""Routed experts run as grouped matmuls. The router and any shared expert stay transformers'."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers.activations import ReLUSquaredActivation, SiLUActivation

from nemo_rl.kernels.compiling import graph_break
from nemo_rl.kernels.grouped import grouped_bias, grouped_linear
from nemo_rl.parallel.dispatch.base import Mlp, SplitBackward
from nemo_rl.parallel.experts import RoutedExperts


class Experts(RoutedExperts):
    """This takes over the parameters of a Hugging Face experts module, under their names."""

    parts: ClassVar[dict[str, tuple[str, ...]]]
    """This names the layers of one expert that each parameter [experts, outputs, inputs] stacks."""
    is_transposed: ClassVar[bool] = False
    """If true, those parameters are [experts, inputs, outputs], and their layers alternate."""

    def __init__(self, hf_module: Any) -> None:
        super().__init__()
        self.count = hf_module.num_experts
        self.activation = self._activation_of(hf_module)
        self.grouped_linear: Callable[[Tensor, Tensor, Tensor], Tensor] = grouped_linear
        self.adapters = nn.ModuleDict()
        """LoRA puts its adapters here, under the names of the parameters that they update."""
        for name, weight in hf_module.named_parameters(recurse=False):
            self.register_parameter(name, weight)

    def matrix(self, name: str) -> Tensor:
        """Return the parameter that `parts` calls `name`, as [experts, outputs, inputs]."""
        weight: Tensor = getattr(self, name)
        return weight.mT if self.is_transposed else weight

    def names_of_one(self, name: str) -> tuple[str, ...]:
        """Name the equal pieces of one expert's parameter `name`, as they are stored one by one."""
        return tuple(f"{layer}.weight" for layer in self.parts[name])

    def _activation_of(self, hf_module: Any) -> Any:
        return hf_module.act_fn

    def _linear(self, name: str, tokens: Tensor, counts: Tensor) -> Tensor:
        output = self.grouped_linear(tokens, self.matrix(name), counts)
        return output + self.adapters[name](tokens, counts) if name in self.adapters else output

    @property
    def _has_plain_matmuls(self) -> bool:
        return self.grouped_linear is grouped_linear and not self.adapters


class GatedExperts(Experts):
    """Each of these experts computes `down(activation(gate(x)) * up(x))`."""

    parts = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
    gate_up_proj: Tensor
    down_proj: Tensor
    fused: Callable[..., SplitBackward] | None = None
    """If it is set, it turns the weights into one kernel for both matmuls and the activation."""

    def compute(self, tokens: Tensor, counts: Tensor) -> Tensor:
        if self.fused and not self.adapters:
            return self._compute_fused(tokens, counts)
        gate, up = self._linear("gate_up_proj", tokens, counts).chunk(2, dim=-1)
        return self._linear("down_proj", self.activation(gate) * up, counts)

    def as_mlp(self) -> Mlp | None:
        is_silu = isinstance(self.activation, SiLUActivation | nn.SiLU)
        if is_silu and self._has_plain_matmuls and not self.fused:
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
        if is_relu2 and self._has_plain_matmuls:
            return Mlp(self.up_proj, "relu2", self.down_proj)
        return None


class ClampedExperts(Experts):
    """These are gpt-oss's gated experts, which have biases, and clamp their activation's inputs."""

    parts = GatedExperts.parts
    is_transposed = True
    gate_up_proj_bias: Tensor
    down_proj_bias: Tensor

    def names_of_one(self, name: str) -> tuple[str, ...]:
        return (name,)

    def compute(self, tokens: Tensor, counts: Tensor) -> Tensor:
        inner = self._linear("gate_up_proj", tokens, counts)
        units = self.activation(inner + grouped_bias(self.gate_up_proj_bias, counts, len(tokens)))
        output = self._linear("down_proj", units, counts)
        return output + grouped_bias(self.down_proj_bias, counts, len(tokens))

    def _activation_of(self, hf_module: Any) -> Any:
        return _ClampedSwiglu(hf_module.alpha, hf_module.limit)


class _ClampedSwiglu(nn.Module):
    """This is the activation of `ClampedExperts`. The gate and the units alternate in its input."""

    def __init__(self, alpha: float, limit: float) -> None:
        super().__init__()
        self.alpha = alpha
        self.limit = limit

    def forward(self, inner: Tensor) -> Tensor:
        gate, up = inner.unflatten(-1, (-1, 2)).unbind(-1)
        gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        units: Tensor = gate * torch.sigmoid(self.alpha * gate) * (up + 1)
        return units
