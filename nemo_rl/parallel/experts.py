"""Expert parallelism (EP) gives each rank some of a layer's experts."""

from typing import Any

from torch import Tensor, nn

from nemo_rl.parallel.collectives import ALONE, Axis
from nemo_rl.parallel.dispatch.all_to_all import AllToAllDispatcher
from nemo_rl.parallel.dispatch.base import Dispatcher, Mlp, SplitBackward
from nemo_rl.parallel.shards import ShardSpecs, shard_parameter


class RoutedExperts(nn.Module):
    """This layer holds a rank's experts, and a dispatcher that brings them their tokens.

    Every parameter is [experts, ...]. A subclass says what the experts compute.
    """

    count: int
    """This is the number of experts on all ranks together."""
    ep: Axis = ALONE

    def __init__(self) -> None:
        super().__init__()
        self.dispatcher: Dispatcher = AllToAllDispatcher()

    def compute(self, tokens: Tensor, counts: Tensor) -> Tensor:
        """Apply this rank's experts to `tokens` [sum(counts), width], which are sorted by expert.

        Local expert e has `counts[e]` of them, and at least one.
        """
        raise NotImplementedError

    def as_mlp(self) -> Mlp | None:
        """Return the parts of `compute`, if it is a plain MLP that a dispatcher may run itself."""
        return None

    def with_split_backward(self) -> SplitBackward | None:
        """Return a stand-in for one call of `compute`, if the weights' gradients can come last."""
        return None

    def shard_over(self, ep: Axis) -> ShardSpecs:
        """Keep only this rank's experts, and return how each parameter was sharded."""
        self.ep = ep
        specs: ShardSpecs = {}
        for name in dict(self.named_parameters()):
            owner, _, attribute = name.rpartition(".")
            specs |= shard_parameter(self.get_submodule(owner), attribute, 0, ep)
        return specs

    def forward(
        self, hidden: Tensor, chosen: Tensor, weights: Tensor, started: Any = None
    ) -> Tensor:
        """Return the mixed outputs of each token's experts, as `Dispatcher.run` describes."""
        return self.dispatcher.run(self, hidden, chosen, weights, started)
