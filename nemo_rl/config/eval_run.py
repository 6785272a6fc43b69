"""This module defines the config of `nemo-rl eval`."""

from typing import Self

from pydantic import model_validator

from nemo_rl.config.base_run import RolloutSizes
from nemo_rl.config.data import DataConfig, SourceConfig
from nemo_rl.config.grpo_run import GRPORun

# Engines idle while a batch's last samples end, so a batch fills them many times over.
_BATCH_SAMPLES_PER_DEVICE = 8192


class EvalDataConfig(DataConfig):
    """This is the `data` section of an evaluation, which needs no training source."""

    train: list[SourceConfig] = []


class EvalRun(GRPORun):
    """This is a GRPO config in which every key that only training reads has its default.

    `eval_layout.for_evaluation` takes those keys out. So every device generates, and no rule about
    the trainer's layout or batches can refuse an evaluation.
    """

    data: EvalDataConfig

    @property
    def samples_per_prompt(self) -> int:
        """A row gets this many samples, times its source's `repeat`."""
        return self.eval.num_tests_per_prompt or self.grpo.val_num_generations_per_prompt

    @property
    def rollout_sizes(self) -> RolloutSizes:
        samples = self.samples_per_prompt * self.data.largest_repeat
        prompts = max(_BATCH_SAMPLES_PER_DEVICE // samples, 1) * len(self.devices)
        return RolloutSizes(prompts, prompts, samples, draws_in_flight=1, validation_batch_size=0)

    @model_validator(mode="after")
    def _fp8_samples_are_corrected(self) -> Self:
        """Replace GRPO's rule with none, since there is no gradient to correct."""
        return self

    @model_validator(mode="after")
    def _has_validation_rows(self) -> Self:
        if not self.data.has_validation:
            raise ValueError(
                "there are no validation rows to score; set data.validation or "
                "data.train.split_validation_size"
            )
        return self

    @model_validator(mode="after")
    def _has_samples_for_k(self) -> Self:
        k = self.eval.k_value or 1
        for source in self.data.scored_sources:
            if k > (samples := self.samples_per_prompt * source.repeat):
                raise ValueError(
                    f"eval.k_value={k} is more than the {samples} sample(s) that each row of "
                    f"{source.display_name} gets; raise eval.num_tests_per_prompt"
                )
        return self
