"""This module defines what the configs of DPO and of reward models share: their rows are pairs."""

from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from nemo_rl.config.data import SourceConfig
from nemo_rl.config.policy import PolicyConfig
from nemo_rl.config.section import Count, Name
from nemo_rl.config.supervised import ExampleDataConfig, SupervisedRun


class PairPolicyConfig(PolicyConfig):
    """This is the `policy` section of a run whose rows are pairs, which are never parted."""

    samples_per_row = 2

    train_global_batch_size: Count = 128
    """One optimizer update trains on this many pairs."""
    train_micro_batch_size: Count = 2
    """A training micro-batch has room for this many pairs of full length. This applies only if
    `train_mb_tokens` is `auto` on a CPU, or if neither `sequence_packing` nor `dynamic_batching` is
    enabled.
    """


class PairSourceConfig(SourceConfig):
    """This is a source whose rows have two replies."""

    chosen_key: Name = "chosen"
    """This column holds the better replies."""
    rejected_key: Name = "rejected"
    """This column holds the worse replies."""

    @property
    def reply_columns(self) -> tuple[str, ...]:
        return self.chosen_key, self.rejected_key

    @model_validator(mode="before")
    @classmethod
    def _with_prompt_key_renamed(cls, keys: Any) -> Any:
        """NeMo RL's sources of pairs have `prompt_key` for `input_key`."""
        if not isinstance(keys, dict) or "prompt_key" not in keys:
            return keys
        others = dict(keys)
        column = others.pop("prompt_key")
        if column is not None and others.get("input_key") not in (None, column):
            raise ValueError("prompt_key is another name for input_key; set only one of them")
        return others if column is None else others | {"input_key": column}

    @model_validator(mode="after")
    def _has_two_columns(self) -> Self:
        if self.output_key:
            raise ValueError("a pair has no output_key; set chosen_key and rejected_key")
        return self


class PairDataConfig(ExampleDataConfig):
    """This is the `data` section of a run whose rows are pairs."""

    train: Annotated[list[PairSourceConfig], Field(min_length=1)]  # type: ignore[assignment]
    """The training rows come from this source, or this list of sources."""
    validation: list[PairSourceConfig] | None = None  # type: ignore[assignment]
    """The validation rows come from this source or list of sources, in addition to any that the
    training sources hold out.
    """
    default: PairSourceConfig = PairSourceConfig()


class PairRun(SupervisedRun):
    """This is the config of a run that learns to prefer one reply to another."""

    rankings = ("val:loss", "val:accuracy", "train:loss", "train:accuracy")

    policy: PairPolicyConfig
    data: PairDataConfig
