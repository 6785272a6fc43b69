"""Plain objects in Ray actors, called with their types intact, and watched for faults."""

import importlib
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

from nemo_rl.cluster.runtime import ray
from nemo_rl.cluster.signals import keep_signals_blocked
from nemo_rl.config.secrets import without_secrets
from nemo_rl.errors import RunStopped, UserError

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
        return first_done([self])._value()

    def then(self, callback: Callable[[R], object]) -> None:
        """Have any later wait pass the result to `callback`, which must not itself wait."""
        _followed[self] = callback

    def _value(self) -> R:
        try:
            value: R = ray.get(self.ref)
        except ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, UserError | RunStopped):
                raise error.cause from None
            _look_for_the_dead()
            raise ActorFailed(f"{self.actor} failed in {self.method}: {error}") from None
        except ray.exceptions.RayError as error:
            raise ActorFailed(f"{self.actor} died: {error}") from None
        return value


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
_followed: dict[Pending[Any], Callable[[Any], object]] = {}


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


def first_done(calls: Sequence[Pending[R]]) -> Pending[R]:
    began = time.monotonic()
    while (call := _next_done(calls, began)) in _followed:
        _followed.pop(call)(call._value())
    return call


def wait_until(condition: Callable[[], object]) -> None:
    """For a `condition` that callbacks will bring about."""
    while not condition():
        call = _next_done([], time.monotonic())
        _followed.pop(call)(call._value())


def _next_done(calls: Sequence[Pending[Any]], began: float) -> Pending[Any]:
    """One of `calls`, or one that has a callback."""
    watch, running = _watch.get(), {call.ref: call for call in (*calls, *_followed)}
    assert running, "there is nothing to wait for"
    left = max(began + watch.seconds - time.monotonic(), 0) if watch else None
    ready, _ = ray.wait(list(running), num_returns=1, timeout=left)
    if ready:
        return running[ready[0]]
    assert watch
    _look_for_the_dead()
    silent = list(dict.fromkeys(f"{call.actor} ({call.method})" for call in calls or _followed))
    more = f" and {len(silent) - _MOST_NAMED} more" if len(silent) > _MOST_NAMED else ""
    raise ActorFailed(
        f"no answer within cluster.hang_timeout_seconds={watch.seconds:g} from "
        f"{', '.join(silent[:_MOST_NAMED])}{more}"
    )


def results(calls: Sequence[Pending[R]]) -> list[R]:
    """In order. The first failure is raised at once: the others may be waiting for it for ever."""
    running, done = list(calls), {}
    while running:
        running.remove(call := first_done(running))
        done[call] = call._value()
    return [done[call] for call in calls]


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
