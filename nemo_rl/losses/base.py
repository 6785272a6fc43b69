"""What the trainer asks of a loss."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from nemo_rl.batch.batch import Batch
from nemo_rl.kernels.logprobs_chunked import Logprobs


class Loss(NamedTuple):
    """A micro-batch's share of an update, whose loss is the sum of totals over the sum of weights.

    The division comes last, so how samples fall into micro-batches and ranks changes nothing.
    """

    total: Tensor
    weight: Tensor
    sums: dict[str, Tensor]
    """Scalars to add up over the update, for metrics."""


LossFunction = Callable[[Logprobs, Batch], Loss]
