"""This module defines what the trainer asks of a loss function."""

from collections.abc import Callable
from typing import NamedTuple, Protocol, runtime_checkable

from torch import Tensor

from nemo_rl.batch.batch import Batch
from nemo_rl.kernels.logprobs_chunked import Logprobs


class Loss(NamedTuple):
    """A loss function returns this for one micro-batch.

    The loss of an update is the sum of all totals divided by the sum of all weights. The division
    comes last, so how samples fall into micro-batches and ranks changes only the rounding.
    """

    total: Tensor
    """This is the sum of the losses of the micro-batch's targets or samples."""
    weight: Tensor
    """This is how many targets or samples went into `total`."""
    sums: dict[str, Tensor]
    """These scalars are added up over the update, for metrics."""
    per_target: Tensor | None = None
    """[targets] These values are returned with the update, for the log. They have no gradient."""


LossFunction = Callable[[Logprobs, Batch], Loss]
"""A loss function takes the log-probabilities of a micro-batch's targets, and the micro-batch."""


@runtime_checkable
class PredictsZeroGradient(Protocol):
    """A loss function may also have `zero_gradient`, to spare some samples their backward pass."""

    def zero_gradient(self, batch: Batch) -> Tensor | None:
        """Return a mask [samples] of the samples that will get no gradient, or None if unknown.

        They still get a forward pass and reach the loss function, which decides whether they count
        in its weight and its metrics.
        """
