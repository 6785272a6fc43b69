"""This module looks a key up in the tables of NeMo RL's keys."""

from typing import Any

from pydantic import TypeAdapter, ValidationError

from nemo_rl.config.from_nemo_rl.keys import RULES
from nemo_rl.config.from_nemo_rl.kinds import Dropped, Rule
from nemo_rl.redaction import Key

_FLAG = TypeAdapter(bool)


def dotted(key: Key) -> str:
    """Return `key` as the tables write it, without its list indices."""
    return ".".join(part for part in key if not part.isdecimal())


def _lineage(key: Key) -> list[str]:
    """Return `key` and then each map around it, from the innermost, as dotted keys."""
    return [dotted(key[:length]) for length in range(len(key), 0, -1)]


# A map that holds a key whose value matters must be read, even if the map itself is dropped.
_READ = {
    name
    for key, rule in RULES.items()
    if not isinstance(rule, Dropped)
    for name in _lineage(tuple(key.split(".")))
}


def rule_of(key: Key) -> Rule | None:
    return RULES.get(dotted(key))


def is_foreign(key: Key) -> bool:
    """Say whether only NeMo RL has `key`, or a map around it."""
    return any(name in RULES for name in _lineage(key))


def is_unread(key: Key) -> bool:
    """Say whether the value at `key` is dropped whatever it is, and so need not be resolved."""
    nearest = next((RULES[name] for name in _lineage(key) if name in RULES), None)
    return isinstance(nearest, Dropped) and dotted(key) not in _READ


def is_on(switch: Any) -> bool:
    """Read a flag as the schema would. A value that is no flag counts as on, so it is not lost."""
    try:
        return switch is not None and _FLAG.validate_python(switch)
    except ValidationError:
        return True
