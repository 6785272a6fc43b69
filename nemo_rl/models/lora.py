"""LoRA freezes a model, and trains a low-rank adapter on some of its linear layers and experts."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import torch
from torch import nn

from nemo_rl.errors import UserError
from nemo_rl.models.causal_lm import CausalLM
from nemo_rl.models.layers.experts import Experts
from nemo_rl.models.random_tensors import Distribution, RandomTensor, key_of
from nemo_rl.parallel.lora import AdaptedLinear, Adapter, ExpertAdapter, Factors
from nemo_rl.parallel.stages import Part


@dataclass(frozen=True)
class LoraSpec:
    """This describes a model's adapters. Its fields are saved in a checkpoint's source.json."""

    layers: tuple[str, ...]
    """The linear layers at these paths have an adapter."""
    dim: int
    """This is the rank of each adapter's low-rank update."""
    alpha: float
    dropout: float
    seed: int
    experts: tuple[str, ...] = ()
    """These stacked weights of routed experts have an adapter for each expert."""
    transposed_experts: bool = False
    """It is true if those weights are [experts, inputs, outputs]."""

    @property
    def scale(self) -> float:
        return self.alpha / self.dim

    @property
    def adapted(self) -> list[str]:
        """These are the names of the weights that have an adapter."""
        return [*(f"{layer}.weight" for layer in self.layers), *self.experts]

    @property
    def weights(self) -> list[str]:
        """These are the names of all the adapters' weights."""
        return [name for weight in self.adapted for name in self.factors(weight)]

    def factors(self, weight: str) -> tuple[str, ...]:
        """Return the names of `down` and `up` for the named weight, or () if it has no adapter."""
        owner, _, name = weight.rpartition(".")
        if weight in self.experts:
            return f"{owner}.adapters.{name}.down", f"{owner}.adapters.{name}.up"
        if name == "weight" and owner in self.layers:
            return f"{owner}.adapter.down", f"{owner}.adapter.up"
        return ()

    def check_stages(self, parts_by_stage: Sequence[Sequence[Part]]) -> None:
        """Refuse a division into pipeline stages that leaves one with nothing to train."""
        if len(parts_by_stage) == 1:
            return
        adapted = {int(it.removeprefix("model.layers.").split(".")[0]) for it in self.adapted}
        for stage, parts in enumerate(parts_by_stage):
            if all(adapted.isdisjoint(part.blocks) for part in parts):
                raise UserError(
                    f"pipeline stage {stage} would have no LoRA adapter; add to "
                    "lora_cfg.target_modules, or lower pipeline_parallel_size"
                )

    def add_to(self, model: CausalLM) -> None:
        """Freeze all of `model` but any score head, and add the adapters.

        Call this before the model is sharded, but after its kernels are chosen, since an adapted
        layer keeps the kernel of the layer that it replaces.
        """
        model.requires_grad_(False)
        if model.score is not None:
            model.score.requires_grad_(True)
        model.costs = replace(model.costs, is_frozen=True)
        for path in self.layers:
            base = model.get_submodule(path)
            outputs, inputs = base.get_parameter("weight").shape
            adapter = Adapter(outputs, inputs, self.dim, self.scale, self.dropout)
            model.set_submodule(path, AdaptedLinear(base, adapter))
        for weight in self.experts:
            path, _, name = weight.rpartition(".")
            experts = model.get_submodule(path)
            assert isinstance(experts, Experts)
            experts.adapters[name] = ExpertAdapter(experts.matrix(name).shape, self.dim, self.scale)
        if self.dropout:
            for path, block in model.named_modules():
                if block in model.blocks:
                    seed_dropout = partial(_seed_dropout, _adapters(block, path))
                    block.register_forward_pre_hook(seed_dropout, with_kwargs=True)

    def initialize(self, model: CausalLM, method: Literal["uniform", "xavier"]) -> None:
        """Draw each `down` from peft's distribution or Xavier's normal one, and leave `up` at zero.

        The values are the same under any layout, but are not the ones that peft would draw.
        """
        shards = model.local_shards()
        for weight in self.adapted:
            name, _ = self.factors(weight)
            if name not in shards:  # It is on another pipeline stage.
                continue
            shape = shards[name].full_shape
            if overlap := shards[name].overlap((0,) * len(shape), shape):
                values, index = overlap
                bound = shape[-1] ** -0.5
                drawn = Distribution("uniform", -bound, 2 * bound)
                if method == "xavier":
                    drawn = Distribution("normal", 0.0, (2 / sum(shape[-2:])) ** 0.5)
                values.copy_(RandomTensor(drawn, shape, key_of(self.seed, name))[index])

    def dropout_key(self, update: int, micro_batch: int) -> str:
        """Return the string that seeds the adapters' dropout in this micro-batch of this update.

        A mask's seed depends only on this key, the layer and the rank, so a checkpoint needs no
        random state.
        """
        return f"{self.seed} {update} {micro_batch}"

    @contextmanager
    def switched_off(self, model: CausalLM) -> Iterator[None]:
        """Zero every adapter's scale inside the `with`, which makes `model` the base model."""
        scales = [module.scale for module in model.modules() if isinstance(module, Factors)]
        torch._foreach_zero_(scales)
        try:
            yield
        finally:
            torch._foreach_add_(scales, self.scale)


def _adapters(parent: nn.Module, prefix: str) -> dict[str, Adapter]:
    modules = parent.named_modules(prefix=prefix)
    return {path: module for path, module in modules if isinstance(module, Adapter)}


def _seed_dropout(
    adapters: dict[str, Adapter], block: nn.Module, args: Any, kwargs: dict[str, Any]
) -> None:
    """Seed the dropout of a block's adapters from the packed row's `dropout_key`.

    transformers passes the packed row to the block, but not to its adapters. This hook runs at each
    call of the block, including the call that activation checkpointing repeats. It lies outside the
    compiled `forward`, and adds nothing to its trace.
    """
    row = kwargs["row"]
    for path, adapter in adapters.items():
        adapter.seed_dropout(f"{row.dropout_key} {path}", row.mesh.stage.rank)
