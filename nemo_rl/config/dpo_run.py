"""This module defines the config of a DPO run, and the sections that only it has."""

from pathlib import Path
from typing import Self

from pydantic import field_validator, model_validator

from nemo_rl.config.common_sections import CheckpointingConfig
from nemo_rl.config.pairs import PairRun
from nemo_rl.config.section import Folder, NonNegative, Positive
from nemo_rl.config.supervised import SupervisedConfig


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


class DPOCheckpointingConfig(CheckpointingConfig):
    """This is the `checkpointing` section with the defaults for DPO."""

    checkpoint_dir: Folder = Path("results/dpo")
    """Checkpoints go into this folder, with one subfolder for each saved step."""
    metric_name: str | None = "val:loss"
    """This metric ranks the checkpoints for `keep_top_k`: `val:loss`, `val:accuracy`, `train:loss`
    or `train:accuracy`. A checkpoint whose step lacks the metric ranks last. With null, the newest
    ones are kept.
    """

    @field_validator("metric_name")
    @classmethod
    def _without_the_sets_name(cls, name: str | None) -> str | None:
        """NeMo RL writes `val:loss` as `val:validation-default_loss`."""
        return name and name.replace("val:validation-default_", "val:", 1)


class DPORun(PairRun):
    """This is the whole config of `nemo-rl dpo`."""

    algorithm = "dpo"

    dpo: DPOConfig = DPOConfig()
    checkpointing: DPOCheckpointingConfig = DPOCheckpointingConfig()

    @property
    def frozen_models(self) -> tuple[str, ...]:
        return ("reference",)
