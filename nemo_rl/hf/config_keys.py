"""This module finds the keys of a model's config that the trainer or vLLM would not follow."""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from transformers import PreTrainedConfig

from nemo_rl.errors import UserError
from nemo_rl.models.family import OUTER, Family, Values
from nemo_rl.models.rotary import check_partial_rotary

OVERRIDES_KEY = "policy.hf_config_overrides"
_FOR_TRAINING = re.compile(r"dropout|pdrop|drop_path|layerdrop|jitter|(aux|z)_loss_(coef|alpha)")


class _Conflict(NamedTuple):
    """A config has `value` under `key`, and the `override` would replace it with `wanted`."""

    key: str
    value: Any
    wanted: Any
    override: str


def check_ignored_keys(config: PreTrainedConfig, family: Family, name: str) -> None:
    """Refuse a config that asks for something by a key that transformers' model does not read."""
    assumed = {key: (value,) for key, value in family.assumed.items()}
    refuse_ignored(config, {**assumed, **family.ignored}, name, never_null=assumed)
    if family.partial_rotary != "any":
        check_partial_rotary(config.get_text_config(), family.partial_rotary, name)


def refuse_ignored(
    config: PreTrainedConfig,
    allowed: Mapping[str, Values],
    name: str,
    never_null: Collection[str] = (),
) -> None:
    """Refuse a key that has none of its `allowed` values. Null means that a key is not set."""
    for key, value, wanted, override in _conflicts(config, allowed):
        if value is not None or key in never_null:
            raise UserError(
                f"{name} sets {key}={value}, and transformers' {config.model_type} model computes "
                f"only with {key}={wanted}; if the key is only a leftover, set {override}"
            )


def check_vllm_follows(
    config: PreTrainedConfig,
    allowed: Mapping[str, Values],
    windows: Collection[int | None],
    length: int,
    name: str,
) -> None:
    """Refuse a config from which vLLM would compute another function than the trainer.

    The trainer's attention layers have the sliding `windows`, and samples are up to `length` long.
    """
    allowed = dict(allowed)
    text = config.get_text_config()
    if (getattr(text, "sliding_window", None) or length) >= length:
        allowed.pop("layer_types", None)  # A window hides no token, whichever layers have it.
    elif not any(windows) and getattr(text, "layer_types", None) is None:
        allowed["sliding_window"] = (None,)  # vLLM 0.36 gives that window to any such model.
    for key, value, _, override in _conflicts(config, allowed):
        raise UserError(
            f"{name} has {key}={value}, from which vLLM would compute another function than the "
            "trainer; set policy.generation.backend=transformers, or, if the model may be "
            f"changed, {override}"
        )


def training_settings(raw: Mapping[str, Any], with_tower: bool) -> dict[str, float]:
    """Return the rates of dropout and jitter, and the routers' loss weights, that are above 0.

    `raw` is the content of a config.json. The trainer follows none of these.
    """
    settings = {**raw, **(raw.get("text_config") or {})}
    if with_tower:
        vision = raw.get("vision_config") or {}
        settings |= {f"vision_config.{key}": value for key, value in vision.items()}
    return {
        key: value
        for key, value in settings.items()
        if _FOR_TRAINING.search(key) and type(value) in (int, float) and value > 0
    }


def _conflicts(config: PreTrainedConfig, allowed: Mapping[str, Values]) -> Iterator[_Conflict]:
    """Yield each key that `config` has, with none of its `allowed` values."""
    text = config.get_text_config()
    for path, given in allowed.items():
        values = given(text) if callable(given) else given
        key, is_outer = path.removeprefix(OUTER), path.startswith(OUTER)
        value = _value_at(config if is_outer else text, key, values[0])
        if value not in values:
            section = "" if is_outer or text is config else "text_config."
            # JSON without spaces is YAML too, but for "Infinity" and for "1e-05" with no point.
            wanted = json.dumps(values[0], separators=(",", ":")).replace("Infinity", ".inf")
            wanted = re.sub(r"^(\d)e", r"\1.0e", wanted).replace('"', "")
            yield _Conflict(key, value, values[0], f"{OVERRIDES_KEY}.{section}{key}={wanted}")


def _value_at(config: Any, path: str, default: Any) -> Any:
    """Return the value at a dotted `path` through configs and maps, with a tuple as a list."""
    for key in path.split("."):
        if isinstance(config, dict):
            config = config.get(key, default)
        else:
            config = getattr(config, key, default)
    return list(config) if isinstance(config, tuple) else config
