"""From a YAML file and overrides to a validated config, and back to YAML."""

import logging
import re
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, TypeVar, get_args, overload

import yaml
from omegaconf import OmegaConf
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from nemo_rl.config.data import EnvConfig, OwnEnvConfig
from nemo_rl.config.generation import GenerationConfig
from nemo_rl.config.grpo_run import GRPORun
from nemo_rl.config.interpolation import resolve
from nemo_rl.config.merge import Layers, Tree
from nemo_rl.config.nemo_rl_keys import drop_foreign_keys
from nemo_rl.config.schema import Config
from nemo_rl.config.section import Section
from nemo_rl.config.sft import SFTRun
from nemo_rl.config.topology import crossing_notice
from nemo_rl.errors import UserError, did_you_mean
from nemo_rl.files import BUNDLED, locate
from nemo_rl.redaction import (
    HIDDEN,
    Key,
    ends_in_secret,
    entries,
    holds_secret,
    is_hidden,
    redact_assignments,
    remember_resolved,
    remember_secrets,
    without_secrets,
)

QUICK_START = BUNDLED / "configs" / "quickstart.yaml"
SFT_EXAMPLE = BUNDLED / "configs" / "sft.yaml"

_SECTIONS = sorted(GRPORun.model_fields | SFTRun.model_fields)
_OVERRIDE = re.compile(rf"[+~]*({'|'.join(_SECTIONS)})([.=]|$)")

log = logging.getLogger(__name__)
Kind = TypeVar("Kind", bound=Config)


@overload
def load_config(path: str | Path = ..., overrides: Sequence[str] = ...) -> Config: ...
@overload
def load_config(path: str | Path, overrides: Sequence[str], kind: type[Kind]) -> Kind: ...
def load_config(
    path: str | Path = QUICK_START, overrides: Sequence[str] = (), kind: type[Config] | None = None
) -> Config:
    """Without a `kind`, it is SFT if there is an `sft` section, and otherwise GRPO."""
    layers = _read_layers(path, overrides)
    drop_foreign_keys(layers.tree)
    stated = next((it for it in (SFTRun, GRPORun) if it.algorithm in layers.tree), None)
    kind = kind or stated or GRPORun
    if stated and kind.algorithm not in layers.tree:
        raise UserError(f"{path} has a section {stated.algorithm}; run nemo-rl {stated.algorithm}")
    try:
        config = kind.model_validate(_interpolated(layers.tree, kind))
    except ValidationError as error:
        problems = dict.fromkeys(_explain(problem, layers, kind) for problem in error.errors())
        raise UserError("\n".join(problems)) from None  # Pydantic's error quotes any secret.
    if idle := config.idle_keys:
        log.warning("These keys have no effect, given the others: %s", ", ".join(idle))
    if isinstance(config, GRPORun) and config.loss_fn.weights_may_vanish:
        log.warning(
            "GSPO's importance weight is a product over a sample's tokens, and leaves a long one "
            "almost no gradient. Bound it with tis and truncated_importance_sampling_ratio_min, "
            "and watch train/importance_weight."
        )
    ranks, per_node = len(config.policy_devices), config.cluster.gpus_per_node
    if notice := crossing_notice(config.policy.layout, ranks, per_node):
        log.warning(notice)
    return config


def _read_layers(path: str | Path, overrides: Sequence[str]) -> Layers:
    layers = Layers()
    layers.add_file(locate(path))
    for previous, override in pairwise(["", *overrides]):
        # A space may have cut a secret from its name, and a later error would quote the rest.
        if ends_in_secret(previous) and not _OVERRIDE.match(override):
            raise UserError(
                f"cannot read the override after {redact_assignments(previous)!r}; write key=value "
                f"or ~key, with no space, for a key in {', '.join(_SECTIONS)}"
            )
        layers.add_override(override)
    remember_secrets(layers.tree)
    unsaved = []
    for key, value in entries(layers.tree):
        if any(holds_secret(part) for part in key if ":" in part or "=" in part):
            raise UserError(
                f"YAML reads {redact_assignments('.'.join(key))!r} in {layers.origin(key)} as a "
                "key; write a colon and a space between a name and its value"
            )
        if isinstance(value, str) and HIDDEN in value:
            unsaved.append(
                f"{'.'.join(key)} in {layers.origin(key)} held a secret, which was not saved; "
                "set it again"
            )
    if unsaved:
        raise UserError("\n".join(unsaved))
    return layers


