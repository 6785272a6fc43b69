"""Finding where a non-finite gradient began. By the end of a backward pass, it is everywhere."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from nemo_rl.models.causal_lm import CausalLM


class NonFiniteWatch:
    """Costs one kernel for each block, and no host sync while all is well."""

    def __init__(self, model: CausalLM) -> None:
        names = {module: name for name, module in model.named_modules()}
        stages = [model.model.get_input_embeddings(), *model.model.layers]
        self._device_type, self._names = model.mesh.device_type, [names[it] for it in stages]
        self._peaks: list[tuple[int, Tensor]] = []
        for number, stage in enumerate(stages):
            stage.register_forward_hook(partial(self._note, number))

    def clear(self) -> None:
        self._peaks.clear()

    def origin(self, squared_norms: Mapping[str, float]) -> str:
        """Every rank must call this."""
        bad = (number for number, peak in self._peaks if not peak.isfinite())
        first = torch.tensor(min(bad, default=len(self._names)), device=self._device_type)
        dist.all_reduce(first, dist.ReduceOp.MIN)
        if first < len(self._names):
            return f"the first layer that went bad is {self._names[first]}, in the forward pass"
        spoiled = [name for name, square in squared_norms.items() if not math.isfinite(square)]
        name = max(spoiled, key=self._depth)
        layer = next((it for it in self._names if name.startswith(f"{it}.")), None)
        where = f"is {layer}, in the backward pass" if layer else "is outside the blocks"
        return f"the first layer that went bad {where}, and the first bad parameter is {name}"

    def _depth(self, name: str) -> int:
        """The last norm and the head come after the blocks, and a vision tower before them."""
        inside = (number for number, it in enumerate(self._names) if name.startswith(f"{it}."))
        return next(inside, len(self._names) if name.startswith(("model.", "lm_head.")) else -1)

    def _note(self, number: int, _: Any, inputs: Any, output: Any) -> None:
        if torch.is_grad_enabled():
            hidden = output[0] if isinstance(output, tuple) else output
            self._peaks.append((number, torch.linalg.vector_norm(hidden.detach(), math.inf)))
