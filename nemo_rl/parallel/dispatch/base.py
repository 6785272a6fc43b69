"""This module says what a dispatcher and a layer of experts ask of each other."""

from typing import Any, NamedTuple, Protocol

from torch import Tensor

from nemo_rl.kernels.expert_rows import Activation
from nemo_rl.parallel.collectives import Axis


class Mlp(NamedTuple):
    """These experts compute `second(activation(first(x)))`, with torch's grouped matmul."""

    first: Tensor
    """[experts, inner, width]"""
    activation: Activation
    second: Tensor
    """[experts, width, units]"""


class SplitBackward(Protocol):
    """This stands for one call of `compute`, whose backward pass leaves out the `weights`."""

    @property
    def weights(self) -> tuple[Tensor, ...]: ...

    def __call__(self, rows: Tensor, counts: Tensor) -> Tensor: ...

    def weight_gradients(self) -> tuple[Tensor, ...]:
        """Compute the gradients of `weights`, once the backward pass has run."""


class LocalExperts(Protocol):
    """These are one rank's experts of one layer. `RoutedExperts` describes the members."""

    count: int
    ep: Axis

    def compute(self, tokens: Tensor, counts: Tensor) -> Tensor: ...

    def as_mlp(self) -> Mlp | None: ...

    def with_split_backward(self) -> SplitBackward | None: ...


class Dispatcher(Protocol):
    """This is the replaceable part of expert parallelism. All EP ranks must make the same calls."""

    def start(self, experts: LocalExperts, hidden: Tensor, chosen: Tensor) -> Any:
        """Begin to send the tokens if that can overlap with other work, and return a handle."""

    def run(
        self, experts: LocalExperts, hidden: Tensor, chosen: Tensor, weights: Tensor, started: Any
    ) -> Tensor:
        """Send `hidden` [tokens, width] to the experts `chosen` [tokens, top_k].

        Return the sum of their outputs [tokens, width], each multiplied by its entry of `weights`.
        A token's choices must all differ. `started` is the result of `start`, or None.
        """
