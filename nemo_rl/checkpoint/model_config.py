"""A model's config.json, with the user's overrides."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub.errors import StrictDataclassError
from transformers import CONFIG_MAPPING, PreTrainedConfig

from nemo_rl.errors import UserError, did_you_mean
from nemo_rl.files import read_json
from nemo_rl.models.causal_lm import CausalLM
from nemo_rl.models.families import check_family

_OLD_ROPE_KEYS = ("rope_scaling", "rope_theta")
_KEY = "policy.hf_config_overrides"


@dataclass(frozen=True)
class ModelConfig:
    parsed: PreTrainedConfig
    stated: dict[str, Any]
    """The file as it would read with the overrides written into it."""
    changes: dict[str, Any]
    """The entries of `stated` that differ from the file."""

    @classmethod
    def read(cls, folder: Path, overrides: Mapping[str, Any]) -> "ModelConfig":
        in_file = read_json(folder / "config.json")
        if in_file.get("model_type") not in CONFIG_MAPPING:
            kind = in_file.get("model_type")
            raise UserError(f"{folder} holds a model of type {kind}, unknown to transformers")
        parse = CONFIG_MAPPING[in_file["model_type"]].from_dict
        try:
            stated = _overridden(in_file, parse(copy.deepcopy(in_file)), overrides)
            parsed = parse(copy.deepcopy(stated))
            check_family(parsed, str(folder))
            CausalLM(parsed)
        except (ValueError, TypeError, KeyError, ArithmeticError, StrictDataclassError) as error:
            raise UserError(
                f"no model can be built from the config of {folder} and {_KEY}: {error!r}"
            ) from error
        return cls(parsed, stated, {k: v for k, v in stated.items() if in_file.get(k) != v})


def _overridden(
    stated: dict[str, Any], parsed: PreTrainedConfig, overrides: Mapping[str, Any]
) -> dict[str, Any]:
    known = stated.keys() | parsed.to_dict().keys() | set(_OLD_ROPE_KEYS)
    stated = dict(stated)
    for key, value in overrides.items():
        inner = getattr(parsed, key, None)
        if key not in known:
            raise UserError(f"{_KEY} has no key {key}; {did_you_mean(key, known)}")
        if isinstance(inner, PreTrainedConfig):
            stated[key] = _overridden(stated.get(key, {}), inner, value)
        elif key not in _OLD_ROPE_KEYS:
            stated[key] = value
    if overrides.keys() & {*_OLD_ROPE_KEYS, "rope_parameters"}:
        stated = {key: value for key, value in stated.items() if key not in _OLD_ROPE_KEYS}
        stated["rope_parameters"] = _rope_parameters(parsed, overrides)
    return stated


def _rope_parameters(parsed: PreTrainedConfig, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """transformers 5.17 would reset whatever an override leaves out, such as the base frequency."""
    present = getattr(parsed, "rope_parameters", None) or {}
    changes = (overrides.get("rope_scaling") or {}) | (overrides.get("rope_parameters") or {})
    if "rope_scaling" in overrides and overrides["rope_scaling"] is None:
        changes.setdefault("rope_type", "default")
    if "type" in changes:
        changes["rope_type"] = changes.pop("type")
    if "rope_theta" in overrides:
        changes["rope_theta"] = overrides["rope_theta"]
    if "rope_theta" in present:
        return present | changes
    if changes.keys() - present.keys():
        places = " or ".join(f"rope_parameters.{kind}" for kind in present) or "text_config"
        raise UserError(f"{_KEY}: this model's rotary settings go under {places}")
    return {kind: settings | changes.get(kind, {}) for kind, settings in present.items()}
