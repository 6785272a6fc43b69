"""A model's config.json, with the user's overrides."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING, PreTrainedConfig

from nemo_rl.config.policy import LoraConfig
from nemo_rl.errors import UserError, did_you_mean
from nemo_rl.files import read_json
from nemo_rl.hf.quantization import refuse_quantized_config, refuse_quantized_folder
from nemo_rl.models.causal_lm import CausalLM
from nemo_rl.models.costs import Costs
from nemo_rl.models.families import FAMILIES, family_of, tower_of
from nemo_rl.models.family import Family
from nemo_rl.models.generic import uneven_layers, unsupported_reason
from nemo_rl.models.layers.vision import TowerUse
from nemo_rl.models.lora import LoraSpec
from nemo_rl.models.lora_targets import adapted_layers
from nemo_rl.parallel.layout import Dimensions

_OLD_ROPE_KEYS = ("rope_scaling", "rope_theta")
_KEY = "policy.hf_config_overrides"


@dataclass(frozen=True)
class ModelConfig:
    parsed: PreTrainedConfig
    stated: dict[str, Any]
    """The file as it would read with the overrides written into it."""
    changes: dict[str, Any]
    """The entries of `stated` that differ from the file."""
    dimensions: Dimensions
    costs: Costs
    tower: TowerUse = "absent"
    lora: LoraSpec | None = None

    @property
    def family(self) -> Family:
        return family_of(self.parsed.model_type)

    @property
    def text(self) -> PreTrainedConfig:
        """The part of `parsed` that describes the text model."""
        return self.parsed.get_text_config()

    @property
    def routed_layers(self) -> list[int]:
        """The blocks that have a router."""
        model = CausalLM(self.parsed)
        return [i for i, it in enumerate(model.blocks) if model.routers.keys() & it.modules()]

    def with_tower(self, frozen: bool, has_images: bool = False) -> "ModelConfig":
        """The vision tower is part of the model if it is trained, or has images to encode."""
        if frozen and not has_images:
            return self
        if not tower_of(self.parsed):
            raise UserError(
                f"a {self.parsed.model_type} model has no vision tower to train; set "
                "policy.freeze_vision_tower=true, or use a multimodal Qwen3.5 or Gemma3"
            )
        use: TowerUse = "frozen" if frozen else "trained"
        return replace(self, tower=use, costs=CausalLM(self.parsed, tower=use).costs)

    def with_lora(self, config: LoraConfig, seed: int) -> "ModelConfig":
        if not config.enabled:
            return self
        model = CausalLM(self.parsed)
        layers = adapted_layers(model, config.target_modules, config.exclude_modules)
        return replace(self, lora=LoraSpec(layers, config.dim, config.alpha, config.dropout, seed))

    @classmethod
    def read(cls, folder: Path, overrides: Mapping[str, Any]) -> "ModelConfig":
        refuse_quantized_folder(folder)
        return cls.of(read_json(folder / "config.json"), overrides, str(folder))

    @classmethod
    def of(cls, in_file: dict[str, Any], overrides: Mapping[str, Any], name: str) -> "ModelConfig":
        kind = in_file.get("model_type")
        if not isinstance(kind, str) or kind not in CONFIG_MAPPING:
            raise UserError(f"{name} holds a model of type {kind}, unknown to transformers")
        try:
            stated = _overridden(in_file, _parse(in_file), overrides)
            refuse_quantized_config(stated, name)
            parsed = _parse(stated)
            _check_supported(parsed, name)
            model = CausalLM(parsed)
            dimensions, costs = model.dimensions, model.costs
        except UserError:
            raise
        except Exception as error:  # Any model's code runs here, and may fail in any way.
            raise UserError(
                f"no model can be built from the config of {name} and {_KEY}: {error!r}"
            ) from error
        changes = {key: value for key, value in stated.items() if in_file.get(key) != value}
        return cls(parsed, stated, changes, dimensions, costs)


def _parse(stated: dict[str, Any]) -> PreTrainedConfig:
    """transformers 5.17 writes an infinity as a map, and decodes it only when it opens the file."""
    kind = CONFIG_MAPPING[stated["model_type"]]
    return kind.from_dict(kind._decode_special_floats(copy.deepcopy(stated)))


def _check_supported(config: PreTrainedConfig, name: str) -> None:
    if family := FAMILIES.get(config.model_type):
        if reason := uneven_layers(config):
            raise UserError(f"{name} is not supported: {reason}")
        for key in family.refused:
            if value := getattr(config.get_text_config(), key, None):
                raise UserError(f"{name} sets {key}={value}, which is not supported")
    elif reason := unsupported_reason(config):
        raise UserError(
            f"{name} is a {config.model_type} model, which is not supported: {reason}. The "
            f"supported types are {', '.join(FAMILIES)}, and others with plain attention"
        )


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
            if not isinstance(value, dict):
                raise UserError(f"{_KEY}.{key}={value} must be a map of the keys to change")
            stated[key] = _overridden(stated.get(key) or {}, inner, value)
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
