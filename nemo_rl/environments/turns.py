"""This module holds the instances of a user's environment class, in a worker process."""

import asyncio
import inspect
from collections.abc import Callable, Mapping
from copy import deepcopy
from inspect import Parameter, Signature
from typing import Any, NamedTuple

from nemo_rl.environments.arguments import BY_NAME, BY_POSITION, Needs
from nemo_rl.environments.failures import score_of_exception
from nemo_rl.environments.outcomes import score_of_outcome
from nemo_rl.environments.spec import Target
from nemo_rl.environments.types import Score
from nemo_rl.errors import UserError

_PARAMETERS = {
    "reset": ("self",),
    "step": ("self", "reply"),
    "finish": ("self", "reason"),
    "close": ("self",),
}


class Traits(NamedTuple):
    """This tells other processes what the user's class is like."""

    needs: Needs
    methods: frozenset[str]
    """The class has these of `reset`, `step`, `finish` and `close`."""
    has_limited_sessions: bool
    """It is true if at most `concurrency` instances may be open at a time."""


class EnvironmentClass:
    """This imports and checks the user's class. Calling it builds an instance.

    Each instance gets its own copy of the kwargs, which it may change.
    """

    def __init__(self, target: Target) -> None:
        self._kwargs = target.kwargs
        wanted = "a class with __init__(self, prompt, answer, **kwargs) and step(self, reply)"
        with target.imported("Class", wanted) as self._class:
            signature = inspect.signature(self._class)
            self._by_position, self._by_name = _arguments(signature, self._kwargs)
            signature.bind(*self._by_position, **dict.fromkeys(self._by_name), **self._kwargs)
            methods = {"step": self._class.step} | {
                name: method
                for name in _PARAMETERS
                if callable(method := getattr(self._class, name, None))
            }
            for name in methods:
                _check_method(self._class, name)
        needs_answer = bool(self._by_position) or (
            "answer" in self._by_name and signature.parameters["answer"].default is Parameter.empty
        )
        is_limited = bool(getattr(self._class, "has_limited_sessions", False))
        self.traits = Traits(Needs(answer=needs_answer), frozenset(methods), is_limited)
        self.is_async = any(map(inspect.iscoroutinefunction, methods.values()))

    def __call__(self, prompt: str, answer: Any, row: Mapping[str, Any] | None = None) -> Any:
        given = {"prompt": prompt, "answer": answer, "row": row}
        by_name = {name: given[name] for name in self._by_name}
        by_position = [given[name] for name in self._by_position]
        return self._class(*by_position, **by_name, **deepcopy(self._kwargs))


def _arguments(signature: Signature, kwargs: Mapping[str, Any]) -> tuple[list[str], list[str]]:
    """Return which of `prompt`, `answer` and `row` a constructor gets by position, and by name.

    If it has two leading parameters to spare, they get the prompt and the answer, whatever their
    names. `**kwargs` alone asks for nothing.
    """
    parameters = signature.parameters.values()
    leading = [it.name for it in parameters if it.kind in BY_POSITION][:2]
    has_room = len(leading) == 2 or any(it.kind == Parameter.VAR_POSITIONAL for it in parameters)
    named = {it.name for it in parameters if it.kind in BY_NAME} - kwargs.keys()
    if has_room and not any(name == "row" or name in kwargs for name in leading):
        return ["prompt", "answer"], ["row"] if "row" in named else []
    return [], [name for name in ("prompt", "answer", "row") if name in named]


def _check_method(environment_class: type, name: str) -> None:
    parameters = _PARAMETERS[name]
    is_bound = isinstance(
        inspect.getattr_static(environment_class, name), staticmethod | classmethod
    )
    try:
        inspect.signature(getattr(environment_class, name)).bind(
            *(parameters[1:] if is_bound else parameters)
        )
    except TypeError as error:
        raise UserError(
            f"`{name}` is called as {name}({', '.join(parameters)}), which it does not accept "
            f"({error}); change its parameters, or rename it if it is a helper of your own"
        ) from None


def load_turns(target: Target) -> tuple[Callable[..., Any], Traits]:
    """Return the function of (conversation, method, args) that calls the class, and its traits.

    The method `open` builds the conversation's instance, and `close` also forgets it.
    """
    environment_class = EnvironmentClass(target)
    host = _Host(environment_class)
    return host.run_async if environment_class.is_async else host.run, environment_class.traits


class _Host:
    """This holds the process's instances, and turns whatever they raise into a failed score."""

    def __init__(self, environment_class: EnvironmentClass) -> None:
        self._class = environment_class
        self._instances: dict[int, Any] = {}
        self._runner = asyncio.Runner()

    def run(self, conversation: int, method: str, args: tuple[Any, ...]) -> Score:
        try:
            outcome = self._call(conversation, method, args)
            if inspect.iscoroutine(outcome):  # A plain decorator has hidden an `async def`.
                outcome = self._runner.run(outcome)
            return score_of_outcome(method, outcome)
        except BaseException as error:  # A class that runs the model's code may meet `sys.exit`.
            return score_of_exception(error)

    async def run_async(self, conversation: int, method: str, args: tuple[Any, ...]) -> Score:
        """Run plain methods on the loop's thread too, since a connection may belong to a thread."""
        try:
            outcome = self._call(conversation, method, args)
            if inspect.iscoroutine(outcome):
                outcome = await outcome
            return score_of_outcome(method, outcome)
        except BaseException as error:
            return score_of_exception(error)

    def _call(self, conversation: int, method: str, args: tuple[Any, ...]) -> Any:
        if method == "open":
            self._instances[conversation] = self._class(*args)
            return None
        if method != "close":
            return getattr(self._instances[conversation], method)(*args)
        instance = self._instances.pop(conversation, None)  # The constructor may have failed.
        if instance is None or "close" not in self._class.traits.methods:
            return None
        return instance.close()
