"""This module reads a model's config.json, applies overrides, and refuses unsupported models."""

import copy
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from transformers import CONFIG_MAPPING, PreTrainedConfig

from nemo_rl.config.policy import LoraConfig, PolicyConfig
from nemo_rl.errors import UserError, did_you_mean
from nemo_rl.files import read_json
from nemo_rl.hf.classifiers import as_classifier, check_has_classifier
from nemo_rl.hf.config_keys import (
    OVERRIDES_KEY,
    check_ignored_keys,
    check_vllm_follows,
    refuse_ignored,
)
from nemo_rl.hf.quantization import quantized_blocks, without_quantization
from nemo_rl.models.causal_lm import CausalLM
from nemo_rl.models.costs import Costs
from nemo_rl.models.families import FAMILIES, family_of, tower_of
from nemo_rl.models.family import Family
from nemo_rl.models.generic import ignored_layer_types, uneven_layers, unsupported_reason
from nemo_rl.models.layers.vision import TowerUse
from nemo_rl.models.lora import LoraSpec
from nemo_rl.models.lora_targets import find_targets
from nemo_rl.models.moe.routers import selection_bias
from nemo_rl.models.mtp import MODELS_WITH_MTP, mtp_config, mtp_layout
from nemo_rl.models.rotary import unstated_mrope
from nemo_rl.parallel.layout import Dimensions

_OLD_ROPE_KEYS = ("rope_scaling", "rope_theta")
_FLOAT32_MAX = torch.finfo(torch.float32).max
_NEEDS_OWN_CODE = (
    ": only the code in its own repository (auto_map) defines it, and the trainer can pack and "
    "shard only transformers' own models; use a release in transformers' format, if there is one"
)


