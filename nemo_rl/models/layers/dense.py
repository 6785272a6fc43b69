"""These layers run a given kernel, and keep the parameter names of the layers that they replace."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from nemo_rl.kernels.compiling import mark_dynamic


class Linear(nn.Module):
    """This linear layer multiplies with `matmul`, such as an FP8 kernel.

    The kernel cannot be compiled, so the whole layer is kept from the compiler. Otherwise torch
    would compile the reshapes around the kernel once for each shape, for no gain.
    """

    def __init__(self, hf_module: Any, matmul: Callable[[Tensor, Tensor], Tensor]) -> None:
        super().__init__()
        self.weight = hf_module.weight
        self.bias = hf_module.bias
        self._matmul = matmul

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def linear(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Compute what `F.linear` does, with this layer's kernel."""
        output = self._matmul(hidden.flatten(0, -2), weight).view(*hidden.shape[:-1], -1)
        output = output if bias is None else output + bias
        mark_dynamic(output, output.ndim - 2)
        return output

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, hidden: Tensor) -> Tensor:
        output: Tensor = self.linear(hidden, self.weight, self.bias)
        return output


class RMSNorm(nn.Module):
    """This RMS norm runs `kernel`. If it is `zero_centered`, it multiplies by 1 + weight."""

    def __init__(self, hf_module: Any, kernel: Callable[..., Tensor], zero_centered: bool) -> None:
        super().__init__()
        self.weight = hf_module.weight
        self._kernel = kernel
        self._zero_centered = zero_centered
        self.eps = hf_module.eps if hasattr(hf_module, "eps") else hf_module.variance_epsilon

    def forward(self, hidden: Tensor) -> Tensor:
        tokens = hidden.flatten(0, -2)
        return self._kernel(tokens, self.weight, self.eps, self._zero_centered).view(hidden.shape)
