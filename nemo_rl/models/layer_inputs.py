"""This module records what each layer of a text model takes in, in the trainer or in an engine.

A layer is a part of a block that has matrices, such as its attention or its MLP. Its input is the
same in every implementation of a model. Its output is not: vLLM may leave that to be summed later.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

LayerInputs = dict[int, dict[str, Tensor]]
"""This has each block's layers, by name and in the order of their use, with their inputs [tokens,
width]. The output of the last norm counts as the input of a `HEAD`, after the last block."""
HEAD = "lm_head"
_LAST_NORMS = ("norm", "norm_f")
_KEPT_TOKENS = 64


class LayerRecorder:
    """This records the passes of `body` over the `tokens` of one sample, and keeps the last few.

    `body` is a text model with blocks as `layers`, which must run uncompiled. The sample may come
    in several passes. `gather` joins the ranks' slices of a pass.
    """

    def __init__(
        self, body: Any, width: int, tokens: int, gather: Callable[[Tensor], Tensor] | None = None
    ) -> None:
        self._width = width
        self._gather = gather
        self._kept = range(tokens)[-_KEPT_TOKENS:]
        self._inputs: LayerInputs = {}
        self._seen: dict[tuple[int, str], int] = {}
        # Our hook goes first, since those of TP replace a layer's input.
        self._hooks = [
            layer.register_forward_pre_hook(
                partial(self._on_input, number, name), with_kwargs=True, prepend=True
            )
            for number, block in enumerate(body.layers)
            for name, layer in block.named_children()
            if any(weight.ndim > 1 for weight in layer.parameters())
        ]
        self._hooks += [
            norm.register_forward_hook(partial(self._on_output, len(body.layers)))
            for name, norm in body.named_children()
            if name in _LAST_NORMS and [*norm.parameters()]  # An early pipeline stage has none.
        ]

    def finish(self) -> LayerInputs:
        """Stop recording, and return the inputs on the CPU, in float32."""
        for hook in self._hooks:
            hook.remove()
        return self._inputs

    def _on_input(self, block: int, name: str, _: nn.Module, args: Any, keywords: Any) -> None:
        for given in (*args, *keywords.values()):
            is_float = isinstance(given, Tensor) and given.is_floating_point()
            if is_float and given.shape[-1] == self._width:
                return self._keep(block, name, given)

    def _on_output(self, block: int, _: nn.Module, __: Any, output: Any) -> None:
        self._keep(block, HEAD, output[0] if isinstance(output, tuple) else output)

    def _keep(self, block: int, name: str, hidden: Tensor) -> None:
        hidden = hidden.detach().reshape(-1, self._width)
        if self._gather:
            hidden = self._gather(hidden)
        seen = self._seen.get((block, name), 0)
        self._seen[block, name] = seen + len(hidden)
        kept = hidden[max(self._kept.start - seen, 0) : max(self._kept.stop - seen, 0)]
        layers = self._inputs.setdefault(block, {})
        layers[name] = torch.cat([layers.get(name, torch.empty(0)), kept.float().cpu()])
