"""This module defines the `value` section, which describes PPO's critic."""

from typing import Any, Literal

from pydantic import ValidationError

from nemo_rl.config.backend import BackendConfig
from nemo_rl.config.generation import Precision
from nemo_rl.config.policy import (
    DTensorConfig,
    OptimizerConfig,
    PolicyConfig,
    RefusedPartsConfig,
    SchedulerEntry,
    SequencePackingConfig,
    TokenBudgetConfig,
)
from nemo_rl.config.section import Count, Name, Positive, Section, message_of
from nemo_rl.config.side_keys import SideTokenizerConfig

# The critic samples nothing, reads only text, and starts from weights on disk.
_ONLY_THE_POLICYS = {
    "init",
    "freeze_vision_tower",
    "generation",
    "router_replay",
    "tokenizer",
    "train_mtp_head",
}


class CriticConfig(PolicyConfig):
    """This is the `value` section, with all that it leaves to `policy` filled in."""

    head = "value"


class ValueConfig(Section):
    """The `value` section says how the critic differs from the policy, whose workers it shares."""

    model_name: Name | None = None
    """The critic starts from this model, which must have the policy's tokenizer. A reward model
    keeps its score head, and any other gets a new one. With null, it is `policy.model_name`.
    """
    hf_config_overrides: dict[str, Any] | None = None
    """These values replace those in the critic's `config.json`. With null, they are the policy's if
    the model is.
    """
    train_global_batch_size: Count | None = None
    """One update of the critic trains on this many samples, which must divide those of a step. With
    null, it is the policy's number.
    """
    train_micro_batch_size: Count | None = None
    """This is as in `policy`, whose setting applies with null."""
    logprob_batch_size: Count | None = None
    """This is as in `policy`, whose setting applies with null."""
    precision: Literal["auto", Precision] = "auto"
    """The critic computes in `bfloat16` or `float32`. `auto` takes the policy's."""
    max_grad_norm: Positive | None = 1.0
    """The critic's gradient is clipped to this norm. With null, it is not clipped."""
    freeze_moe_router: bool = False
    """If true, the critic's routers are not trained."""
    optimizer: OptimizerConfig | None = None
    """This replaces the whole of `policy.optimizer`, which applies with null."""
    scheduler: list[SchedulerEntry] | SchedulerEntry | None = None
    """This is the critic's learning-rate schedule, written like the policy's. With null, its rate
    is constant.
    """
    dtensor_cfg: DTensorConfig | None = None
    """This replaces the policy's whole layout and `lora_cfg`, which apply with null."""
    backend: BackendConfig | None = None
    """This replaces the whole of `policy.backend`, which applies with null."""
    sequence_packing: SequencePackingConfig | None = None
    """This replaces the whole of `policy.sequence_packing`, which applies with null."""
    dynamic_batching: TokenBudgetConfig | None = None
    """This replaces the whole of `policy.dynamic_batching`, which applies with null."""
    refuse_models_with: RefusedPartsConfig = RefusedPartsConfig()
    tokenizer: SideTokenizerConfig = SideTokenizerConfig()

    def beside(self, policy: PolicyConfig) -> CriticConfig:
        """Return the settings of the critic of `policy`."""
        settings = policy.model_dump(exclude=_ONLY_THE_POLICYS)
        is_same_model = self.model_name in (None, policy.model_name)
        if not is_same_model:
            settings["hf_config_overrides"] = {}
        own = self.model_dump()
        settings |= {key: value for key, value in own.items() if value not in (None, "auto")}
        settings |= {key: own[key] for key in ("max_grad_norm", "scheduler")}
        if is_same_model:
            settings["tokenizer"] = {"name": self.tokenizer.name or policy.tokenizer.name}
        try:
            return CriticConfig(**settings)
        except ValidationError as error:
            reason = message_of(error.errors()[0])
            raise ValueError(f"value: {reason}") from None
