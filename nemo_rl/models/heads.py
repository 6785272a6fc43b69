"""A head turns a model's last hidden states into a prediction for each target."""

from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias

import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedConfig

from nemo_rl.batch.packing import PackedRow
from nemo_rl.kernels.logprobs_chunked import Logprobs
from nemo_rl.models.families import family_of
from nemo_rl.parallel.vocabulary import join_targets, predictor_states, row_logprobs
from nemo_rl.sampling import Sampling

if TYPE_CHECKING:
    from nemo_rl.models.causal_lm import CausalLM

Predictions: TypeAlias = Any
"""A head returns its own NamedTuple of [targets] tensors, whose first field is differentiable."""
SCORE_WEIGHT = "score.weight"
"""A score head's weight [1, width] has this name, here and in transformers' classifiers."""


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
        vocab_size, cap = model.config.vocab_size, logit_cap(model.config)
        return row_logprobs(hidden, weight, vocab_size, row, model.mesh, sampling, chunk_size, cap)


class Scores(NamedTuple):
    """This is what a `ScoreHead` predicts."""

    values: Tensor
    """[targets] Each is the float32 score of all the tokens that come before that target."""


class ScoreHead:
    """This head gives a number for each target: a reward model's reward, or a critic's value."""

    def __call__(
        self,
        model: "CausalLM",
        hidden: Tensor,
        row: PackedRow,
        sampling: Sampling,
        chunk_size: int | None,
    ) -> Scores:
        assert model.score is not None
        states = predictor_states(hidden, row, model.mesh)
        scores = F.linear(states.float(), model.score.weight.float())
        return Scores(join_targets(scores, row, model.mesh)[:, 0].clone())  # FSDP warns of a view.


def logit_cap(config: PreTrainedConfig) -> float | None:
    """Return the soft cap on the logits of the model of a text `config`, if it has one."""
    is_capped = family_of(config.model_type).caps_logits
    return config.final_logit_softcapping if is_capped else None


def has_score_head(config: PreTrainedConfig) -> bool:
    """Say whether `ModelConfig.with_score_head` has marked this config."""
    return bool(getattr(config.get_text_config(), "has_score_head", False))