@dataclass(frozen=True)
class ModelConfig:
    """This is a model's config and sizes, with the run's head, vision tower and LoRA."""

    parsed: PreTrainedConfig
    raw: dict[str, Any]
    """This is the content of config.json, with the overrides and without any quantization."""
    changes: dict[str, Any]
    """These are the top-level entries of `raw` that differ from the file's, or that are new."""
    dimensions: Dimensions
    costs: Costs
    tower: TowerUse = "absent"
    lora: LoraSpec | None = None
    score_seed: int | None = None
    """A model with a score head draws it from this seed, unless its files have one."""
    trains_mtp: bool = False
    """It is true if the trainer holds the model's multi-token prediction (MTP) head."""
    is_quantized: bool = False
    """It is true if the model's own config files describe a quantization, which `raw` omits."""

    @property
    def family(self) -> Family:
        return family_of(self.parsed.model_type)

    @property
    def text(self) -> PreTrainedConfig:
        """This is the part of `parsed` that describes the text model."""
        return self.parsed.get_text_config()

    @property
    def routed_layers(self) -> list[int]:
        """These are the indices of the blocks that have an MoE router."""
        model = CausalLM(self.parsed)
        return [
            index
            for index, block in enumerate(model.blocks)
            if model.routers.keys() & block.modules()
        ]

    @cached_property
    def has_router_bias(self) -> bool:
        """It is true if the routers have a bias that only the load on the experts can train."""
        if not self.dimensions.experts:
            return False
        return any(selection_bias(router) is not None for router in CausalLM(self.parsed).routers)

    @cached_property
    def mtp_costs(self) -> Costs | None:
        """These are the costs of the model's multi-token prediction head, if it declares one.

        The parameters leave out the embedding and the output layer, which the head shares. They
        include the layer that joins a hidden state to the next token's embedding, and three norms.
        """
        if (config := mtp_config(self.parsed)) is None:
            return None
        head = CausalLM(config)
        width = config.hidden_size
        in_blocks = sum(weight.numel() for block in head.blocks for weight in block.parameters())
        return replace(head.costs, parameters=in_blocks + 2 * width * width + 3 * width)

    def build(self) -> CausalLM:
        """Build the model with the run's tower and heads but no adapters, on the meta device."""
        return CausalLM(self.parsed, tower=self.tower, with_mtp=self.trains_mtp)

    def check_for_vllm(self, policy: PolicyConfig) -> None:
        """Refuse the model if vLLM would compute another function from it than the trainer."""
        allowed = dict(self.family.vllm_needs)
        if self.tower != "absent":
            allowed |= self.family.tower_vllm_needs
        windows, length = self.costs.windows, policy.engine_length
        check_vllm_follows(self.parsed, allowed, windows, length, policy.model_name)

    def with_tower(self, frozen: bool, has_images: bool = False) -> "ModelConfig":
        """Return a config with the vision tower, if the tower is trained or the data has images.

        If the tower is `frozen` and there are no images, no tower is needed, and this returns the
        config unchanged. If a tower is needed, this refuses a model that has none, or whose tower
        we do not support.
        """
        if frozen and not has_images:
            return self
        if not tower_of(self.parsed):
            raise UserError(
                f"a {self.parsed.model_type} model has no vision tower to train; set "
                "policy.freeze_vision_tower=true, or use a model that takes images"
            )
        refuse_ignored(self.parsed, self.family.tower_ignored, "the model's config")
        use: TowerUse = "frozen" if frozen else "trained"
        return replace(self, tower=use, costs=CausalLM(self.parsed, tower=use).costs)

    def with_head(self, policy: PolicyConfig, seed: int) -> "ModelConfig":
        """Return a config with the heads that `policy` trains.

        A reward model is refused unless transformers will be able to load its export.
        """
        if policy.train_mtp_head:
            _check_mtp_can_train(self.parsed, policy)
            return replace(self, trains_mtp=True)
        if policy.head == "reward":
            check_has_classifier(self.parsed.model_type, policy.model_name)
        return self if policy.head == "tokens" else self.with_score_head(seed)

    def with_score_head(self, seed: int) -> "ModelConfig":
        """Return a config whose model gives one number for each token, in place of logits."""
        parsed = copy.deepcopy(self.parsed)
        parsed.get_text_config().has_score_head = True
        costs = CausalLM(parsed, tower=self.tower).costs
        raw = as_classifier(self.raw)
        return replace(self, parsed=parsed, raw=raw, costs=costs, score_seed=seed)

    def with_lora(self, config: LoraConfig, seed: int) -> "ModelConfig":
        """Return a config with the LoRA adapters of `config`, or this config if LoRA is off."""
        if not config.enabled:
            return self
        patterns = config.target_modules, config.exclude_modules, config.expert_targets
        layers, experts, transposed = find_targets(CausalLM(self.parsed), *patterns)
        lora = LoraSpec(layers, config.dim, config.alpha, config.dropout, seed, experts, transposed)
        return replace(self, lora=lora)

    @classmethod
    def read(cls, folder: Path, overrides: Mapping[str, Any]) -> "ModelConfig":
        """Read the config.json in `folder`, apply `overrides`, and refuse unsupported models."""
        return cls.of(read_json(folder / "config.json"), overrides, str(folder), folder)

    @classmethod
    def of(
        cls,
        in_file: dict[str, Any],
        overrides: Mapping[str, Any],
        name: str,
        folder: Path | None = None,
    ) -> "ModelConfig":
        """Apply `overrides` to the content of a config.json, and refuse unsupported models.

        Error messages call the model `name`. Its `folder` may hold a quantizer's own config file.
        """
        model_type = in_file.get("model_type")
        if not isinstance(model_type, str) or model_type not in CONFIG_MAPPING:
            why = _NEEDS_OWN_CODE if "auto_map" in in_file else ""
            raise UserError(
                f"{name} holds a model of type {model_type}, unknown to transformers{why}"
            )
        try:
            raw = _overridden(in_file, _parse(in_file), overrides)
            is_quantized = quantized_blocks(raw, name, folder) is not None
            stated, in_file, raw = in_file, without_quantization(in_file), without_quantization(raw)
            text = _parse(raw).get_text_config()
            if unstated := unstated_mrope(text, family_of(model_type).mrope, name):
                raw = _overridden(raw, _parse(raw), {"text_config": {"rope_parameters": unstated}})
            parsed = _parse(raw)
            _check_supported(parsed, name)
            model = CausalLM(parsed)
            dimensions, costs = model.dimensions, model.costs
        except UserError:
            raise
        except Exception as error:  # Any model's code runs here, and may fail in any way.
            raise UserError(
                f"no model can be built from the config of {name} and {OVERRIDES_KEY}: {error!r}"
            ) from error
        changes = {key: value for key, value in raw.items() if in_file.get(key) != value}
        is_quantized |= in_file != stated  # An override may have hidden the description.
        return cls(parsed, raw, changes, dimensions, costs, is_quantized=is_quantized)


def _check_mtp_can_train(config: PreTrainedConfig, policy: PolicyConfig) -> None:
    layout = mtp_layout(config)
    if policy.head != "tokens":
        reason = "a reward model predicts no tokens"
    elif layout is None:
        reason = (
            f"that needs {MODELS_WITH_MTP}, and this {config.model_type} model is none of those"
        )
    elif layout.depth > 1:
        reason = f"its head has blocks for {layout.depth} guesses, and only one can be trained"
    else:
        return
    raise UserError(
        f"policy.train_mtp_head is set for {policy.model_name}, but {reason}; set it to false"
    )


