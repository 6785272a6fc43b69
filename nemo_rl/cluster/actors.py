"""Plain objects in Ray actors, called with their types intact."""

import importlib
from collections.abc import Callable, Sequence
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

from nemo_rl.cluster.runtime import ray
from nemo_rl.errors import RunStopped, UserError

T = TypeVar("T")
R = TypeVar("R")
P = ParamSpec("P")


class _Host:
    """The actor. Its object is built by a call, so that a failure comes back like any other."""

    def __init__(self, label: str, module: str) -> None:
        self._label = label
        importlib.import_module(module)

    def __repr__(self) -> str:
        return self._label  # Ray puts this before each line that the actor prints.

    def build(self, factory: Callable[..., object], args: Any, kwargs: Any) -> None:
        self._object = factory(*args, **kwargs)

    def call(self, method: str, args: Any, kwargs: Any) -> Any:
        return getattr(self._object, method)(*args, **kwargs)


class Pending(Generic[R]):
    """The result of a call that may still be running."""

    def __init__(self, ref: Any) -> None:
        self.ref = ref

    def result(self) -> R:
        try:
            value: R = ray.get(self.ref)
        except ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, UserError | RunStopped):
                raise error.cause from None
            raise
        return value


class Actor(Generic[T]):
    """A process that starts importing `module` at once, and later holds one `T`."""

    def __init__(self, label: str, module: str, **options: Any) -> None:
        self._handle: Any = ray.remote(_Host).options(num_cpus=0, **options).remote(label, module)

    def build(self, factory: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> Pending[None]:
        return Pending(self._handle.build.remote(factory, args, kwargs))

    def call(
        self, method: Callable[Concatenate[T, P], R], *args: P.args, **kwargs: P.kwargs
    ) -> Pending[R]:
        return Pending(self._handle.call.remote(method.__name__, args, kwargs))


def first_done(calls: Sequence[Pending[R]]) -> Pending[R]:
    (ready,), _ = ray.wait([call.ref for call in calls], num_returns=1)
    return next(call for call in calls if call.ref == ready)


def results(calls: Sequence[Pending[R]]) -> list[R]:
    """In order. The first failure is raised at once: the others may be waiting for it for ever."""
    running, done = {call.ref: call for call in calls}, {}
    while running:
        (ready,), _ = ray.wait(list(running), num_returns=1)
        done[ready] = running.pop(ready).result()
    return [done[call.ref] for call in calls]
