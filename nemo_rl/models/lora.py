"""LoRA: a frozen model, with a trained adapter on some of its linear layers."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from nemo_rl.models.causal_lm import CausalLM
from nemo_rl.models.random_tensors import Distribution, RandomTensor, key_of
from nemo_rl.parallel.lora import AdaptedLinear, Adapter


@dataclass(frozen=True)
class LoraSpec:
    layers: tuple[str, ...]
    """The paths of the linear layers that have an adapter."""
    dim: int
    alpha: float
    dropout: float
    seed: int

    @property
    def scale(self) -> float:
        return self.alpha / self.dim

    @property
    def weights(self) -> list[str]:
        """The names of all that is trained."""
        return [name for layer in self.layers for name in self.factors(f"{layer}.weight")]

    def factors(self, weight: str) -> tuple[str, ...]:
        """The names of `down` and `up` for the weight of that name; none if it has no adapter."""
        layer = weight.removesuffix(".weight")
        return (f"{layer}.adapter.down", f"{layer}.adapter.up") if layer in self.layers else ()

    def merged(self, weight: Tensor, down: Tensor, up: Tensor) -> Tensor:
        """From whole tensors. It is rounded once, to the dtype of `weight`."""
        return torch.addmm(weight.float(), up, down, alpha=self.scale).to(weight.dtype)

    def add_to(self, model: CausalLM) -> None:
        """Freeze a `model` that has its kernels and is not yet split, and give it the adapters."""
        model.requires_grad_(False)
        model.costs = replace(model.costs, is_frozen=True)
        for path in self.layers:
            base = model.get_submodule(path)
            outputs, inputs = base.get_parameter("weight").shape
            adapter = Adapter(outputs, inputs, self.dim, self.scale, self.dropout)
            model.set_submodule(path, AdaptedLinear(base, adapter))
        if self.dropout:
            for path, block in model.named_modules():
                if block in model.blocks:
                    seed_dropout = partial(_seed_dropout, _adapters(block, path))
                    block.register_forward_pre_hook(seed_dropout, with_kwargs=True)

    def initialize(self, model: CausalLM) -> None:
        """As peft does, and the same under any layout. `up` stays zero."""
        held = model.local_shards()
        for name in self.weights[::2]:
            shape = held[name].full_shape
            if overlap := held[name].overlap((0, 0), shape):
                bound = shape[1] ** -0.5
                uniform, (values, index) = Distribution("uniform", -bound, 2 * bound), overlap
                values.copy_(RandomTensor(uniform, shape, key_of(self.seed, name))[index])

    def dropout_key(self, update: int, micro_batch: int) -> str:
        """Return a row's `dropout_key`. It is all that a mask depends on but layer and rank, so a
        checkpoint needs no random state."""
        return f"{self.seed} {update} {micro_batch}"

    @contextmanager
    def switched_off(self, model: CausalLM) -> Iterator[None]:
        """Meanwhile, `model` is the starting model."""
        scales = [it.scale for it in _adapters(model).values()]
        torch._foreach_zero_(scales)
        try:
            yield
        finally:
            torch._foreach_add_(scales, self.scale)


def _adapters(parent: nn.Module, prefix: str = "") -> dict[str, Adapter]:
    modules = parent.named_modules(prefix=prefix)
    return {path: module for path, module in modules if isinstance(module, Adapter)}


def _seed_dropout(
    adapters: dict[str, Adapter], block: nn.Module, args: Any, kwargs: dict[str, Any]
) -> None:
    """Hand the row's key to a block's adapters, which transformers calls without the row.

    This hook runs at each call of the block, including the call that activation checkpointing
    repeats. It lies outside the compiled `forward`, and adds nothing to its trace.
    """
    row = kwargs["row"]
    for path, adapter in adapters.items():
        adapter.seed_dropout(f"{row.dropout_key} {path}", row.mesh.stage.rank)
