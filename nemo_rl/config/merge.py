"""YAML files, their `defaults:` and command-line overrides, merged into one plain tree."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from nemo_rl.config.yaml_text import parse_file, parse_value
from nemo_rl.errors import UserError
from nemo_rl.files import locate
from nemo_rl.redaction import Key, redact_assignments

Tree = dict[str, Any]

_MAX_LEVELS = 16
_MAX_FILES = 100


@dataclass
class Layers:
    """Unresolved values, and for each key the file or override that last set it."""

    tree: Tree = field(default_factory=dict)
    origins: dict[Key, str] = field(default_factory=dict)

    def add_file(self, path: Path) -> None:
        # Files that share parents can reach exponentially many in a few levels.
        lineage = list(islice(_lineage(path, [], {}), _MAX_FILES + 1))
        if len(lineage) > _MAX_FILES:
            raise UserError(
                f"{path} reaches more than {_MAX_FILES} files through `defaults`, counting a file "
                "each time that it is reached; name a shared parent once"
            )
        for file, values in lineage:
            self.tree = self._merged(self.tree, values, (), str(file))

    def add_override(self, override: str) -> None:
        """Apply `a.b=1`, `+a.b=1`, `++a.b=1` or `~a.b`. A number in the key indexes a list."""
        name, equals, text = override.partition("=")
        key = tuple(part.strip() for part in name.lstrip("+~").split("."))
        shown = repr(redact_assignments(override))
        if not all(key) or not (equals or name.startswith("~")):
            raise UserError(f"cannot read the override {shown}; write key=value or ~key")
        node: Any = self.tree
        for part in key[:-1]:
            slot = _slot(node, part, shown)
            if isinstance(node, dict) and not isinstance(node.get(slot), dict | list):
                node[slot] = {}
            node = node[slot]
        slot = _slot(node, key[-1], shown)
        if name.startswith("~"):
            if isinstance(node, dict) and slot not in node:
                raise UserError(f"cannot apply {shown}: the config does not set that key")
            del node[slot]
            return
        old = node.get(slot) if isinstance(node, dict) else node[slot]
        node[slot] = self._merged(old, parse_value(text, override), key, "the command line")

    def origin(self, key: Key) -> str | None:
        """Where `key`, something under it, or the list that holds it was set."""
        under = (origin for known, origin in self.origins.items() if known[: len(key)] == key)
        above = (self.origins[key[:n]] for n in range(len(key), 0, -1) if key[:n] in self.origins)
        return next(under, None) or next(above, None)

    def _merged(self, old: Any, new: Any, key: Key, origin: str) -> Any:
        if not isinstance(new, dict):
            if isinstance(old, dict):
                self.origins = {k: v for k, v in self.origins.items() if k[: len(key)] != key}
            self.origins[key] = origin
            return new
        inherits = isinstance(old, dict) and not new.get("_override_")
        merged = dict(old) if inherits else {}
        for name, value in new.items():
            if name != "_override_":
                merged[name] = self._merged(merged.get(name), value, (*key, str(name)), origin)
        return merged


def _slot(node: Any, part: str, shown: str) -> Any:
    if isinstance(node, dict):
        return part
    if isinstance(node, list) and part.isdecimal() and int(part) < len(node):
        return int(part)
    is_list = isinstance(node, list)
    found = f"a list of {len(node)}; pick an entry by number" if is_list else "a single value"
    raise UserError(f"cannot apply {shown}: {redact_assignments(part)!r} is looked up in {found}")


def _lineage(path: Path, heirs: list[str], parsed: dict[str, Tree]) -> Iterator[tuple[Path, Tree]]:
    """`path` and all that it inherits, in the order in which they apply."""
    if (real := os.path.realpath(path)) in heirs:
        raise UserError(f"{path} inherits from itself through `defaults`")
    if len(heirs) > _MAX_LEVELS:
        raise UserError(
            f"{heirs[0]} inherits from {path} through more than {_MAX_LEVELS} levels of "
            "`defaults`; merge some of the files"
        )
    if real not in parsed:
        parsed[real] = parse_file(path)
    values = dict(parsed[real])
    parents = values.pop("defaults", None) or []
    for parent in parents if isinstance(parents, list) else [parents]:
        if not isinstance(parent, str):
            raise UserError(f"{path}: `defaults` must be a path or a list of paths")
        yield from _lineage(locate(parent, path.parent), [*heirs, real], parsed)
    yield path, values