def _parse(raw: dict[str, Any]) -> PreTrainedConfig:
    """Turn the content of a config.json into transformers' config object."""
    config_class = CONFIG_MAPPING[raw["model_type"]]
    # transformers 5.27 writes an infinity as a map, and decodes it only when it opens the file.
    settings = config_class._decode_special_floats(copy.deepcopy(raw))
    # Some files have 1e308 for "no limit", which torch 2.14 refuses as a bound on float32 values.
    if limits := settings.get("time_step_limit"):
        settings["time_step_limit"] = [math.inf if it > _FLOAT32_MAX else it for it in limits]
    return config_class.from_dict(settings)


def _check_supported(config: PreTrainedConfig, name: str) -> None:
    text = config.get_text_config()
    for key, refused in (("use_bidirectional_attention", "all"), ("is_causal", False)):
        if getattr(text, key, None) == refused:
            raise UserError(f"{name} sets {key}={refused}, and only causal models are supported")
    if family := FAMILIES.get(config.model_type):
        uneven = uneven_layers(config, family.per_layer)
        if reason := uneven or (family.window_in_config and ignored_layer_types(config)):
            raise UserError(f"{name} is not supported: {reason}")
        for key in (*family.refused, *family.refused_because):
            if value := getattr(text, key, None):
                why = f": {family.refused_because[key]}" if key in family.refused_because else ""
                raise UserError(f"{name} sets {key}={value}, which is not supported{why}")
        check_ignored_keys(config, family, name)
    elif reason := unsupported_reason(config):
        raise UserError(
            f"{name} is a {config.model_type} model, which is not supported: {reason}. The "
            f"supported types are {', '.join(FAMILIES)}, and others with plain attention"
        )


def _overridden(
    raw: dict[str, Any], parsed: PreTrainedConfig, overrides: Mapping[str, Any]
) -> dict[str, Any]:
    """Return a copy of `raw` with `overrides` applied, and refuse a key that is unknown.

    An override replaces the whole value, except that a sub-config such as `text_config` is merged
    key by key. An override of a rotary setting is merged too, and the result is written as
    `rope_parameters`.
    """
    if overrides:
        raw = _with_text_config(raw, parsed)
    known = raw.keys() | parsed.to_dict().keys() | set(_OLD_ROPE_KEYS)
    raw = dict(raw)
    for key, value in overrides.items():
        current = getattr(parsed, key, None)
        if key not in known:
            raise UserError(f"{OVERRIDES_KEY} has no key {key}; {did_you_mean(key, known)}")
        if isinstance(current, PreTrainedConfig):
            if not isinstance(value, dict):
                raise UserError(
                    f"{OVERRIDES_KEY}.{key}={value} must be a map of the keys to change"
                )
            raw[key] = _overridden(raw.get(key) or {}, current, value)
        elif key not in _OLD_ROPE_KEYS:
            raw[key] = value
    if overrides.keys() & {*_OLD_ROPE_KEYS, "rope_parameters"}:
        raw = {key: value for key, value in raw.items() if key not in _OLD_ROPE_KEYS}
        raw["rope_parameters"] = _rope_parameters(parsed, overrides)
    return raw


def _with_text_config(raw: dict[str, Any], parsed: PreTrainedConfig) -> dict[str, Any]:
    """Move the text model's keys under `text_config`, if they are at the top, as Qwen2.5-VL's are.

    transformers ignores those at the top once there is a `text_config`, and vLLM ignores overrides
    of them.
    """
    text = parsed.get_text_config()
    if text is parsed or raw.get("text_config"):
        return raw
    moved = (text.to_dict().keys() | set(_OLD_ROPE_KEYS)) - parsed.to_dict().keys()
    outer = {key: value for key, value in raw.items() if key not in moved}
    return outer | {"text_config": {key: value for key, value in raw.items() if key in moved}}


def _rope_parameters(parsed: PreTrainedConfig, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Merge overrides of `rope_scaling`, `rope_theta` or `rope_parameters` into the model's own.

    transformers 5.27 would reset whatever an override leaves out, such as the base frequency.
    """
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
    # Otherwise the model has separate settings for each type of layer.
    if changes.keys() - present.keys():
        valid_keys = " or ".join(f"rope_parameters.{kind}" for kind in present) or "text_config"
        raise UserError(f"{OVERRIDES_KEY}: this model's rotary settings go under {valid_keys}")
    return {kind: settings | changes.get(kind, {}) for kind, settings in present.items()}