def to_yaml(config: Config) -> str:
    """Every key of `config`, as a file that loads to the same run, but for its secrets."""
    tree: dict[str, Any] = {config.algorithm: {}} | config.model_dump(mode="json")
    if isinstance(config, SFTRun) and config.policy.generation == GenerationConfig():
        del tree["policy"]["generation"]
    tree["data"]["train"] = [source.model_dump() for source in config.data.train_sources]
    if config.data.validation:
        tree["data"]["validation"] = [
            source.model_dump() | {"split_validation_size": None}
            for source in config.data.validation_sources
        ]
    for key in ("train", "validation"):
        if len(tree["data"][key] or []) == 1:
            (tree["data"][key],) = tree["data"][key]
    return OmegaConf.to_yaml(_escaped(without_secrets(tree)))


def _escaped(value: Any) -> Any:
    """`value`, with any `${` in its text kept from being read as an interpolation."""
    if isinstance(value, dict):
        return {name: _escaped(entry) for name, entry in value.items()}
    if isinstance(value, list):
        return [_escaped(entry) for entry in value]
    return value.replace("${", r"\${") if isinstance(value, str) else value


def _interpolated(tree: Tree, kind: type[Config]) -> Tree:
    """Resolve each `${...}`, which may also name a key that is left at its default."""
    resolved, sources = resolve(_with_defaults(tree, kind))
    remember_resolved(resolved, sources)
    stated: Tree = _stated(resolved, tree)
    return stated


def _with_defaults(tree: Any, section: type[Section]) -> Any:
    if not isinstance(tree, dict):
        return tree
    filled = dict(tree)
    for name, field in section.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            filled[name] = _with_defaults(tree.get(name, {}), field.annotation)
        elif not field.is_required():
            filled.setdefault(name, field.default)
    return filled


def _stated(resolved: Any, tree: Any) -> Any:
    if not isinstance(tree, dict):
        return resolved
    return {name: _stated(resolved[name], value) for name, value in tree.items()}


def _section_in(annotation: Any) -> type[Section] | None:
    if isinstance(annotation, type) and issubclass(annotation, Section):
        return annotation
    return next(filter(None, map(_section_in, get_args(annotation))), None)


def _explain(problem: ErrorDetails, layers: Layers, kind: type[Config]) -> str:
    """One line that names the key, where it was set, and what is wrong with it."""
    key: Key = ()
    node: Any = layers.tree
    section: type[Section] | None = kind
    known: list[str] = []
    for part in problem["loc"]:
        if isinstance(part, int):
            if isinstance(node, list):
                key, node = (*key, str(part)), node[part]
            continue
        if section is None:
            break  # What follows a value's key is pydantic's name for one of its types.
        key, known = (*key, part), list(section.model_fields)
        node = node.get(part) if isinstance(node, dict) else None
        field = section.model_fields.get(part)
        others = OwnEnvConfig if section is EnvConfig else None
        section = _section_in(field.annotation) if field else others

    name, message = ".".join(key), problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "missing":
        return f"{name} is required"
    if problem["type"] == "extra_forbidden":
        return f"unknown key {name} in {layers.origin(key)}; {did_you_mean(key[-1], known)}"
    if problem["type"] == "model_type":
        message = "expected a map of keys"
    elif isinstance(problem["input"], dict) or section is not None:
        return f"{name}: {message}" if name else message
    place, given = tuple(map(str, problem["loc"])), problem["input"]
    # Text in place of a free-form map is often a name and its secret, with no colon between them.
    may_be_secret = problem["type"] == "dict_type" and isinstance(given, str | list)
    shown = HIDDEN if may_be_secret or is_hidden(place, given) else without_secrets(given, place)
    value = yaml.safe_dump(shown, default_flow_style=True).removesuffix("...\n").strip()
    value = redact_assignments(value)
    return f"{name}={value} in {layers.origin(key)}: {message}"
