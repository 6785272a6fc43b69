"""A linear layer and a norm that take their kernel as an argument, under the stock names."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn


class Linear(nn.Module):
    def __init__(self, stock: Any, matmul: Callable[[Tensor, Tensor], Tensor]) -> None:
        super().__init__()
        self.weight, self.bias, self._matmul = stock.weight, stock.bias, matmul

    def linear(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """As `F.linear`."""
        output = self._matmul(hidden.flatten(0, -2), weight).view(*hidden.shape[:-1], -1)
        return output if bias is None else output + bias

    def forward(self, hidden: Tensor) -> Tensor:
        return self.linear(hidden, self.weight, self.bias)


class RMSNorm(nn.Module):
    def __init__(self, stock: Any, kernel: Callable[..., Tensor], zero_centred: bool) -> None:
        super().__init__()
        self.weight, self._kernel, self._zero_centred = stock.weight, kernel, zero_centred
        self.eps = stock.eps if hasattr(stock, "eps") else stock.variance_epsilon

    def forward(self, hidden: Tensor) -> Tensor:
        rows = hidden.flatten(0, -2)
        return self._kernel(rows, self.weight, self.eps, self._zero_centred).view(hidden.shape)
