"""A head turns a model's last hidden states into a prediction for each target."""

from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

from torch import Tensor

from nemo_rl.batch.packing import PackedRow
from nemo_rl.kernels.logprobs_chunked import Logprobs
from nemo_rl.parallel.vocabulary import row_logprobs
from nemo_rl.sampling import Sampling

if TYPE_CHECKING:
    from nemo_rl.models.causal_lm import CausalLM

Predictions: TypeAlias = Any
"""A head returns its own NamedTuple of [targets] tensors, whose first field is differentiable."""


class Head(Protocol):
    """A head is the last step of a model's forward pass. The loss gets what it returns."""

    def __call__(
        self,
        model: "CausalLM",
        hidden: Tensor,
        row: PackedRow,
        sampling: Sampling,
        chunk_size: int | None,
    ) -> Predictions:
        """Predict for all targets of `row`, with the same result on every rank that works on it.

        `hidden` [tokens, width] is this rank's part of the row. Two functions in
        parallel/vocabulary.py work under any layout: `predictor_states` picks the states that
        predict targets, and `join_targets` joins the ranks' results.
        """


class LogprobHead:
    """This head gives each target's log-probability, from the model's output embedding."""

    def __call__(
        self,
        model: "CausalLM",
        hidden: Tensor,
        row: PackedRow,
        sampling: Sampling,
        chunk_size: int | None,
    ) -> Logprobs:
        weight = model.vocabulary_tables[-1].weight
        assert isinstance(weight, Tensor)
        vocab_size = model.config.vocab_size
        return row_logprobs(hidden, weight, vocab_size, row, model.mesh, sampling, chunk_size)
