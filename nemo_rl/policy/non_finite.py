"""This module finds the layer in which a NaN or an infinity began, before it spread to others."""

import math
from collections.abc import Iterable, Mapping
from functools import partial
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from nemo_rl.models.causal_lm import CausalLM
from nemo_rl.parallel.shards import local


class NonFiniteWatch:
    """A watch finds the layer in which a NaN or an infinity first appeared.

    It records the largest magnitude in the output of each block, of the embedding and of any vision
    tower. Only passes with gradients on are watched. Recording costs one kernel for each layer, and
    the host waits for the values only when `origin` reads them.
    """

    def __init__(self, model: CausalLM) -> None:
        self._model = model
        self._names = model.layer_paths
        self._peaks: list[tuple[int, Tensor]] = []
        held = dict(model.named_modules())
        for number, path in enumerate(self._names):
            # A block of another pipeline stage has no weights here, and only passes its input on.
            if path in held and [*held[path].parameters()]:
                held[path].register_forward_hook(partial(self._note, number))

    def clear(self) -> None:
        """Forget the passes so far. Call this as an update begins."""
        self._peaks.clear()

    def origin(self, squared_norms: Mapping[str, float]) -> str:
        """Say in words where the gradient first went bad. Every rank must call this.

        `squared_norms` has the squared norm of each parameter's gradient, and at least one of them
        must not be finite.

        The text names the first layer whose output in the forward pass was not finite. If every
        output was finite, it names the first layer in the backward pass whose weights got a
        gradient that is not finite. If those weights are the head's or the last norm's, it says
        "outside the blocks". If some weights, and not just their gradients, are not finite, it also
        names the first such weight.
        """
        bad = (number for number, peak in self._peaks if not peak.isfinite())
        first = self._least(bad, default=len(self._names))
        spoiled = [name for name, square in squared_norms.items() if not math.isfinite(square)]
        if first < len(self._names):
            layer = self._names[first]
            name = next((other for other in spoiled if other.startswith(f"{layer}.")), None)
            where = f"is {layer}, in the forward pass"
        else:
            # The backward pass carries a NaN to every earlier layer, so the origin is the deepest
            # layer with a bad gradient. A vision tower comes before the text model, and lists its
            # weights in the order of their use.
            in_text = (other for other in spoiled if not other.startswith("tower."))
            name = max(in_text, key=self._depth, default=spoiled[-1])
            where = "is outside the blocks"
            depth = self._depth(name)
            if depth < len(self._names):
                where = f"is {self._names[depth]}, in the backward pass"
        if weight := self._first_bad_weight():
            return f"the first layer that went bad {where}, and {weight} is itself not finite"
        if name:
            others = sum(self._depth(other) == self._depth(name) for other in spoiled) - 1
            if others:
                name += f", with {others} more there"
        parameter = f", and the first bad parameter is {name}" if name else ""
        return f"the first layer that went bad {where}{parameter}"

    def _first_bad_weight(self) -> str | None:
        weights = self._model.named_parameters()
        bad = [
            (number, name)
            for number, (name, weight) in enumerate(weights)
            if not local(weight).isfinite().all()
        ]
        mesh = self._model.mesh
        firsts = mesh.all_stages.gather_objects([(mesh.pp.rank, *first) for first in bad[:1]])
        return min(chain(*firsts))[-1] if any(firsts) else None

    def _least(self, numbers: Iterable[int], default: int) -> int:
        """Return the least of all ranks' `numbers`, or `default` if no rank has any."""
        least = torch.tensor(min(numbers, default=default), device=self._model.mesh.device_type)
        dist.all_reduce(least, dist.ReduceOp.MIN, group=self._model.mesh.all_stages.group)
        return int(least)

    def _depth(self, name: str) -> int:
        """Return the index, among the watched layers, of the one that holds the weight `name`.

        A weight in none of them, such as the last norm's or the head's, gets an index past the end.
        """
        inside = (
            number for number, layer in enumerate(self._names) if name.startswith(f"{layer}.")
        )
        return next(inside, len(self._names))

    def _note(self, number: int, _: Any, inputs: Any, output: Any) -> None:
        hidden = output[0] if isinstance(output, tuple) else output
        if torch.is_grad_enabled() and hidden.numel():
            self._peaks.append((number, torch.linalg.vector_norm(hidden.detach(), math.inf)))
