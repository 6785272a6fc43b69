"""Plain objects in Ray actors, called with their types intact, and watched for faults."""

import importlib
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from queue import Empty, SimpleQueue
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

from nemo_rl.cluster.runtime import ray
from nemo_rl.cluster.signals import keep_signals_blocked
from nemo_rl.errors import RunStopped, UserError
from nemo_rl.redaction import without_secrets

T = TypeVar("T")
R = TypeVar("R")
P = ParamSpec("P")

_ROLL_CALL_SECONDS = 3
_DYING_SECONDS = 30
_MOST_NAMED = 8


class ActorFailed(Exception):
    """An actor died, raised or hung. New actors may do better."""


class _Host:
    """The actor. Its object is built by a call, so that a failure comes back like any other."""

    def __init__(self, label: str, module: str, secrets: Mapping[str, str]) -> None:
        self._label = label
        keep_signals_blocked()
        os.environ.update(secrets)
        importlib.import_module(module)

    def __repr__(self) -> str:
        return self._label  # Ray puts this before each line that the actor prints.

    def build(self, factory: Callable[..., object], args: Any, kwargs: Any) -> None:
        self._object = factory(*args, **kwargs)

    def call(self, method: str, args: Any, kwargs: Any) -> Any:
        return getattr(self._object, method)(*args, **kwargs)

    def ping(self) -> None:
        pass


@dataclass(frozen=True, eq=False)
class Pending(Generic[R]):
    """The result of a call that may still be running."""

    ref: Any
    actor: str
    method: str

    def result(self) -> R:
        return results([self])[0]

    def then(self, callback: Callable[[R], object]) -> None:
        """Have any later wait pass the result to `callback`, which must not itself wait."""
        _followed[self._future] = self, callback
        self._future.add_done_callback(_finished.put)

    @cached_property
    def _future(self) -> Future[R]:
        future: Future[R] = self.ref.future()
        return future

    def _value(self) -> R:
        try:
            return self._future.result()
        except ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, UserError | RunStopped):
                raise error.cause from None
            _look_for_the_dead()
            raise ActorFailed(f"{self.actor} failed in {self.method}: {error}") from None
        except ray.exceptions.RayError as error:
            raise ActorFailed(f"{self.actor} died: {error}") from None


class Actor(Generic[T]):
    """A process that starts importing `module` at once, and later holds one `T`."""

    def __init__(self, label: str, module: str, **options: Any) -> None:
        self._label = label
        # Ray writes a runtime_env to its logs and shows it on its dashboard.
        environment = options.pop("runtime_env", {})
        variables = environment.get("env_vars", {})
        public = dict(variables.items() & without_secrets(variables).items())
        options["runtime_env"] = environment | {"env_vars": dict(sorted(public.items()))}
        host = ray.remote(_Host).options(num_cpus=0, **options)
        self._handle: Any = host.remote(label, module, dict(variables.items() - public.items()))
        if watch := _watch.get():
            watch.actors.append(self)

    def build(self, factory: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> Pending[None]:
        return Pending(self._handle.build.remote(factory, args, kwargs), self._label, "start-up")

    def call(
        self, method: Callable[Concatenate[T, P], R], *args: P.args, **kwargs: P.kwargs
    ) -> Pending[R]:
        name = method.__name__
        return Pending(self._handle.call.remote(name, args, kwargs), self._label, name)

    def ping(self) -> Pending[None]:
        return Pending(self._handle.ping.remote(), self._label, "ping")

    def kill(self) -> None:
        ray.kill(self._handle)


@dataclass(frozen=True)
class _Watch:
    seconds: float
    actors: list[Actor[Any]] = field(default_factory=list)


_watch: ContextVar[_Watch | None] = ContextVar("watch", default=None)
_followed: dict[Future[Any], tuple[Pending[Any], Callable[[Any], object]]] = {}
# Ray's own thread puts each call here as it ends, and the waiting thread runs the callbacks. A wait
# thus costs the same however many calls are pending, where `ray.wait` would go through them all.
_finished: SimpleQueue[Future[Any]] = SimpleQueue()


@contextmanager
def watching_actors(seconds: float) -> Iterator[None]:
    """Inside, no wait lasts longer than `seconds`. After a failure, no actor outlives the block."""
    token = _watch.set(watch := _Watch(seconds))
    try:
        yield
    except ActorFailed:
        for actor in watch.actors:
            actor.kill()
        _roll_call(watch.actors, _DYING_SECONDS)
        raise
    finally:
        _watch.reset(token)
        _followed.clear()


def results(calls: Sequence[Pending[R]]) -> list[R]:
    """In order. The first failure is raised at once: the others may be waiting for it for ever."""
    running = {call._future: call for call in calls}
    for future in running:
        future.add_done_callback(_finished.put)
    began = time.monotonic()
    while running:
        if call := running.pop(_serve_next(running, began), None):
            call._value()
            began = time.monotonic()
    return [call._value() for call in calls]


def wait_until(condition: Callable[[], object]) -> None:
    """For a `condition` that callbacks will bring about."""
    while not condition():
        _serve_next({}, time.monotonic())


def _serve_next(awaited: Mapping[Future[Any], Pending[Any]], began: float) -> Future[Any]:
    """Wait for any call to end, run its callback if it has one, and return its future."""
    assert awaited or _followed, "there is nothing to wait for"
    watch = _watch.get()
    left = max(began + watch.seconds - time.monotonic(), 0) if watch else None
    try:
        future = _finished.get(timeout=left)
    except Empty:
        assert watch
        silent = [*awaited.values()] or [call for call, _ in _followed.values()]
        raise _hang(silent, watch.seconds) from None
    if future in _followed:
        call, callback = _followed.pop(future)
        callback(call._value())
    return future


def _hang(calls: Sequence[Pending[Any]], seconds: float) -> ActorFailed:
    _look_for_the_dead()
    silent = list(dict.fromkeys(f"{call.actor} ({call.method})" for call in calls))
    more = f" and {len(silent) - _MOST_NAMED} more" if len(silent) > _MOST_NAMED else ""
    return ActorFailed(
        f"no answer within cluster.hang_timeout_seconds={seconds:g} from "
        f"{', '.join(silent[:_MOST_NAMED])}{more}"
    )


def _look_for_the_dead() -> None:
    """Raise a death in place of its echo: a peer's broken collective often comes back first."""
    if watch := _watch.get():
        for ping in _roll_call(watch.actors, _ROLL_CALL_SECONDS):
            ping._value()


def _roll_call(actors: Sequence[Actor[Any]], seconds: float) -> list[Pending[None]]:
    """The pings that were answered or that failed in time. A busy actor's does neither."""
    pings = {ping.ref: ping for ping in map(Actor.ping, actors)}
    ready, _ = ray.wait(list(pings), num_returns=len(pings), timeout=seconds)
    return [pings[ref] for ref in ready]
