"""This module turns a YAML file and overrides into a validated config, and a config back into YAML.

To load a config, `merge` applies the files and overrides in order, `interpolation` resolves each
`${...}`, `from_nemo_rl` rewrites the keys that only NeMo RL has, and the algorithm's config class
validates the result.
"""

import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar, cast, overload

from omegaconf import OmegaConf
from pydantic import ValidationError

from nemo_rl.config.algorithms import ALGORITHMS, DEFAULT_ALGORITHM
from nemo_rl.config.base_run import Config
from nemo_rl.config.eval_layout import for_evaluation, is_only_for_evaluation
from nemo_rl.config.eval_run import EvalRun
from nemo_rl.config.from_nemo_rl.keys import SECTIONS
from nemo_rl.config.from_nemo_rl.notice import IgnoredKeys
from nemo_rl.config.from_nemo_rl.translate import translate
from nemo_rl.config.generation import GenerationConfig
from nemo_rl.config.interpolation import resolve
from nemo_rl.config.merge import MergedConfig, Tree
from nemo_rl.config.section import Section
from nemo_rl.config.validation_errors import explain
from nemo_rl.errors import UserError
from nemo_rl.files import locate
from nemo_rl.redaction import (
    HIDDEN,
    entries,
    redact_assignments,
    remember_resolved,
    remember_secrets,
    without_secrets,
)

QUICK_START = ALGORITHMS["grpo"].default_config

log = logging.getLogger(__name__)
Run = TypeVar("Run", bound=Config)


@overload
def load_config(path: str | Path = ..., overrides: Sequence[str] = ...) -> Config: ...
@overload
def load_config(path: str | Path, overrides: Sequence[str], config_class: type[Run]) -> Run: ...
def load_config(
    path: str | Path = QUICK_START,
    overrides: Sequence[str] = (),
    config_class: type[Config] | None = None,
) -> Config:
    """Read and validate a config, and log its warnings. From then on, its secrets are redacted.

    Without a `config_class`, the config's top-level keys choose the algorithm: one with `sft:` is
    read as an `SFTRun`, and one with `grpo:` as a `GRPORun`. Inherited files and overrides count
    too. If no top-level key names an algorithm, `DEFAULT_ALGORITHM` is used, unless the config is
    only for evaluation. Any config can be read as an `EvalRun`.
    """
    merged = MergedConfig()
    merged.add_file(locate(path))
    return _validated(merged, overrides, config_class, path)


def load_with_values(
    path: str | Path | None, values: Tree, overrides: Sequence[str], config_class: type[Run]
) -> Run:
    """Do as `load_config` does, but apply `values` between the file, if any, and the overrides."""
    merged = MergedConfig()
    if path is not None:
        merged.add_file(locate(path))
    merged.add_values(values)
    return cast(Run, _validated(merged, overrides, config_class, path or "the config"))


def _validated(
    merged: MergedConfig,
    overrides: Sequence[str],
    config_class: type[Config] | None,
    path: str | Path,
) -> Config:
    merged.add_overrides(overrides, _all_sections() | set(SECTIONS))
    remember_secrets(merged.tree)
    _refuse_secrets_in_keys(merged)
    _refuse_unsaved_secrets(merged)
    evaluates = config_class is EvalRun or (
        config_class is None and is_only_for_evaluation(merged.tree)
    )
    config_class = _choose_config_class(merged.tree, None if evaluates else config_class, path)
    tree = _interpolated(merged.tree, config_class)
    ignored = translate(tree, config_class.algorithm, merged)
    if evaluates:
        config_class, tree = EvalRun, for_evaluation(tree, merged)
    try:
        config = config_class.model_validate(tree)
    except ValidationError as error:
        # The cause is dropped because pydantic's own message would quote any secret.
        raise UserError(explain(error, merged, config_class)) from None
    _log_warnings(config, ignored)
    return config


def _log_warnings(config: Config, ignored: IgnoredKeys) -> None:
    """Log the config's warnings. One notice covers all the keys that have no effect."""
    if notice := ignored.notice(config.idle_keys):
        log.warning(notice)
    for warning in config.warnings:
        log.warning(warning)


def _all_sections() -> set[str]:
    return {
        section
        for algorithm in ALGORITHMS.values()
        for section in algorithm.config_class.model_fields
    }


