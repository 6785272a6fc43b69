"""This module defines the `teacher` section."""

from typing import Any, Literal, Self

from pydantic import ValidationError, model_validator

from nemo_rl.config.backend import BackendConfig
from nemo_rl.config.base_run import SideModelConfig
from nemo_rl.config.generation import Precision
from nemo_rl.config.policy import (
    DTensorConfig,
    PolicyConfig,
    SequencePackingConfig,
    TokenBudgetConfig,
)
from nemo_rl.config.section import Count, Name, Section, message_of
from nemo_rl.config.side_keys import SideTokenizerConfig


class TeacherConfig(Section):
    """The `teacher` section names a frozen model that shares the policy's workers."""

    model_name: Name
    """This is the teacher: a hub name, a folder with safetensors weights, or a checkpoint's step
    folder. It must have the policy's tokenizer.
    """
    hf_config_overrides: dict[str, Any] = {}
    """These values replace those in the teacher's `config.json`."""
    precision: Literal["auto", Precision] = "auto"
    """The teacher is stored and computes in `bfloat16` or `float32`. `auto` takes the policy's."""
    logprob_batch_size: Count | None = None
    """This is as `policy.logprob_batch_size`. With null, the policy's setting applies."""
    logprob_chunk_size: Count | None = None
    """The teacher's logits are computed for this many tokens at a time. With null, it chooses."""
    tokenizer: SideTokenizerConfig = SideTokenizerConfig()
    backend: BackendConfig = BackendConfig()
    dtensor_cfg: DTensorConfig = DTensorConfig()
    sequence_packing: SequencePackingConfig = SequencePackingConfig()
    dynamic_batching: TokenBudgetConfig = TokenBudgetConfig()

    @property
    def idle_keys(self) -> dict[str, bool]:
        """This maps keys that the section shares with `policy` to whether they are set in vain."""
        axes = self.dtensor_cfg
        return {
            "teacher.dtensor_cfg.activation_checkpointing": axes.activation_checkpointing,
            "teacher.dtensor_cfg.env_vars": bool(axes.env_vars),
        }

    def as_side_model(self, policy: PolicyConfig) -> dict[str, SideModelConfig]:
        """Return the entry of `Config.side_models` for this teacher of `policy`."""
        settings = self.model_dump() | {
            "max_total_sequence_length": policy.max_total_sequence_length,
            "train_micro_batch_size": policy.train_micro_batch_size,
            "logprob_batch_size": self.logprob_batch_size or policy.logprob_batch_size,
            "precision": policy.precision if self.precision == "auto" else self.precision,
        }
        try:
            return {"teacher": SideModelConfig(PolicyConfig.model_validate(settings))}
        except ValidationError as error:
            reason = message_of(error.errors()[0])
            raise ValueError(f"teacher: {reason}") from None

    @model_validator(mode="after")
    def _has_no_adapters(self) -> Self:
        if self.dtensor_cfg.lora_cfg.enabled:
            raise ValueError(
                "a teacher is not trained, so set dtensor_cfg.lora_cfg.enabled=false; for a "
                "teacher that has adapters, name its step folder in model_name"
            )
        return self
