"""This module defines what the configs share whose runs learn from written replies."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from nemo_rl.config.base_run import Config
from nemo_rl.config.common_sections import ScheduleConfig
from nemo_rl.config.data import DataConfig
from nemo_rl.config.generation import GenerationConfig
from nemo_rl.config.policy import PolicyConfig
from nemo_rl.config.section import Count


class SupervisedConfig(ScheduleConfig):
    """These keys set the validation of a run that generates nothing."""

    val_at_start: bool = True
    """If true and there is validation data, the run validates before its first step, and logs that
    as step 0.
    """
    val_batches: Annotated[int, Field(ge=-1)] = 8
    """A validation reads at most this many batches. With 0 or -1, it reads them all."""
    val_global_batch_size: Count = 32
    """A validation batch has this many rows."""
    val_micro_batch_size: Count = 1
    """If `policy.logprob_batch_size` is null, passes with no gradient use this value for it."""

    @property
    def max_validation_rows(self) -> int | None:
        return self.val_batches * self.val_global_batch_size if self.val_batches > 0 else None


class ExampleDataConfig(DataConfig):
    """This extends the `data` section with the tokens that are added around a row's text."""

    add_bos: bool | None = None
    """If true, a row that does not start with the BOS token gets one. With null, it gets one only
    if the tokenizer adds it, as in GRPO. A row of `input_ids` never gets one.
    """
    add_eos: bool = True
    """If true, a row that does not end with the EOS token gets one, before any truncation. A row of
    `input_ids` never gets one.
    """


class SupervisedRun(Config):
    """A subclass's own section must be a `SupervisedConfig`."""

    data: ExampleDataConfig

    @property
    def schedule(self) -> SupervisedConfig:
        section: SupervisedConfig = getattr(self, self.algorithm)
        return section

    @property
    def max_row_length(self) -> int:
        length = self.policy.max_total_sequence_length
        return min(length, self.data.max_input_seq_length or length)

    @property
    def policy_for_workers(self) -> PolicyConfig:
        """This is `policy`, with `val_micro_batch_size` in place of a null `logprob_batch_size`."""
        size = self.policy.logprob_batch_size or self.schedule.val_micro_batch_size
        return self.policy.model_copy(update={"logprob_batch_size": size})

    def _other_idle_keys(self) -> dict[str, bool]:
        sources = self.data.train_sources + self.data.validation_sources
        section, schedule = self.algorithm, self.schedule
        return super()._other_idle_keys() | {
            "policy.generation": self.policy.generation != GenerationConfig(),
            "policy.router_replay": self.policy.router_replay.enabled,
            "env_name": any(source.env_name for source in sources),
            "continue_final_message": any(source.continue_final_message for source in sources),
            f"{section}.val_at_start": schedule.val_at_start and not self.data.has_validation,
            f"{section}.val_micro_batch_size": (
                schedule.val_micro_batch_size > 1
                and self.policy.logprob_batch_size not in (None, schedule.val_micro_batch_size)
            ),
            "logger.num_val_samples_to_print": self.logger.num_val_samples_to_print > 0,
        }

    def rendering_settings(self, tokenizer_adds_bos: bool) -> list[object]:
        adds_bos = tokenizer_adds_bos if self.data.add_bos is None else self.data.add_bos
        return [adds_bos, self.data.add_eos]

    @model_validator(mode="after")
    def _can_validate(self) -> Self:
        section, schedule = self.algorithm, self.schedule
        if (schedule.val_period or schedule.val_at_end) and not self.data.has_validation:
            raise ValueError(
                "validation is on and there is no data for it; set data.validation or "
                f"data.train.split_validation_size, or turn it off with {section}.val_period=0 "
                f"{section}.val_at_end=false"
            )
        return self
