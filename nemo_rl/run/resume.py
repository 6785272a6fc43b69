"""This module decides whether a run may resume from a checkpoint."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from nemo_rl.checkpoint.description import read_description
from nemo_rl.checkpoint.store import TrainingInfo, read_saved_config
from nemo_rl.config.load import to_yaml
from nemo_rl.errors import UserError
from nemo_rl.models.lora import LoraSpec
from nemo_rl.policy.trainer import SideModel
from nemo_rl.redaction import without_secrets
from nemo_rl.run import format_1
from nemo_rl.run.experiment import identify_side_model
from nemo_rl.run.preflight import RunInputs

log = logging.getLogger(__name__)


def check_resumable(folder: Path, info: TrainingInfo, inputs: RunInputs[Any, Any]) -> None:
    """Refuse a checkpoint whose algorithm, starting model, adapters or optimizer differ.

    The overrides of the model's config must match too, and so must whether it has a vision tower.
    LoRA's dropout may change, and so may every setting of the optimizer but its name. If the
    checkpoint has no optimizer state, any optimizer is accepted, with a warning. A side model that
    is trained must match in the same ways.
    """
    config, policy, base_model = inputs.config, inputs.config.policy, inputs.base_model
    before = read_saved_config(folder)
    description = read_description(folder / "policy")
    saved = before["policy"]
    afresh = "set checkpointing.checkpoint_dir to start a new run"
    if config.algorithm not in before:
        raise UserError(
            f"{folder} is not from nemo-rl {config.algorithm}; {afresh}, and to start that "
            f"from this checkpoint's weights, set policy.model_name={folder}"
        )
    if (init := saved.get("init", "pretrained")) != policy.init:
        raise UserError(f"{folder} was trained with policy.init={init}; set that, or {afresh}")
    if info.model_fingerprint != base_model.fingerprint:
        if init == "random":
            algorithm = config.algorithm
            raise UserError(
                f"{folder} began from other random weights, those of {algorithm}.seed="
                f"{before[algorithm]['seed']} and the config in its policy/model; restore "
                f"both, or {afresh}"
            )
        raise UserError(
            f"{folder} was trained from {saved['model_name']}, whose weights are not those "
            f"now in {policy.model_name}; {afresh}"
        )
    if saved["hf_config_overrides"] != without_secrets(policy.hf_config_overrides):
        raise UserError(
            f"{folder} was trained with policy.hf_config_overrides="
            f"{saved['hf_config_overrides']}; restore that, or {afresh}"
        )
    if _adapters(description.lora) != _adapters(base_model.config.lora):
        raise UserError(
            f"{folder} was trained with policy.dtensor_cfg.lora_cfg="
            f"{saved['dtensor_cfg']['lora_cfg']}, and this run's adapters differ; restore "
            f"that, or {afresh}"
        )
    if description.holds_tower == (base_model.config.tower == "absent"):
        raise UserError(
            f"of {folder} and this run, only one has a vision tower; restore "
            f"policy.freeze_vision_tower and whether the rows have images, or {afresh}"
        )
    if description.holds_mtp != policy.train_mtp_head:
        raise UserError(
            f"{folder} was trained with policy.train_mtp_head={str(description.holds_mtp).lower()}"
            f"; restore that, or {afresh}"
        )
    if not (folder / "policy" / "optimizer").exists():
        log.warning("%s holds no optimizer state, so the optimizer starts afresh", folder)
    elif saved["optimizer"]["name"] != policy.optimizer.name:
        raise UserError(
            f"{folder} holds the state of {saved['optimizer']['name']}, not of "
            f"{policy.optimizer.name}; {afresh}"
        )
    for name, side in inputs.trained_side_models.items():
        if difference := _side_model_difference(folder / name, side, info, before):
            raise UserError(f"{folder / name} {difference}; restore that, or {afresh}")


def _side_model_difference(
    folder: Path, side: SideModel, info: TrainingInfo, before: Mapping[str, Any]
) -> str | None:
    """Say why the state in `folder` is not that of `side`. `before` is the checkpoint's config."""
    name = folder.name
    if info.experiment.get(name) != identify_side_model(side):
        return f"was trained from another {name}.model_name, or with other hf_config_overrides"
    if _adapters(read_description(folder).lora) != _adapters(side.base_model.config.lora):
        return f"was trained with other adapters in {name}.dtensor_cfg.lora_cfg"
    optimizer = (before[name]["optimizer"] or before["policy"]["optimizer"])["name"]
    if (folder / "optimizer").exists() and optimizer != side.config.optimizer.name:
        return f"holds the state of {optimizer}, not of {side.config.optimizer.name}"
    return None


def check_same_experiment(
    folder: Path,
    info: TrainingInfo,
    inputs: RunInputs[Any, Any],
    experiment: Mapping[str, str],
    has_same_order: bool,
) -> int:
    """Refuse another experiment's checkpoint, unless `checkpointing.resume_with_changes` is true.

    If the run may resume, warn of any config keys that differ from the checkpoint's.

    Return the last step that belongs to an earlier experiment. That is this checkpoint's step if
    the experiment has changed, or if `resume_with_changes` is true now and was false when the
    checkpoint was saved. Otherwise it is the step that the checkpoint recorded, which is 0 if the
    experiment has never changed. `keep_top_k` neither counts nor deletes the checkpoints up to the
    returned step.
    """
    config = inputs.config
    before, after = read_saved_config(folder), yaml.safe_load(to_yaml(config))
    if info.format_version == 1:
        format_1.check_same_bos(before, inputs)
        changes = format_1.changed_parts(before, after, has_same_order)
    else:
        parts = {**experiment, **info.experiment}
        changes = [part for part in parts if experiment.get(part) != info.experiment.get(part)]
    keys = ", ".join(_differences(without_secrets(before), after))
    is_allowed = config.checkpointing.resume_with_changes
    if changes and not is_allowed:
        differing = " and its ".join(changes)
        raise UserError(
            f"{folder} is from another experiment, which differs in its {differing}. "
            "Set checkpointing.checkpoint_dir to a new folder to start a new run, or "
            "checkpointing.resume_with_changes=true to go on from this checkpoint and keep it. "
            f"Keys that differ: {keys or 'none, so a file has changed'}"
        )
    if keys:
        log.warning("These keys differ from those of %s: %s", folder, keys)
    # If `resume_with_changes` has just been turned on, it may be for a change that no hash shows,
    # such as one to a judge model.
    was_allowed = before["checkpointing"].get("resume_with_changes")
    if changes or (is_allowed and not was_allowed):
        log.info("Checkpoints up to step %d will be kept, and not ranked.", info.step)
        return info.step
    return info.inherited_steps


def _adapters(lora: LoraSpec | None) -> object:
    """Return the LoRA settings that must match on a resume. Dropout and the seed may change."""
    return lora and (lora.adapted, lora.dim, lora.alpha)


def _differences(before: Any, after: Any, key: str = "") -> list[str]:
    if not (isinstance(before, dict) and isinstance(after, dict)):
        return [key.removeprefix(".")] if before != after else []
    return [
        changed
        for name in before | after
        for changed in _differences(before.get(name), after.get(name), f"{key}.{name}")
    ]
