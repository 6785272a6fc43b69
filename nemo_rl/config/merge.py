"""This module merges YAML files, their `defaults:` and command-line overrides into one plain tree.

It does not use `OmegaConf.merge`. In OmegaConf 2.4 that refuses to replace a list with a map or a
map with a list, as recipes do with `policy.scheduler` and `data.train`. It also resolves a `${...}`
that it merges into, before the overrides have applied and outside our limits.
"""

import os
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from nemo_rl.config.yaml_text import parse_file, parse_value
from nemo_rl.errors import UserError, did_you_mean
from nemo_rl.files import locate
from nemo_rl.redaction import Key

Tree = dict[str, Any]

_MAX_LEVELS = 16
_MAX_FILES = 100
_COMMAND_LINE = "the command line"
_KEYWORDS = "the keyword arguments"


@dataclass
class MergedConfig:
    """This holds a config's unresolved values, and remembers where each was set."""

    tree: Tree = field(default_factory=dict)
    origins: dict[Key, str] = field(default_factory=dict)
    """This maps each value's key to the file, or the command line, that set it last."""

    def add_file(self, path: Path) -> None:
        """Merge in all the files that `path` inherits from, and then `path` itself."""
        # The count is limited because shared parents can multiply exponentially in a few levels.
        lineage = list(islice(_lineage(path, [], {}), _MAX_FILES + 1))
        if len(lineage) > _MAX_FILES:
            raise UserError(
                f"{path} reaches more than {_MAX_FILES} files through `defaults`, counting a file "
                "each time that it is reached; name a shared parent once"
            )
        for file, values in lineage:
            self.tree = self._merged(self.tree, values, (), str(file))

    def add_values(self, values: Tree) -> None:
        """Merge in the keyword arguments of a script, as if they were a file."""
        self.tree = self._merged(self.tree, values, (), _KEYWORDS)

    def add_overrides(self, overrides: Sequence[str], sections: Collection[str]) -> None:
        """Apply each override: `a.b=1` sets a key, and `~a.b` removes one.

        A leading `+` or `++` is accepted and changes nothing. A number in a key indexes a list.

        An error says which override it is about, as in "override 2", and never quotes the value. It
        quotes the key only if that is well formed, and starts with one of `sections` or with a
        top-level key that is already set. Any other text may be part of a secret that a stray space
        or a missing `=` has cut off.
        """
        for number, override in enumerate(overrides, 1):
            name, equals, text = override.partition("=")
            key = tuple(part.strip() for part in name.lstrip("+~").split("."))
            removes = name.startswith("~")
            label = f"override {number}"
            if not all(key) or not (equals or removes):
                raise UserError(f"cannot read {label}; write key=value or ~key, with no space")
            if key[0] not in sections and key[0] not in self.tree:
                raise UserError(
                    f"{label} has an unknown key, which starts with no section of a config; "
                    f"{did_you_mean(key[0], sections)}"
                )
            if re.fullmatch(r"[\w.-]+", ".".join(key)):
                label += f" ({'.'.join(key)})"
            if removes:
                self._remove(key, label)
            else:
                self._set(key, parse_value(text, label), label)

    def origin(self, key: Key) -> str | None:
        """Return the file, or the command line, that set `key`, or None if nothing did.

        For a map, this is the origin of a value in it. For an entry of a list, it is the list's
        origin, unless an override set that entry.
        """
        for known, origin in self.origins.items():
            if known[: len(key)] == key:
                return origin
        for length in range(len(key), 0, -1):
            if key[:length] in self.origins:
                return self.origins[key[:length]]
        return None

    def is_overridden(self, key: Key) -> bool:
        """Say whether `key`, or a value under it, was set by something other than a file."""
        return any(
            known[: len(key)] == key and origin in (_COMMAND_LINE, _KEYWORDS)
            for known, origin in self.origins.items()
        )

    def _set(self, key: Key, value: Any, label: str) -> None:
        parent, index = self._parent_of(key, label)
        old = parent.get(index) if isinstance(parent, dict) else parent[index]
        parent[index] = self._merged(old, value, key, _COMMAND_LINE)

    def _remove(self, key: Key, label: str) -> None:
        parent, index = self._parent_of(key, label)
        if isinstance(parent, dict) and index not in parent:
            raise UserError(f"cannot apply {label}: the config does not set that key")
        del parent[index]

    def _parent_of(self, key: Key, label: str) -> tuple[Any, Any]:
        """Return the map or list that holds `key`, and the index of `key` within it.

        This creates the maps that are missing on the way. For `a.b.c`, if `a.b` is absent or is
        neither a map nor a list, it becomes an empty map.
        """
        node: Any = self.tree
        for part in key[:-1]:
            index = _index_into(node, part, label)
            if isinstance(node, dict) and not isinstance(node.get(index), dict | list):
                node[index] = {}
            node = node[index]
        return node, _index_into(node, key[-1], label)

    def _merged(self, old: Any, new: Any, key: Key, origin: str) -> Any:
        """Return `new` merged over `old`, and record `origin` for each value that it sets.

        Two maps merge key by key, unless `new` has `_override_: true`. Anything else is replaced.
        """
        if not isinstance(new, dict):
            if isinstance(old, dict):
                for replaced in [known for known in self.origins if known[: len(key)] == key]:
                    del self.origins[replaced]
            self.origins[key] = origin
            return new
        inherits = isinstance(old, dict) and not new.get("_override_")
        merged = dict(old) if inherits else {}
        for name, value in new.items():
            if name != "_override_":
                merged[name] = self._merged(merged.get(name), value, (*key, str(name)), origin)
        return merged


def over(lower: Any, upper: Any) -> Any:
    """Return `upper`, with the keys that it lacks taken from `lower`, at any depth."""
    if not (isinstance(lower, dict) and isinstance(upper, dict)):
        return upper
    return lower | {name: over(lower.get(name), value) for name, value in upper.items()}


def value_at(node: Any, key: Key) -> Any:
    """Return the value at `key` in nested maps, or None if there is none."""
    for name in key:
        node = node.get(name) if isinstance(node, dict) else None
    return node


def _index_into(node: Any, part: str, label: str) -> Any:
    """Turn one part of a dotted key into a key of the map `node`, or an index of the list."""
    if isinstance(node, dict):
        return part
    if not isinstance(node, list):
        raise UserError(f"cannot apply {label}: the key looks inside a single value")
    if not (part.isdecimal() and int(part) < len(node)):
        raise UserError(
            f"cannot apply {label}: the key looks inside a list of {len(node)}; pick an entry by "
            "number, counting from 0"
        )
    return int(part)


def _lineage(path: Path, heirs: list[str], parsed: dict[str, Tree]) -> Iterator[tuple[Path, Tree]]:
    """Yield each file that `path` inherits from and then `path`, each with its values.

    `heirs` are the files that led here, and `parsed` caches the files by their real paths.
    """
    real_path = os.path.realpath(path)
    if real_path in heirs:
        raise UserError(f"{path} inherits from itself through `defaults`")
    if len(heirs) > _MAX_LEVELS:
        raise UserError(
            f"{heirs[0]} inherits from {path} through more than {_MAX_LEVELS} levels of "
            "`defaults`; merge some of the files"
        )
    if real_path not in parsed:
        parsed[real_path] = parse_file(path)
    values = dict(parsed[real_path])
    parents = values.pop("defaults", None) or []
    for parent in parents if isinstance(parents, list) else [parents]:
        if not isinstance(parent, str):
            raise UserError(f"{path}: `defaults` must be a path or a list of paths")
        yield from _lineage(locate(parent, path.parent), [*heirs, real_path], parsed)
    yield path, values