def _choose_config_class(tree: Tree, wanted: type[Config] | None, path: str | Path) -> type[Config]:
    """Return the config class to validate with, and refuse a config for another algorithm.

    If `wanted` is None, a top-level key such as `sft` or `grpo` names the algorithm. With no such
    key, it is `DEFAULT_ALGORITHM`.
    """
    present = [name for name in ALGORITHMS if name in tree]
    # An algorithm that extends another's config has both sections. It is the one that knows both.
    classes = [ALGORITHMS[name].config_class for name in present or [DEFAULT_ALGORITHM]]
    own = max(classes, key=lambda config_class: len(config_class.model_fields.keys() & present))
    if wanted is None:
        return own
    if present and wanted.algorithm not in present:
        raise UserError(f"{path} has a section {own.algorithm}; run nemo-rl {own.algorithm}")
    return wanted


def _refuse_secrets_in_keys(merged: MergedConfig) -> None:
    """Refuse a typo that fuses a secret with its name, such as `api_key:abc` or `{api_key abc}`.

    YAML reads the two as one key. Only values are redacted, so that key would be saved and sent to
    wandb with the secret in it.
    """
    for key, value in entries(merged.tree):
        for depth, name in enumerate(key):
            has_no_value = depth == len(key) - 1 and value is None
            if not (":" in name or "=" in name or has_no_value):
                continue
            assignment = re.sub(r"\s+", "=", name, count=1)
            if redact_assignments(assignment) != assignment:
                parent = ".".join(key[:depth]) or "the top level"
                raise UserError(
                    f"YAML reads a name and its value as one key, under {parent} in "
                    f"{merged.origin(key)}; write a colon and a space between them"
                )


def _refuse_unsaved_secrets(merged: MergedConfig) -> None:
    """Refuse a saved config that still has the placeholder where a secret was."""
    problems = [
        f"{'.'.join(key)} in {merged.origin(key)} held a secret, which was not saved; set it again"
        for key, value in entries(merged.tree)
        if isinstance(value, str) and HIDDEN in value
    ]
    if problems:
        raise UserError("\n".join(problems))


def _interpolated(tree: Tree, config_class: type[Config]) -> Tree:
    """Resolve each `${...}`, and remember the secrets among the results for redaction.

    A `${...}` may name a key that is left at its default, so the defaults are filled in first. The
    defaults are taken out again afterwards, because the config classes must know which keys the
    user has set.
    """
    resolved, sources = resolve(_with_defaults(tree, config_class))
    remember_resolved(resolved, sources)
    configured: Tree = _without_defaults(resolved, tree)
    return configured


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


def _without_defaults(resolved: Any, tree: Any) -> Any:
    """Return the part of `resolved` whose keys are also in `tree`."""
    if not (isinstance(tree, dict) and isinstance(resolved, dict)):
        return resolved
    return {
        name: _without_defaults(resolved[name], value)
        for name, value in tree.items()
        if name in resolved
    }


def to_yaml(config: Config) -> str:
    """Return `config` as YAML, with its defaults written out and its secrets hidden.

    The text loads to the same run once the secrets are set again. `policy.generation` is left out
    if the run does not generate and has not changed that section.
    """
    tree: dict[str, Any] = {config.algorithm: {}} | config.model_dump(mode="json")
    if not config.generates and config.policy.generation == GenerationConfig():
        del tree["policy"]["generation"]
    # Each source is written with `data.default` filled in, or its nulls would override the default.
    tree["data"]["train"] = [source.model_dump() for source in config.data.train_sources]
    if config.data.validation:
        tree["data"]["validation"] = [
            source.model_dump() for source in config.data.validation_sources
        ]
    for key in ("train", "validation"):
        if len(tree["data"][key] or []) == 1:
            (tree["data"][key],) = tree["data"][key]
    return OmegaConf.to_yaml(_escaped(without_secrets(tree)))


def _escaped(value: Any) -> Any:
    """Escape each `${` in `value`, so that it is not read back as an interpolation."""
    if isinstance(value, dict):
        return {name: _escaped(entry) for name, entry in value.items()}
    if isinstance(value, list):
        return [_escaped(entry) for entry in value]
    return value.replace("${", r"\${") if isinstance(value, str) else value
