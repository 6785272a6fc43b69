"""Finding where a non-finite gradient began. By the end of a backward pass, it is everywhere."""

import math
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from nemo_rl.models.causal_lm import CausalLM
from nemo_rl.parallel.shards import local


class NonFiniteWatch:
    """Costs one kernel for each block, and no host sync while all is well."""

    def __init__(self, model: CausalLM) -> None:
        names = {module: name for name, module in model.named_modules()}
        stages = [*model.tower_units, model.model.get_input_embeddings(), *model.blocks]
        self._model, self._names = model, [names[it] for it in stages]
        self._peaks: list[tuple[int, Tensor]] = []
        for number, stage in enumerate(stages):
            stage.register_forward_hook(partial(self._note, number))

    def clear(self) -> None:
        self._peaks.clear()

    def origin(self, squared_norms: Mapping[str, float]) -> str:
        """Every rank must call this."""
        bad = (number for number, peak in self._peaks if not peak.isfinite())
        first = self._least(bad, default=len(self._names))
        spoiled = [name for name, square in squared_norms.items() if not math.isfinite(square)]
        if first < len(self._names):
            layer = self._names[first]
            name = next((it for it in spoiled if it.startswith(f"{layer}.")), None)
            where = f"is {layer}, in the forward pass"
        else:
            # A tower comes before the text model, and lists its weights in the order of their use.
            in_text = (it for it in spoiled if not it.startswith("tower."))
            name = max(in_text, key=self._depth, default=spoiled[-1])
            where = "is outside the blocks"
            if (depth := self._depth(name)) < len(self._names):
                where = f"is {self._names[depth]}, in the backward pass"
        if weight := self._first_bad_weight():
            return f"the first layer that went bad {where}, and {weight} is itself not finite"
        if name and (others := sum(self._depth(it) == self._depth(name) for it in spoiled) - 1):
            name += f", with {others} more there"
        parameter = f", and the first bad parameter is {name}" if name else ""
        return f"the first layer that went bad {where}{parameter}"

    def _first_bad_weight(self) -> str | None:
        weights = dict(self._model.named_parameters())
        bad = (
            number for number, it in enumerate(weights.values()) if not local(it).isfinite().all()
        )
        return [*weights, None][self._least(bad, default=len(weights))]

    def _least(self, numbers: Iterable[int], default: int) -> int:
        """Over all ranks."""
        least = torch.tensor(min(numbers, default=default), device=self._model.mesh.device_type)
        dist.all_reduce(least, dist.ReduceOp.MIN, group=self._model.mesh.stage.group)
        return int(least)

    def _depth(self, name: str) -> int:
        """The last norm and the head come after the blocks."""
        inside = (number for number, it in enumerate(self._names) if name.startswith(f"{it}."))
        return next(inside, len(self._names))

    def _note(self, number: int, _: Any, inputs: Any, output: Any) -> None:
        hidden = output[0] if isinstance(output, tuple) else output
        if torch.is_grad_enabled() and hidden.numel():
            self._peaks.append((number, torch.linalg.vector_norm(hidden.detach(), math.inf)))
