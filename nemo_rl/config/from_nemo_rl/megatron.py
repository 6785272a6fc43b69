"""This module rewrites an enabled `megatron_cfg` as the keys that train in the same way here."""

import logging
from typing import Any

from pydantic import ValidationError

from nemo_rl.config.from_nemo_rl.megatron_defaults import BASE_VALUES
from nemo_rl.config.from_nemo_rl.megatron_sections import (
    LINEAR_LAYERS,
    MegatronConfig,
    MegatronModels,
    MegatronPeft,
)
from nemo_rl.config.from_nemo_rl.rules import is_on
from nemo_rl.config.merge import MergedConfig, Tree, over, value_at
from nemo_rl.config.validation_errors import explain
from nemo_rl.errors import UserError
from nemo_rl.redaction import Key

log = logging.getLogger(__name__)

Settings = dict[str, Any]
"""This maps dotted keys within a model's section to their values."""

_SCHEDULER = "nemo_rl.policy.lr_schedule.WarmupDecayLR"


def uses_megatron(tree: Tree, model: str) -> bool:
    return is_on(value_at(tree, (model, "megatron_cfg", "enabled")))


def clear_dtensor_keys(tree: Tree, model: str, merged: MergedConfig) -> None:
    """Take out the keys of `model` that Megatron does not read, unless an override set them."""
    names = ["optimizer"]
    switch = value_at(tree, (model, "dtensor_cfg", "enabled"))
    if switch is not None and not is_on(switch):
        names.append("dtensor_cfg")
    for name in names:
        kept = _overridden_part(tree[model].pop(name, None), (model, name), merged)
        if kept is not None:
            tree[model][name] = kept


def _overridden_part(node: Any, key: Key, merged: MergedConfig) -> Any:
    if not isinstance(node, dict):
        return node if merged.is_overridden(key) else None
    parts = {name: _overridden_part(node[name], (*key, str(name)), merged) for name in node}
    return {name: part for name, part in parts.items() if part is not None} or None


def translate_megatron(tree: Tree, model: str, algorithm: str, merged: MergedConfig) -> None:
    """Replace the `megatron_cfg` of the section `model` by our keys, and say what they are.

    An override of one of our keys prevails, since our errors and plans name those keys.
    """
    values = over(BASE_VALUES.get((algorithm, model), {}), tree[model].pop("megatron_cfg"))
    megatron = _validated(values, model, merged)
    settings = _layout(megatron) | _fp8(megatron, model) | _lora(megatron.peft)
    if model != "teacher":
        settings |= _optimizer(megatron) | _schedule(megatron) | _routers(megatron, model)
    shown = []
    for name, value in settings.items():
        key = (model, *name.split("."))
        if merged.is_overridden(key) and value_at(tree, key) is not None:
            continue
        _put(tree, key, value)
        merged.origins[key] = f"{model}.megatron_cfg"
        if _is_worth_showing(name, value):
            shown.append(f"{name}={_as_text(value)}")
    log.warning(
        "Megatron is not used here, so %s.megatron_cfg is translated to these keys of %s: %s",
        model,
        model,
        ", ".join(shown) or "the default layout",
    )


def _validated(values: Tree, model: str, merged: MergedConfig) -> MegatronConfig:
    try:
        models = MegatronModels.model_validate({model: {"megatron_cfg": values}})
    except ValidationError as error:
        raise UserError(explain(error, merged, MegatronModels)) from None
    config: MegatronConfig = getattr(models, model).megatron_cfg
    return config


def _layout(megatron: MegatronConfig) -> Settings:
    """Megatron's sizes mean what ours do. In both, EP reuses the ranks of the other axes."""
    tp, pp = megatron.tensor_model_parallel_size, megatron.pipeline_model_parallel_size
    virtual = megatron.virtual_pipeline_model_parallel_size or 1
    settings: Settings = {
        "dtensor_cfg.tensor_parallel_size": tp,
        "dtensor_cfg.pipeline_parallel_size": pp,
        "dtensor_cfg.virtual_pipeline_parallel_size": virtual,
        "dtensor_cfg.context_parallel_size": megatron.context_parallel_size,
        "dtensor_cfg.expert_parallel_size": megatron.expert_model_parallel_size,
        "dtensor_cfg.sequence_parallel": megatron.sequence_parallel,
        "dtensor_cfg.activation_checkpointing": megatron.activation_checkpointing,
    }
    if megatron.optimizer.optimizer_cpu_offload:
        settings["dtensor_cfg.cpu_offload"] = True
    if megatron.moe_enable_deepep or megatron.moe_token_dispatcher_type == "flex":
        settings["backend.dispatcher"] = "fused"
    for name, value in megatron.env_vars.items():
        settings[f"dtensor_cfg.env_vars.{name}"] = value
    return settings


