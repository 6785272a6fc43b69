"""This module checks that a config suits its model, apart from memory."""

from nemo_rl.config.base_run import Config
from nemo_rl.errors import UserError
from nemo_rl.generation.settings import check_generation
from nemo_rl.hf.model_config import ModelConfig
from nemo_rl.parallel.layout import check_layout
from nemo_rl.plan.precision import check_for_model


def check_model(model: ModelConfig, config: Config) -> None:
    """Refuse a layout, a sequence length or a feature that the model cannot have."""
    policy = config.policy
    check_layout(policy.layout, len(config.policy_devices), model.dimensions)
    positions = getattr(model.text, "max_position_embeddings", policy.max_total_sequence_length)
    if policy.max_total_sequence_length > positions:
        raise UserError(
            f"policy.max_total_sequence_length={policy.max_total_sequence_length} is beyond the "
            f"model's {positions} positions; lower it, or extend the model with "
            "policy.hf_config_overrides"
        )
    for key, is_set in (
        ("router_aux_loss_coef", policy.router_aux_loss_coef),
        ("router_replay.enabled", policy.router_replay.enabled),
    ):
        if is_set and not model.dimensions.experts:
            raise UserError(f"policy.{key} is set, and {policy.model_name} has no router")
    check_for_model(policy, model)
    if config.generates:
        check_generation(policy.generation, model)
