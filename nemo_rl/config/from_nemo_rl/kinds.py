"""This module defines what can become of a key that only NeMo RL has."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Dropped:
    """No value of the key changes what is computed, apart from rounding, so it is left out."""


@dataclass(frozen=True)
class Translated:
    """The key's value is checked or carried over to a key of ours, and only then left out."""


@dataclass(frozen=True)
class Lacking:
    """The key turns on a feature that we lack. It is left out if that is off, and else refused."""

    feature: str
    off: tuple[object, ...] = (False, None)
    """The feature is off at each of these values."""
    instead: str = ""
    """This tells the user what we have in its place."""
    only_if: tuple[str, object] | None = None
    """If this is set, the feature is also off unless the key of this name beside it has this value.
    """


@dataclass(frozen=True)
class Switched:
    """The key is a section, all of which is left out unless its `enabled` is true."""

    lacking: Lacking | None = None
    """If this is set, a section that is enabled is refused."""


Rule = Dropped | Translated | Lacking | Switched


def dropped(*names: str) -> dict[str, Rule]:
    return dict.fromkeys(names, Dropped())


def under(*sections: str, rules: Mapping[str, Rule]) -> dict[str, Rule]:
    """Return `rules` by their full dotted keys, once for each of `sections`."""
    return {f"{section}.{name}": rule for section in sections for name, rule in rules.items()}
