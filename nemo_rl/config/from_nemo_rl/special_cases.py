"""This module handles the keys of NeMo RL whose meaning depends on others, or on the algorithm."""

import logging

from nemo_rl.config.from_nemo_rl.keys import MODELS
from nemo_rl.config.from_nemo_rl.rules import is_on, rule_of
from nemo_rl.config.merge import Tree, value_at
from nemo_rl.errors import UserError

log = logging.getLogger(__name__)

_FUSED_DISPATCHERS = ("deepep", "hybridep")
_AUTOMODEL = ("policy", "dtensor_cfg", "automodel_kwargs")
# NeMo RL reads null as an empty map at these keys.
_NULLABLE_MAPS = (
    ("policy", "hf_config_overrides"),
    ("teacher", "hf_config_overrides"),
    ("policy", "generation", "vllm_kwargs"),
    ("generation", "vllm_kwargs"),
    ("logger", "tensorboard"),
    ("logger", "wandb"),
)


def read_translated_keys(tree: Tree, algorithm: str) -> None:
    """Carry each `Translated` key over to a key of ours, or refuse its value."""
    _check_reference_is_unused(tree, algorithm)
    _check_score_heads(tree, algorithm)
    _check_dropout_position(tree)
    _check_engine(tree)
    _check_loader_arguments(tree)
    _remove_null_maps(tree)
    _translate_lora_exclusions(tree)
    _translate_dispatcher(tree)
    _translate_frozen_tower(tree)
    if value_at(tree, ("rm", "max_num_steps")) == -1:  # The epochs alone then end the run.
        del tree["rm"]["max_num_steps"]


def _check_reference_is_unused(tree: Tree, algorithm: str) -> None:
    """We skip the reference model exactly if there is no KL penalty."""
    key = (algorithm, "skip_reference_policy_logprobs_calculation")
    penalty = value_at(tree, ("loss_fn", "reference_policy_kl_penalty"))
    if is_on(value_at(tree, key)) and penalty != 0:
        raise UserError(
            f"{'.'.join(key)}=true leaves the KL penalty no reference; set it to false, or set "
            "loss_fn.reference_policy_kl_penalty=0"
        )


def _check_score_heads(tree: Tree, algorithm: str) -> None:
    """Here, the algorithm decides which model has a score head, and how that is trained."""
    ours = {"policy": "bradley_terry" if algorithm == "rm" else None, "value": "regression"}
    for model in MODELS:
        key, kind = (model, "reward_model_cfg"), ours.get(model)
        switch = value_at(tree, (*key, "enabled"))
        if switch is not None and is_on(switch) != bool(kind):
            what = "without" if kind else "with"
            raise UserError(
                f"{model}.reward_model_cfg.enabled={str(switch).lower()}: {algorithm} {what} a "
                f"score head on the {model} model is not supported"
            )
        asked = value_at(tree, (*key, "reward_model_type"))
        if kind and asked not in (None, kind):
            raise UserError(
                f"{model}.reward_model_cfg.reward_model_type={asked} is not supported; use {kind}"
            )


def _check_dropout_position(tree: Tree) -> None:
    for model in MODELS:
        lora = value_at(tree, (model, "dtensor_cfg", "lora_cfg"))
        if not (isinstance(lora, dict) and is_on(lora.get("enabled")) and lora.get("dropout")):
            continue
        if (position := lora.get("dropout_position", "pre")) != "pre":
            raise UserError(
                f"{model}'s LoRA has dropout_position={position}: dropout on an adapter's outputs "
                "is not supported; set it to pre, or set dropout to 0"
            )


def _check_engine(tree: Tree) -> None:
    for key in (("policy", "generation", "backend"), ("generation", "backend")):
        if (backend := value_at(tree, key)) in ("megatron", "sglang", "trtllm", "dynamo"):
            raise UserError(
                f"{'.'.join(key)}={backend}: generation with {backend} is not supported; use vllm"
            )


def _check_loader_arguments(tree: Tree) -> None:
    """Refuse a key of `automodel_kwargs` that no table lists, since it may change the model."""
    for model in MODELS:
        loader = (model, *_AUTOMODEL[1:])
        for key in (loader, (*loader, "freeze_config")):
            arguments = value_at(tree, key)
            for name in map(str, arguments) if isinstance(arguments, dict) else ():
                if rule_of((*key, name)) is None:
                    raise UserError(
                        f"{'.'.join(key)}.{name} is not supported, and may change the model; "
                        f"remove it, and set a field of config.json in {model}.hf_config_overrides"
                    )


def _remove_null_maps(tree: Tree) -> None:
    for *parents, name in _NULLABLE_MAPS:
        section = value_at(tree, tuple(parents))
        if isinstance(section, dict) and section.get(name, {}) is None:
            del section[name]


def _translate_lora_exclusions(tree: Tree) -> None:
    """In NeMo RL, `exclude_modules` alone means all linear layers but those."""
    for model in MODELS:
        lora = value_at(tree, (model, "dtensor_cfg", "lora_cfg"))
        if not (isinstance(lora, dict) and is_on(lora.get("enabled"))):
            continue
        if lora.get("exclude_modules") and not lora.get("target_modules"):
            lora["match_all_linear"] = True


def _translate_dispatcher(tree: Tree) -> None:
    """Give a recipe that asks for DeepEP or HybridEP the fused dispatcher, and say so.

    Automodel's keys do not override a `policy.backend` that names one of our dispatchers.
    """
    backend = value_at(tree, ("policy", "backend")) or {}
    theirs = value_at(tree, (*_AUTOMODEL, "backend")) or {}
    if not (isinstance(backend, dict) and isinstance(theirs, dict)):
        return
    asked = backend.get("dispatcher", "auto")
    if asked == "auto":
        asked = "deepep" if theirs.get("enable_deepep") is True else theirs.get("dispatcher")
    if asked in _FUSED_DISPATCHERS:
        sms = {key: value for key, value in theirs.items() if key == "dispatcher_num_sms"}
        tree["policy"]["backend"] = sms | backend | {"dispatcher": "fused"}
        log.warning("Using policy.backend.dispatcher=fused in place of %s.", asked)


def _translate_frozen_tower(tree: Tree) -> None:
    is_frozen = value_at(tree, (*_AUTOMODEL, "freeze_config", "freeze_vision_tower"))
    if is_frozen is not None:
        tree["policy"].setdefault("freeze_vision_tower", is_frozen)
