"""This module checks that a config suits its model, apart from memory."""

from nemo_rl.config.base_run import Config
from nemo_rl.config.policy import PolicyConfig
from nemo_rl.config.side_keys import naming_section
from nemo_rl.errors import UserError
from nemo_rl.generation.settings import check_generation
from nemo_rl.hf.model_config import ModelConfig
from nemo_rl.models.rotary import check_rotary_length
from nemo_rl.parallel.layout import check_layout
from nemo_rl.plan.precision import check_for_model
from nemo_rl.plan.reward_models import check_reward_models
from nemo_rl.plan.side_models import side_architecture


def check_model(model: ModelConfig, config: Config) -> None:
    """Refuse a layout, a sequence length or a feature that the model cannot have.

    Each side model is checked in the same way.
    """
    ranks = len(config.policy_devices)
    _check_one(model, config.policy, ranks)
    if config.generates:
        check_generation(config.policy.generation, model)
    check_reward_models(config)
    for name, side in config.side_models.items():
        with naming_section(name):
            _check_one(side_architecture(side, config.schedule.seed), side.config, ranks)


def _check_one(model: ModelConfig, policy: PolicyConfig, ranks: int) -> None:
    check_layout(policy.layout, ranks, model.dimensions)
    positions = getattr(model.text, "max_position_embeddings", policy.max_total_sequence_length)
    if policy.max_total_sequence_length > positions:
        raise UserError(
            f"policy.max_total_sequence_length={policy.max_total_sequence_length} is beyond the "
            f"model's {positions} positions; lower it, or extend the model with "
            "policy.hf_config_overrides"
        )
    length = policy.max_total_sequence_length
    check_rotary_length(model.text, length, f"policy.max_total_sequence_length={length}")
    for key, is_set in (
        ("router_aux_loss_coef", policy.router_aux_loss_coef),
        ("router_replay.enabled", policy.router_replay.enabled),
    ):
        if is_set and not model.dimensions.experts:
            raise UserError(f"policy.{key} is set, and {policy.model_name} has no router")
    if policy.router_bias_update_rate and not model.has_router_bias:
        raise UserError(
            f"policy.router_bias_update_rate is set, and {policy.model_name} has no router whose "
            "bias only chooses experts; remove it, and balance any with policy.router_aux_loss_coef"
        )
    has_part = {"experts": model.dimensions.experts > 0, "router_bias": model.has_router_bias}
    for part, reason in policy.refuse_models_with:
        if reason and has_part[part]:
            raise UserError(f"for {policy.model_name}, {reason}")
    check_for_model(policy, model)
