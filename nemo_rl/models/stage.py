"""This module cuts a transformers text model down to the parts that one pipeline stage holds.

The modules of other stages are replaced by ones that do nothing. So the weights keep their names,
and transformers' own loop over the blocks still finds each block's mask and rotary table.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from nemo_rl.parallel.stages import Part


class _Skipped(nn.Module):
    """This passes the hidden states on, in place of `module`."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        # NemotronV3's loop reads a block's `block_type`.
        vars(self).update({name: it for name, it in vars(module).items() if isinstance(it, str)})

    def forward(self, hidden: Tensor, *_: Any, **__: Any) -> Tensor:
        return hidden


class StageBody:
    """This removes from `body` the blocks that are in none of `parts`, and any unneeded last norm.

    The embedding is removed too, unless `keeps_embedding`.
    """

    def __init__(self, body: Any, parts: Sequence[Part], keeps_embedding: bool) -> None:
        self._body = body
        children = {module: name for name, module in body.named_children()}
        embedding = children.pop(body.get_input_embeddings())
        del children[body.layers]
        (self._norm,) = (name for module, name in children.items() if [*module.parameters()])
        if not keeps_embedding:
            setattr(body, embedding, _Skipped(body.get_submodule(embedding)))
        if not parts[-1].is_last:
            setattr(body, self._norm, _Skipped(body.get_submodule(self._norm)))
        self._skipped_norm = _Skipped(body.get_submodule(self._norm))
        self._layers = {part: _only(body.layers, part.blocks) for part in parts}
        body.layers = _only(body.layers, [number for part in parts for number in part.blocks])

    @contextmanager
    def narrowed_to(self, part: Part) -> Iterator[None]:
        """Inside the `with`, the body runs only `part`, and none of the stage's other parts."""
        body = self._body
        layers, norm = body.layers, body.get_submodule(self._norm)
        body.layers = self._layers[part]
        setattr(body, self._norm, norm if part.is_last else self._skipped_norm)
        try:
            yield
        finally:
            body.layers = layers
            setattr(body, self._norm, norm)


def _only(layers: nn.ModuleList, numbers: Sequence[int]) -> nn.ModuleList:
    return nn.ModuleList(
        block if number in numbers else _Skipped(block) for number, block in enumerate(layers)
    )
