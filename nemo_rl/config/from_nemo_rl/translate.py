"""This module turns a resolved config that was written for NeMo RL into one of ours."""

import difflib
from dataclasses import dataclass, field
from typing import Any

from nemo_rl.config.from_nemo_rl.base_files import spells_out_a_base_file, translate_null_template
from nemo_rl.config.from_nemo_rl.environments import remove_their_environments
from nemo_rl.config.from_nemo_rl.keys import MODELS, RULES, SECTIONS
from nemo_rl.config.from_nemo_rl.kinds import Dropped, Lacking, Switched, Translated
from nemo_rl.config.from_nemo_rl.megatron import (
    clear_dtensor_keys,
    translate_megatron,
    uses_megatron,
)
from nemo_rl.config.from_nemo_rl.notice import IgnoredKeys
from nemo_rl.config.from_nemo_rl.rules import dotted, is_on, rule_of
from nemo_rl.config.from_nemo_rl.special_cases import read_translated_keys
from nemo_rl.config.merge import MergedConfig, Tree, value_at
from nemo_rl.errors import UserError, did_you_mean
from nemo_rl.redaction import Key, redact_assignments

_ASYNC_ENGINE = ("policy", "generation", "vllm_cfg", "async_engine")
# Our schema lacks these maps, and each of their keys has a rule.
_FOREIGN_MAPS = (*SECTIONS, "checkpoint", "distributed_data_parallel_config")


def translate(tree: Tree, algorithm: str, merged: MergedConfig) -> IgnoredKeys:
    """Rewrite `tree`, the resolved values of `merged`, so that it has no key of NeMo RL's own.

    Return the keys that were dropped. The features that we lack are refused together. A key that
    neither project has stays, for the schema to refuse.
    """
    has_base_file = spells_out_a_base_file(tree)
    on_megatron = [model for model in MODELS if uses_megatron(tree, model)]
    for model in on_megatron:
        clear_dtensor_keys(tree, model, merged)
    sifter = _Sifter(merged)
    sifter.sift(tree, ())
    if sifter.refusals:
        raise UserError("\n".join(sifter.refusals))
    for model in on_megatron:
        translate_megatron(tree, model, algorithm, merged)
    read_translated_keys(tree, algorithm)
    if has_base_file:
        translate_null_template(tree, merged)
    ignored = sifter.dropped | _remove_translated(tree, ()) | remove_their_environments(tree)
    if is_on(value_at(tree, _ASYNC_ENGINE)):  # Our schema has this key, but nothing reads it.
        ignored.add(dotted(_ASYNC_ENGINE))
    return IgnoredKeys(frozenset(ignored), has_base_file)


@dataclass
class _Sifter:
    """The sifter takes out the keys that have no effect, and notes those that must be refused."""

    merged: MergedConfig
    dropped: set[str] = field(default_factory=set)
    refusals: list[str] = field(default_factory=list)

    def sift(self, node: Any, key: Key) -> None:
        if isinstance(node, list):
            for index, entry in enumerate(node):
                self.sift(entry, (*key, str(index)))
        if not isinstance(node, dict):
            return
        siblings = dict(node)
        for name, value in siblings.items():
            own_key = (*key, str(name))
            if self._is_left_out(value, own_key, siblings):
                del node[name]
                self.dropped.add(dotted(own_key))
                continue
            self.sift(value, own_key)
            if name in _FOREIGN_MAPS and (known := _names_with_rules(own_key)):
                self._refuse_what_is_left(node.pop(name), own_key, known)

    def _is_left_out(self, value: Any, key: Key, siblings: Tree) -> bool:
        match rule := rule_of(key):
            case Dropped():
                return not (isinstance(value, dict) and _holds_translated_keys(key))
            case Lacking():
                if _applies(rule, siblings) and value not in rule.off:
                    self._refuse(key, value, rule)
                return True
            case Switched():
                return self._is_off(value, key, rule)
        return False

    def _is_off(self, section: Any, key: Key, rule: Switched) -> bool:
        if not isinstance(section, dict):
            if is_on(section):
                self.refusals.append(f"{self._where(key)}: expected a map of keys, with `enabled`")
            return True
        if is_on(switch := section.get("enabled")):
            if rule.lacking:
                self._refuse((*key, "enabled"), switch, rule.lacking)
            return rule.lacking is not None
        # No other key of the section matters, but a misspelled switch would leave it off.
        others = [str(name) for name in section if name != "enabled"]
        for name in difflib.get_close_matches("enabled", others, cutoff=0.75):
            self.refusals.append(f"unknown key {self._where((*key, name))}; did you mean enabled?")
        return True

    def _refuse_what_is_left(self, section: Any, key: Key, known: set[str]) -> None:
        if isinstance(section, dict):
            for name in map(str, section):
                hint = did_you_mean(name, known)
                self.refusals.append(f"unknown key {self._where((*key, name))}; {hint}")
        elif section is not None:
            self.refusals.append(f"{self._where(key)}: expected a map of keys")

    def _refuse(self, key: Key, value: Any, lacking: Lacking) -> None:
        setting = ".".join(key)
        if not isinstance(value, dict | list):
            setting += f"={str(value).lower() if isinstance(value, bool) else value}"
        way_out = f"; {lacking.instead}" if lacking.instead else ""
        self.refusals.append(
            f"{redact_assignments(setting)}{self._origin(key)}: {lacking.feature} is not "
            f"supported{way_out}"
        )

    def _where(self, key: Key) -> str:
        return ".".join(key) + self._origin(key)

    def _origin(self, key: Key) -> str:
        origin = self.merged.origin(key)
        return f" in {origin}" if origin else ""


def _applies(rule: Lacking, siblings: Tree) -> bool:
    if rule.only_if is None:
        return True
    name, needed = rule.only_if
    return is_on(siblings.get(name)) if needed is True else siblings.get(name) == needed


def _holds_translated_keys(key: Key) -> bool:
    prefix = f"{dotted(key)}."
    return any(name.startswith(prefix) for name, rule in RULES.items() if rule == Translated())


def _names_with_rules(key: Key) -> set[str]:
    """Return the names in the map at `key` that have a rule, or lead to one."""
    prefix = f"{dotted(key)}."
    return {name.removeprefix(prefix).split(".")[0] for name in RULES if name.startswith(prefix)}


def _remove_translated(node: Any, key: Key) -> set[str]:
    """Take out the keys that were kept only to be read, and return them."""
    removed: set[str] = set()
    for name in list(node) if isinstance(node, dict) else ():
        own_key = (*key, str(name))
        if isinstance(rule_of(own_key), Dropped | Translated):
            del node[name]
            removed.add(dotted(own_key))
        else:
            removed |= _remove_translated(node[name], own_key)
    return removed
