"""This module resolves a config's `${...}` within limits, and records what each value read.

Redaction needs that record, to hide a value that came from the environment or from a secret.
"""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from omegaconf import Container, DictConfig, Node, OmegaConf
from omegaconf.errors import (
    InterpolationKeyError,
    InterpolationResolutionError,
    OmegaConfBaseException,
)

from nemo_rl.config.from_nemo_rl.kinds import Dropped, Switched
from nemo_rl.config.from_nemo_rl.rules import is_foreign, is_on, is_unread, rule_of
from nemo_rl.errors import UserError
from nemo_rl.redaction import Key, Source, entries, is_free_form, is_hidden

MAX_VALUES = 2_000
MAX_CHARACTERS = 1_000_000


def _numbers(values: Sequence[Any]) -> Sequence[Any]:
    for value in values:
        if not isinstance(value, int | float):
            raise ValueError(f"{'null' if value is None else repr(value)} is not a number")
    return values


_RESOLVERS: dict[str, Callable[..., Any]] = {
    "add": lambda *terms: sum(_numbers(terms)),
    "mul": lambda *factors: math.prod(_numbers(factors)),
    "div": lambda *pair: operator.truediv(*_numbers(pair)),
    "max": lambda *values: max(_numbers(values)),
}
for _name, _resolver in _RESOLVERS.items():
    OmegaConf.register_resolver(_name, _resolver, replace=True)


class _ExpansionBudget:
    """This limits what a config's `${...}` produce in all.

    Without it, a few lines that each repeat the one before would double in size without end.
    """

    def __init__(self) -> None:
        self._values = 0
        self._characters = 0

    def spend(self, result: Any) -> None:
        """Count the result of one `${...}`, each time that it is evaluated."""
        self._values += max(sum(1 for _ in entries(result)), 1)
        self._characters += len(str(result))

    @property
    def is_exceeded(self) -> bool:
        return self._values > MAX_VALUES or self._characters > MAX_CHARACTERS

    def check(self, key: Key) -> None:
        """Refuse the config if it is over budget. `key` names the value that was being resolved."""
        if self.is_exceeded:
            raise UserError(
                f"{'.'.join(key)}: the config's ${{...}} expand past the limit of {MAX_VALUES:,} "
                f"values and {MAX_CHARACTERS:,} characters in all; look for references that "
                "repeat each other, or write the values out"
            ) from None


def resolve(tree: dict[str, Any]) -> tuple[Any, dict[Key, list[Source]]]:
    """Return `tree` with each `${...}` resolved, and what each interpolated value was made from.

    A key of NeMo RL's that is dropped, or whose section is switched off, is null in the result. Its
    value may hold a `${...}` that names a key that we do not have. So that value is resolved only
    if a key that we read refers to it.
    """
    tracer = _Tracer()
    try:
        config = OmegaConf.create(tree)
        with tracer.watching():
            return tracer.resolved(config, (), []), tracer.sources
    except OmegaConfBaseException as error:
        raise UserError(f"{error.full_key}: {str(error).splitlines()[0]}") from None


class _Tracer:
    """The tracer evaluates a config's values one by one, and records what each `${...}` reads."""

    def __init__(self) -> None:
        self.sources: dict[Key, list[Source]] = {}
        self._budget = _ExpansionBudget()
        self._read: list[Source] = []  # The value that is being evaluated has read these so far.
        self._not_found: Key = ()  # That value referred to this key, which does not exist.

    def resolved(self, node: Any, key: Key, inherited: list[Source]) -> Any:
        """Return the map or list `node` as plain values.

        `key` is where the result goes in the resolved config. If `node` was reached through a
        `${...}`, `inherited` lists the sources that were read on the way.
        """
        if not isinstance(node, DictConfig):
            return [self._evaluate(node, index, key, inherited) for index in range(len(node))]
        own_key = _key_of(node)
        if isinstance(rule_of(key), Switched):
            switch = (
                self._evaluate(node, "enabled", key, inherited) if "enabled" in [*node] else None
            )
            if not is_on(switch):
                return dict.fromkeys(node) | {"enabled": switch}
        values = {}
        for name in node:
            if own_key != key and isinstance(rule_of((*own_key, str(name))), Dropped):
                continue  # A reference to a map does not copy its dropped keys.
            is_read = not is_unread((*key, str(name)))
            values[name] = self._evaluate(node, name, key, inherited) if is_read else None
        return values

    def _evaluate(self, node: Any, name: Any, parent_key: Key, inherited: list[Source]) -> Any:
        key = (*parent_key, str(name))
        self._read = list(inherited)
        self._not_found = ()
        try:
            value = node[name]
        except InterpolationResolutionError as error:
            self._budget.check(key)
            raise self._refusal(key, error) from None
        self._budget.check(key)
        if isinstance(value, Container):
            return self.resolved(value, key, self._read)
        if self._read:
            self.sources |= {leaf: self._read for leaf, _ in entries(value, key)}
        return value

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Wrap the two methods with which OmegaConf evaluates `${a.b}` and `${resolver:...}`.

        OmegaConf 2.4 has no limit on interpolation, and no public hook into it.
        """
        look_up = Container._resolve_node_interpolation
        call = Container._evaluate_custom_resolver

        def watched_look_up(container: Container, **arguments: Any) -> Node:
            try:
                node = look_up(container, **arguments)
            except InterpolationKeyError:
                if not self._not_found:  # The innermost reference of a chain fails first.
                    start, path = container._resolve_key_and_root(arguments["inter_key"])
                    self._not_found = (*_key_of(start), *path.split("."))
                raise
            value = self._spend(node)
            self._read.append(Source(_key_of(node), value, is_variable=False))
            return node

        def watched_call(container: Container, **arguments: Any) -> Any:
            result = call(container, **arguments)
            value = self._spend(result)
            if arguments["inter_type"] == "oc.env":
                self._read.append(Source(arguments["inter_args"][:1], value, is_variable=True))
            return result

        with patch.multiple(
            Container,
            _resolve_node_interpolation=watched_look_up,
            _evaluate_custom_resolver=watched_call,
        ):
            yield

    def _spend(self, result: Any) -> Any:
        """Count a result against the budget, and return it as a plain value.

        If the budget is now exceeded, this raises an error that ends the evaluation.
        """
        if isinstance(result, Container):
            result = OmegaConf.to_container(result)
        elif isinstance(result, Node):
            result = result._value()
        self._budget.spend(result)
        if self._budget.is_exceeded:
            raise InterpolationResolutionError  # `_evaluate` catches it and names the limit.
        return result

    def _refusal(self, key: Key, error: Exception) -> UserError:
        """Reword OmegaConf's error, which may quote a password that has `${` in it."""
        if is_foreign(self._not_found):
            return UserError(
                f"{'.'.join(key)} refers to {'.'.join(self._not_found)}, which has a default only "
                "in NeMo RL; set that key, or write the value in its place"
            )
        cause = str(error).splitlines()[0]
        holds_variable = is_free_form(key) and any(source.is_variable for source in self._read)
        if "RecursionError" in cause:
            cause = "its ${...} leads through too many others; name the last key directly"
        elif (is_hidden(key, cause) or holds_variable) and "Environment variable" not in cause:
            cause = (
                "its ${...} cannot be resolved, and is not shown because it may be a secret; "
                r"check the names in it, or write \${ to keep the text as it is"
            )
        return UserError(f"{'.'.join(key)}: {cause}")


def _key_of(node: Node) -> Key:
    """Return the key at which `node` is defined, whichever reference led to it."""
    parent = node._get_parent()
    return () if parent is None else (*_key_of(parent), str(node._key()))
