"""A linear layer and a norm that take their kernel as an argument, under the stock names."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from nemo_rl.kernels.compiling import mark_dynamic


class Linear(nn.Module):
    """Its kernel is not compiled, so neither is it: each shape would cost a graph of mere views."""

    def __init__(self, stock: Any, matmul: Callable[[Tensor, Tensor], Tensor]) -> None:
        super().__init__()
        self.weight, self.bias, self._matmul = stock.weight, stock.bias, matmul

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def linear(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """As `F.linear`."""
        output = self._matmul(hidden.flatten(0, -2), weight).view(*hidden.shape[:-1], -1)
        output = output if bias is None else output + bias
        mark_dynamic(output, output.ndim - 2)
        return output

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, hidden: Tensor) -> Tensor:
        output: Tensor = self.linear(hidden, self.weight, self.bias)
        return output


class RMSNorm(nn.Module):
    def __init__(self, stock: Any, kernel: Callable[..., Tensor], zero_centred: bool) -> None:
        super().__init__()
        self.weight, self._kernel, self._zero_centred = stock.weight, kernel, zero_centred
        self.eps = stock.eps if hasattr(stock, "eps") else stock.variance_epsilon

    def forward(self, hidden: Tensor) -> Tensor:
        rows = hidden.flatten(0, -2)
        return self._kernel(rows, self.weight, self.eps, self._zero_centred).view(hidden.shape)
