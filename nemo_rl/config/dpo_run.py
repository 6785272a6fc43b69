"""This module defines the config of a DPO run, and the sections that only it has."""

from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, model_validator

from nemo_rl.config.common_sections import CheckpointingConfig
from nemo_rl.config.data import SourceConfig
from nemo_rl.config.policy import PolicyConfig
from nemo_rl.config.section import Count, Folder, Name, NonNegative, Positive
from nemo_rl.config.supervised import ExampleDataConfig, SupervisedConfig, SupervisedRun


class DPOConfig(SupervisedConfig):
    """The `dpo` section sets the loss, the schedule and the validation of a DPO run."""

    reference_policy_kl_penalty: Positive = 0.05
    """This is DPO's beta. A higher value keeps the policy nearer to the starting model."""
    preference_loss_weight: NonNegative = 1.0
    """The preference loss is multiplied by this."""
    sft_loss_weight: NonNegative = 0.0
    """The chosen reply's negative log-likelihood is multiplied by this, and added to the loss."""
    preference_average_log_probs: bool = False
    """If true, a reply's reward is the mean of its tokens' log-ratios, and not their sum."""
    sft_average_log_probs: bool | None = None
    """If true, the chosen reply's negative log-likelihood is the mean over its tokens, and not the
    sum. With null, this follows `preference_average_log_probs`.
    """

    @property
    def averages_sft_loss(self) -> bool:
        if self.sft_average_log_probs is None:
            return self.preference_average_log_probs
        return self.sft_average_log_probs

    @model_validator(mode="after")
    def _has_a_loss(self) -> Self:
        if not (self.preference_loss_weight or self.sft_loss_weight):
            raise ValueError("preference_loss_weight and sft_loss_weight are both 0; raise one")
        return self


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


class DPOCheckpointingConfig(CheckpointingConfig):
    """This is the `checkpointing` section with the defaults for DPO."""

    checkpoint_dir: Folder = Path("results/dpo")
    """Checkpoints go into this folder, with one subfolder for each saved step."""
    metric_name: str | None = "val:loss"
    """This metric ranks the checkpoints for `keep_top_k`: `val:loss`, `val:accuracy`, `train:loss`
    or `train:accuracy`. A checkpoint whose step lacks the metric ranks last. With null, the newest
    ones are kept.
    """


class DPORun(SupervisedRun):
    """This is the whole config of `nemo-rl dpo`."""

    algorithm = "dpo"
    rankings = ("val:loss", "val:accuracy", "train:loss", "train:accuracy")

    dpo: DPOConfig = DPOConfig()
    policy: PairPolicyConfig
    data: PairDataConfig
    checkpointing: DPOCheckpointingConfig = DPOCheckpointingConfig()

    @property
    def frozen_models(self) -> tuple[str, ...]:
        return ("reference",)

    @model_validator(mode="after")
    def _has_no_router_aux_loss(self) -> Self:
        if self.policy.router_aux_loss_coef:
            raise ValueError("policy.router_aux_loss_coef is for SFT; set it to 0")
        return self
