"""YAML files, their `defaults:` and command-line overrides, merged into one plain tree."""

import io
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from nemo_rl.errors import UserError
from nemo_rl.files import locate, read_text

Key = tuple[str, ...]
Tree = dict[str, Any]


@dataclass
class Layers:
    """Unresolved values, and for each key the file or override that last set it."""

    tree: Tree = field(default_factory=dict)
    origins: dict[Key, str] = field(default_factory=dict)

    def add_file(self, path: Path, heirs: Sequence[Path] = ()) -> None:
        if path.resolve() in heirs:
            raise UserError(f"{path} inherits from itself through `defaults`")
        values = _parse_file(path)
        parents = values.pop("defaults", None) or []
        for parent in parents if isinstance(parents, list) else [parents]:
            if not isinstance(parent, str):
                raise UserError(f"{path}: `defaults` must be a path or a list of paths")
            self.add_file(locate(parent, path.parent), [*heirs, path.resolve()])
        self.tree = self._merged(self.tree, values, (), str(path))

    def add_override(self, override: str) -> None:
        """Apply `a.b=1`, `+a.b=1`, `++a.b=1` or `~a.b`. A number in the key indexes a list."""
        name, equals, text = override.partition("=")
        key = tuple(name.lstrip("+~").split("."))
        if not all(key) or not (equals or name.startswith("~")):
            raise UserError(f"cannot read the override {override!r}; write key=value or ~key")
        node: Any = self.tree
        for part in key[:-1]:
            slot = _slot(node, part, override)
            if isinstance(node, dict) and not isinstance(node.get(slot), dict | list):
                node[slot] = {}
            node = node[slot]
        slot = _slot(node, key[-1], override)
        if name.startswith("~"):
            if isinstance(node, dict) and slot not in node:
                raise UserError(f"cannot apply {override!r}: the config does not set that key")
            del node[slot]
            return
        old = node.get(slot) if isinstance(node, dict) else node[slot]
        node[slot] = self._merged(old, _parse_value(text, override), key, "the command line")

    def origin(self, key: Key) -> str | None:
        """Where `key`, something under it, or the list that holds it was set."""
        under = (origin for known, origin in self.origins.items() if known[: len(key)] == key)
        above = (self.origins[key[:n]] for n in range(len(key), 0, -1) if key[:n] in self.origins)
        return next(under, None) or next(above, None)

    def _merged(self, old: Any, new: Any, key: Key, origin: str) -> Any:
        if not isinstance(new, dict):
            self.origins[key] = origin
            return new
        inherits = isinstance(old, dict) and not new.get("_override_")
        merged = dict(old) if inherits else {}
        for name, value in new.items():
            if name != "_override_":
                merged[name] = self._merged(merged.get(name), value, (*key, str(name)), origin)
        return merged


def _slot(node: Any, part: str, override: str) -> Any:
    if isinstance(node, dict):
        return part
    if isinstance(node, list) and part.isdecimal() and int(part) < len(node):
        return int(part)
    found = f"a list of {len(node)}; pick an entry by number" if isinstance(node, list) else node
    raise UserError(f"cannot apply {override!r}: {part!r} is looked up in {found}")


def _parse_file(path: Path) -> Tree:
    stream = io.StringIO(read_text(path))
    stream.name = str(path)
    try:
        values = OmegaConf.to_container(OmegaConf.load(stream))
    except (yaml.YAMLError, OmegaConfBaseException, OSError) as error:
        raise UserError(f"{path} is not valid YAML: {error}") from error
    if not isinstance(values, dict):
        raise UserError(f"{path} must hold a map of config sections")
    return {str(name): value for name, value in values.items()}


def _parse_value(text: str, override: str) -> Any:
    if text.count(":") == 3 and text.replace(":", "").isdecimal():
        return text  # A DD:HH:MM:SS duration, which YAML would read as a number in base 60.
    try:
        parsed: Any = OmegaConf.to_container(OmegaConf.from_dotlist([f"value={text}"]))
    except (yaml.YAMLError, OmegaConfBaseException) as error:
        raise UserError(
            f"cannot read the value in {override!r}; put text in quotes. {error}"
        ) from error
    return parsed["value"]