def _optimizer(megatron: MegatronConfig) -> Settings:
    """Megatron's `adam` is AdamW, and neither of its optimizers decays a norm or a bias."""
    optimizer = megatron.optimizer
    settings: Settings = {
        "optimizer.name": "torch.optim.AdamW"
        if optimizer.optimizer == "adam"
        else "torch.optim.SGD",
        "optimizer.kwargs.lr": optimizer.lr,
        "optimizer.kwargs.weight_decay": megatron.weight_decays[1],
        "optimizer.decay_norms_and_biases": False,
    }
    if optimizer.optimizer == "adam":
        settings["optimizer.kwargs.betas"] = [optimizer.adam_beta1, optimizer.adam_beta2]
        settings["optimizer.kwargs.eps"] = optimizer.adam_eps
    else:
        settings["optimizer.kwargs.momentum"] = optimizer.sgd_momentum
    if "clip_grad" in optimizer.model_fields_set:
        settings["max_grad_norm"] = optimizer.clip_grad or None  # At 0, Megatron does not clip.
    return settings


def _schedule(megatron: MegatronConfig) -> Settings:
    scheduler = megatron.scheduler
    kwargs: dict[str, Any] = {}
    if warmup := scheduler.lr_warmup_iters:
        # Megatron ends the warm-up by `lr_decay_iters`, even if the rate is constant after it.
        warmup = min(warmup, scheduler.lr_decay_iters or warmup)
        kwargs |= {"warmup_steps": warmup, "warmup_lr": scheduler.lr_warmup_init}
    if scheduler.lr_decay_style != "constant":
        kwargs |= {
            "decay_style": scheduler.lr_decay_style,
            "decay_end": scheduler.lr_decay_iters,
            "min_lr": megatron.optimizer.min_lr,
        }
    if scheduler.lr_decay_style == "WSD":
        kwargs |= {
            "decay_style": scheduler.lr_wsd_decay_style,
            "decay_steps": scheduler.lr_wsd_decay_iters or scheduler.lr_decay_iters,
        }
    return {"scheduler": {"name": _SCHEDULER, "kwargs": kwargs} if kwargs else None}


def _routers(megatron: MegatronConfig, model: str) -> Settings:
    """Most of these keys change nothing in a dense model, and the model is not yet known.

    So a setting that we cannot match goes into `refuse_models_with`.
    """
    settings: Settings = {"freeze_moe_router": megatron.freeze_moe_router}
    section = f"{model}.megatron_cfg"
    balancing = megatron.moe_router_load_balancing_type
    peft = megatron.peft
    if balancing not in ("none", None) and megatron.moe_aux_loss_coeff != 0:
        settings["refuse_models_with.experts"] = (
            f"Megatron's load-balancing loss is not supported; set {section}."
            f"moe_router_load_balancing_type=none in place of {balancing}, and in SFT balance the "
            "experts with policy.router_aux_loss_coef"
        )
    elif peft and {"linear_fc1", "linear_fc2"} & set(_adapted(peft)):
        settings["refuse_models_with.experts"] = (
            f"Megatron's adapters on experts are not supported; set {section}.peft.target_modules="
            "[linear_qkv,linear_proj]"
        )
    if rate := megatron.moe_router_bias_update_rate:
        settings["refuse_models_with.router_bias"] = (
            f"{section}.moe_router_bias_update_rate={rate} is not supported; set it to 0, and in "
            "SFT move the bias with policy.router_bias_update_rate"
        )
    return settings


def _fp8(megatron: MegatronConfig, model: str) -> Settings:
    if not (fp8 := megatron.fp8_cfg):
        return {}
    if model != "policy":
        raise UserError(
            f"{model}.megatron_cfg.fp8_cfg.enabled=true: FP8 for the {model} model alone is not "
            "supported"
        )
    return {
        "fp8_cfg.enabled": True,
        "fp8_cfg.recipe": fp8.fp8_recipe,
        "fp8_cfg.param_all_gather": fp8.fp8_param,
    }


def _adapted(peft: MegatronPeft) -> list[str]:
    targets = peft.target_modules or LINEAR_LAYERS
    return [name for name in targets if name not in peft.exclude_modules]


def _lora(peft: MegatronPeft | None) -> Settings:
    if not peft:
        return {}
    layers = [layer for name in _adapted(peft) for layer in LINEAR_LAYERS[name]]
    lora = peft.model_dump(include={"enabled", "dim", "alpha", "dropout", "dropout_position"}) | {
        "target_modules": layers,
        "match_all_linear": False,
        "lora_A_init": "xavier" if peft.lora_A_init_method == "xavier" else "uniform",
    }
    return {f"dtensor_cfg.lora_cfg.{name}": value for name, value in lora.items()}


def _put(tree: Tree, key: Key, value: Any) -> None:
    for name in key[:-1]:
        if not isinstance(tree.get(name), dict):
            tree[name] = {}
        tree = tree[name]
    tree[key[-1]] = value


def _is_worth_showing(name: str, value: Any) -> bool:
    """Leave out of the notice what is off, and environment variables, which may be secrets."""
    if name.startswith(("dtensor_cfg.env_vars.", "refuse_models_with.")):
        return False
    if name.endswith("_size"):
        return bool(value > 1)
    return value is not False or name.startswith("optimizer.")


def _as_text(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{name}: {_as_text(part)}" for name, part in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_as_text, value)) + "]"
    return {"True": "true", "False": "false", "None": "null"}.get(str(value), str(value))
