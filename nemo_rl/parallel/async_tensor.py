"""Async TP moves a split module's first and last matmuls into its hooks, beside the collectives.

The hook before the module all-gathers the hidden states and computes all its column-parallel
layers at once. The module gets their outputs side by side in place of its hidden states, and each
of those layers only picks its columns. The row-parallel layer passes its input on, and the hook
after the module multiplies and reduce-scatters it.

That works because attention and MLPs read only the number of tokens from their hidden states, and
return their last layer's output unchanged.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from nemo_rl.parallel.fused_matmuls import all_gather_linear, linear_reduce_scatter
from nemo_rl.parallel.lora import Adapter
from nemo_rl.parallel.mesh import Mesh


class _MovedLinear(nn.Module):
    """This holds the parameters of a linear layer whose matmul runs in a hook."""

    def __init__(self, base: Any) -> None:
        super().__init__()
        self.weight = base.weight
        self.bias = base.bias
        self.adapter: Adapter | None = getattr(base, "adapter", None)


class AsyncColumnLinear(_MovedLinear):
    """This layer takes its `columns` from the result of `gather_and_project`, and adds its bias."""

    def __init__(self, base: Any, columns: range) -> None:
        super().__init__(base)
        self._start, self._stop = columns.start, columns.stop

    def forward(self, projected: Tensor) -> Tensor:
        own = projected[..., self._start : self._stop]
        return own.contiguous() if self.bias is None else own + self.bias


class AsyncRowLinear(_MovedLinear):
    """This layer returns its input, for `project_and_scatter` to multiply."""

    def forward(self, hidden: Tensor) -> Tensor:
        return hidden

    def project_and_scatter(self, hidden: Tensor, mesh: Mesh) -> Tensor:
        """Return this rank's chunk of the layer's output, summed over the TP ranks."""
        output = linear_reduce_scatter(hidden, self.weight, mesh.tp)
        if self.adapter:
            output = output + self.adapter(hidden, mesh.tp.reduce_scatter)
        return output if self.bias is None else output + self.bias


def gather_and_project(layers: Sequence[AsyncColumnLinear], shard: Tensor, mesh: Mesh) -> Tensor:
    """Return the outputs of `layers` side by side, for all TP ranks' `shard` [n, width]."""
    projected = all_gather_linear(shard, [layer.weight for layer in layers], mesh.tp)
    if not any(layer.adapter for layer in layers):
        return projected
    updates = [
        layer.adapter(shard, mesh.tp.all_gather)
        if layer.adapter
        else projected.new_zeros(len(projected), len(layer.weight))
        for layer in layers
    ]
    return projected + torch.cat(updates, dim=1)
