"""Resolving `${...}` within limits, and tracing which values came from the environment."""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from omegaconf import Container, DictConfig, Node, OmegaConf
from omegaconf.errors import InterpolationResolutionError, OmegaConfBaseException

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


class ExpansionBudget:
    """What all of a config's `${...}` may produce. A few lines can otherwise double for ever."""

    def __init__(self) -> None:
        self._values = self._characters = 0

    def spend(self, result: Any) -> None:
        """Count the result of one `${...}`, each time that it is evaluated."""
        self._values += max(sum(1 for _ in entries(result)), 1)
        self._characters += len(str(result))

    @property
    def is_exceeded(self) -> bool:
        return self._values > MAX_VALUES or self._characters > MAX_CHARACTERS

    def check(self, key: Key) -> None:
        if self.is_exceeded:
            raise UserError(
                f"{'.'.join(key)}: the config's ${{...}} expand past the limit of {MAX_VALUES:,} "
                f"values and {MAX_CHARACTERS:,} characters in all; look for references that "
                "repeat each other, or write the values out"
            ) from None


def resolve(tree: dict[str, Any]) -> tuple[Any, dict[Key, list[Source]]]:
    """Return `tree` with each `${...}` resolved, and what each interpolated value was made from."""
    tracer = _Tracer()
    try:
        config = OmegaConf.create(tree)
        with tracer.watching():
            tracer.walk(config, (), [])
        # The walk has shown that this stays within the limits.
        return OmegaConf.to_container(config, resolve=True, throw_on_missing=True), tracer.sources
    except OmegaConfBaseException as error:
        raise UserError(f"{error.full_key}: {str(error).splitlines()[0]}") from None


class _Tracer:
    """Evaluates a config's values one at a time, and watches each `${...}` on the way."""

    def __init__(self) -> None:
        self.sources: dict[Key, list[Source]] = {}
        self._budget = ExpansionBudget()
        self._read: list[Source] = []

    def walk(self, node: Any, key: Key, inherited: list[Source]) -> None:
        for name in node if isinstance(node, DictConfig) else range(len(node)):
            place = (*key, str(name))
            self._read = list(inherited)
            try:
                value = node[name]
            except InterpolationResolutionError as error:
                self._budget.check(place)
                raise self._refusal(place, error) from None
            self._budget.check(place)
            if isinstance(value, Container):
                self.walk(value, place, self._read)
            elif self._read:
                self.sources |= {leaf: self._read for leaf, _ in entries(value, place)}

    @contextmanager
    def watching(self) -> Iterator[None]:
        """OmegaConf 2.4 has no limit on interpolation and no hook into it, so wrap two methods.

        One evaluates each `${a.b}`, and the other each `${resolver:...}`.
        """
        look_up, call = Container._resolve_node_interpolation, Container._evaluate_custom_resolver

        def watched_look_up(container: Container, **arguments: Any) -> Node:
            node = look_up(container, **arguments)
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
        """Count a result against the budget, and return it as a plain value."""
        if isinstance(result, Container):
            result = OmegaConf.to_container(result)
        elif isinstance(result, Node):
            result = result._value()
        self._budget.spend(result)
        if self._budget.is_exceeded:
            raise InterpolationResolutionError  # It unwinds to `walk`, which names the limit.
        return result

    def _refusal(self, key: Key, error: Exception) -> UserError:
        """OmegaConf quotes the value's text, which may be a password with `${` in it."""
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
    parent = node._get_parent()
    return () if parent is None else (*_key_of(parent), str(node._key()))
