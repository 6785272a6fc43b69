"""This module has a run's teacher judge the samples that its policy drew."""

from dataclasses import dataclass, replace
from typing import Any, Self

from torch import Tensor

from nemo_rl.batch.batch import Batch
from nemo_rl.losses.distillation import LOG_OF_ZERO
from nemo_rl.models.top_k_heads import TopK, TopKHead
from nemo_rl.policy.model_group import ModelGroup
from nemo_rl.policy.worker_group import Policy
from nemo_rl.run.preflight import RunInputs
from nemo_rl.sampling import Sampling


@dataclass(frozen=True)
class Teacher:
    """This is the side model named "teacher", at the temperature at which the policy samples."""

    model: ModelGroup
    vocab_size: int
    temperature: float

    @classmethod
    def of(cls, policy: Policy, inputs: RunInputs[Any, Any]) -> Self:
        temperature = policy.config.generation.temperature
        return cls(policy.side_models["teacher"], _vocab_size(inputs), temperature)

    def with_top_k(self, batch: Batch) -> Batch:
        """Add the columns that the distillation loss reads. The teacher must have a `TopKHead`."""
        top: TopK = self._predict(batch)
        return batch.with_columns(
            "target",
            candidates=top.ids,
            teacher_top_logprobs=top.logprobs,
            teacher_logprobs=self._unknown_ruled_out(top.of_targets, batch),
        )

    def logprobs(self, batch: Batch) -> Tensor:
        """Return each target's log-probability over the whole vocabulary, by the default head."""
        return self._unknown_ruled_out(self._predict(batch).unfiltered, batch)

    def gaps(self, policy: Policy, batch: Batch) -> Tensor:
        """Return the teacher's log-probability of each sampled token, less the policy's.

        Both are over the whole vocabulary, and both models must have their default heads.
        """
        return self.logprobs(batch) - policy.logprobs(batch, Sampling(self.temperature)).unfiltered

    def _unknown_ruled_out(self, logprobs: Tensor, batch: Batch) -> Tensor:
        return logprobs.masked_fill(batch.tokens[batch.loss_mask] >= self.vocab_size, LOG_OF_ZERO)

    def _predict(self, batch: Batch) -> Any:
        # A policy whose vocabulary has more padding can sample an id that the teacher lacks. It
        # stands for no text, so any other id will do in the context of later tokens.
        tokens = batch.tokens.masked_fill(batch.tokens >= self.vocab_size, 0)
        # Without the column of replayed experts, the teacher routes for itself.
        plain = replace(batch, tokens=tokens, columns={})
        return self.model.predict(plain, Sampling(self.temperature))


def top_k_head(inputs: RunInputs[Any, Any], k: int) -> TopKHead:
    """Return the teacher's head for distillation, which picks only ids that the policy has too."""
    shared = min(_vocab_size(inputs), inputs.base_model.config.text.vocab_size)
    return TopKHead(min(k, shared), shared)


def _vocab_size(inputs: RunInputs[Any, Any]) -> int:
    size: int = inputs.side_models["teacher"].base_model.config.text.vocab_size
    return size
