"""This module rewrites pydantic's errors in the user's terms: a key, its file, and the fault."""

from typing import Any, get_args

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from nemo_rl.config.env import EnvConfig, OwnEnvConfig
from nemo_rl.config.merge import MergedConfig, Tree
from nemo_rl.config.section import Section, message_of
from nemo_rl.errors import did_you_mean
from nemo_rl.redaction import HIDDEN, Key, is_hidden, redact_assignments, without_secrets


def explain(error: ValidationError, merged: MergedConfig, root: type[Section]) -> str:
    """Return one line for each distinct problem in `error`, with no secret in it."""
    lines = [_explain_problem(problem, merged, root) for problem in error.errors()]
    return "\n".join(dict.fromkeys(lines))


def _explain_problem(problem: ErrorDetails, merged: MergedConfig, root: type[Section]) -> str:
    key, known_keys, is_section = _locate(problem, merged.tree, root)
    name = ".".join(key)
    message = message_of(problem)
    if problem["type"] == "missing":
        return f"{name} is required"
    if problem["type"] == "extra_forbidden":
        return f"unknown key {name} in {merged.origin(key)}; {did_you_mean(key[-1], known_keys)}"
    if problem["type"] == "model_type":
        message = "expected a map of keys"
    elif isinstance(problem["input"], dict) or is_section:
        return f"{name}: {message}" if name else message
    return f"{name}={_shown_value(problem)} in {merged.origin(key)}: {message}"


def _locate(problem: ErrorDetails, tree: Tree, root: type[Section]) -> tuple[Key, list[str], bool]:
    """Return the problem's key, the valid keys beside it, and whether the key is a section."""
    key: Key = ()
    node: Any = tree
    section: type[Section] | None = root
    known_keys: list[str] = []
    for part in problem["loc"]:
        if isinstance(part, int):
            if isinstance(node, list):  # Otherwise the schema has wrapped one entry in a list.
                key = (*key, str(part))
                node = node[part]
            continue
        if section is None:
            break  # After a value's key, pydantic names the member of a union that failed.
        key = (*key, part)
        known_keys = list(section.model_fields)
        node = node.get(part) if isinstance(node, dict) else None
        if field := section.model_fields.get(part):
            section = _section_in(field.annotation)
        else:
            section = OwnEnvConfig if section is EnvConfig else None
    return key, known_keys, section is not None


def _section_in(annotation: Any) -> type[Section] | None:
    """Find the section class in a type such as `list[SourceConfig] | None`."""
    if isinstance(annotation, type) and issubclass(annotation, Section):
        return annotation
    for argument in get_args(annotation):
        if section := _section_in(argument):
            return section
    return None


def _shown_value(problem: ErrorDetails) -> str:
    """Write the refused value as YAML, with its secrets redacted."""
    key = tuple(map(str, problem["loc"]))
    value = problem["input"]
    # Text in place of a free-form map is often a name and its secret, with no colon between them.
    may_be_secret = problem["type"] == "dict_type" and isinstance(value, str | list)
    shown = HIDDEN if may_be_secret or is_hidden(key, value) else without_secrets(value, key)
    text = yaml.safe_dump(shown, default_flow_style=True).removesuffix("...\n").strip()
    return redact_assignments(text)
