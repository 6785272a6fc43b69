"""An actor holds one plain object, whose methods the controller calls.

A call names the method itself, as in `actor.call(Engine.sleep)`, so a type checker can check its
arguments and its result. It returns a `Pending`. On Ray it returns at once, but in an in-process
cluster usually only after the method has run. The main thread waits for a `Pending` with `results`,
and a coroutine awaits it. Inside `watching_actors`, a wait that gets no answer for too long raises
an error.
"""

import asyncio
import time
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from concurrent import futures
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, TypeVar

from nemo_rl.cluster.activity import Activity
from nemo_rl.cluster.hang_report import abridged, hang_report

T = TypeVar("T")
R = TypeVar("R")
P = ParamSpec("P")

_PING_SECONDS = 3
_DYING_SECONDS = 30
_ASKING_SECONDS = 30
_LAST_CALLS_SECONDS = 40


class ActorFailed(Exception):
    """An actor died, raised an error or hung. A restart with new actors may succeed.

    A `UserError`, a `RunStopped` and any error of an in-process actor are raised as themselves.
    """


class ActorDied(ActorFailed):
    """An actor's process has ended."""


@dataclass(frozen=True, eq=False)
class Pending(Generic[R]):
    """This stands for the result of a call that may still be running."""

    future: futures.Future[R]
    actor: str
    method: str

    def result(self) -> R:
        """Block until the call has returned."""
        return results([self])[0]

    def __await__(self) -> Generator[Any, None, R]:
        watch = _watch.get() or _Watch(seconds=None)
        watch.awaited.add(self)
        try:
            return (yield from asyncio.wrap_future(self.future).__await__())
        finally:
            watch.awaited.discard(self)
            watch.last_answer = time.monotonic()


class Actor(Protocol[T]):
    """This is the controller's handle on an actor, which holds no object until `build` is called.

    It starts empty so that its process can import modules while the controller goes on.
    """

    def build(self, factory: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> Pending[None]:
        """Create the actor's object."""

    def call(
        self, method: Callable[Concatenate[T, P], R], *args: P.args, **kwargs: P.kwargs
    ) -> Pending[R]:
        """Call a method of that object. An actor with one thread runs its calls in order."""

    def call_in_background(
        self, method: Callable[Concatenate[T, P], R], *args: P.args, **kwargs: P.kwargs
    ) -> Pending[R]:
        """Call a method on the actor's background thread, so that later calls do not wait for it.

        It may have to wait for earlier calls.
        """


class Killable(Protocol):
    """An actor in a process of its own can be checked for life, asked what it does, and killed."""

    label: str

    def ping(self) -> Pending[None]: ...

    def activity(self) -> Pending[Activity | None]: ...

    def kill(self) -> None: ...


@dataclass
class _Watch:
    seconds: float | None
    actors: list[Killable] = field(default_factory=list)
    awaited: set[Pending[Any]] = field(default_factory=set)
    """These are the calls that coroutines are waiting for."""
    last_answer: float = 0.0
    """This is the `time.monotonic` at which a coroutine last got an answer."""
    last_calls: list[Callable[[], Pending[None]]] = field(default_factory=list)


_watch: ContextVar[_Watch | None] = ContextVar("watch", default=None)


@contextmanager
def watching_actors(seconds: float) -> Iterator[None]:
    """Inside the `with`, raise `ActorFailed` from any wait that gets no answer for `seconds`.

    If an `ActorFailed` leaves the `with`, all the Ray actors started in it are killed, so that a
    restart finds their memory free. If an actor has died, that error is raised, and not the
    collective error that it caused in its peers.

    An in-process call that runs on the main thread is not a wait, and so has no time limit.
    """
    watch = _Watch(seconds)
    token = _watch.set(watch)
    try:
        try:
            yield
        finally:
            futures.wait([call().future for call in watch.last_calls], _LAST_CALLS_SECONDS)
    except ActorFailed as error:
        deaths = [] if isinstance(error, ActorDied) else _ping_all(watch.actors, _PING_SECONDS)
        for actor in watch.actors:
            actor.kill()
        _ping_all(watch.actors, _DYING_SECONDS)
        if deaths:
            raise deaths[0] from None
        raise
    finally:
        _watch.reset(token)


def add_to_watch(actor: Killable) -> None:
    """Have the enclosing `watching_actors`, if there is one, look after `actor`."""
    if watch := _watch.get():
        watch.actors.append(actor)


def call_at_end(actor: Actor[T], method: Callable[[T], None]) -> None:
    """Let `actor` clean up when the enclosing `watching_actors` ends, for whatever reason.

    The call runs before any actor is killed. If it fails or takes too long, the run ends anyway.
    """
    if watch := _watch.get():
        watch.last_calls.append(lambda: actor.call_in_background(method))


def note_progress() -> None:
    """Tell `coroutine_result` that the run has not hung, although no actor has answered.

    Call it only while waiting for something that has a time limit of its own.
    """
    if watch := _watch.get():
        watch.last_answer = time.monotonic()


def results(calls: Sequence[Pending[R]]) -> list[R]:
    """Block until all `calls` have returned, and give their results in order.

    The first failure is raised at once, since the other actors may wait for the failed one forever.
    """
    watch = _watch.get() or _Watch(seconds=None)
    running = {call.future: call for call in calls}
    # With a queue, each answer costs the same however many calls are still running.
    finished: SimpleQueue[futures.Future[R]] = SimpleQueue()
    for future in running:
        future.add_done_callback(finished.put)
    while running:
        try:
            future = finished.get(timeout=watch.seconds)
        except Empty:
            raise _hang(list(running.values()), watch) from None
        future.result()
        del running[future]
    return [call.future.result() for call in calls]


def coroutine_result(future: futures.Future[R]) -> R:
    """Block until a coroutine that calls actors has returned, and return its result.

    Inside `watching_actors`, this raises `ActorFailed` if no coroutine at all gets an answer within
    the time limit. A single call has no limit of its own here, since it may be queued behind
    thousands of others.
    """
    watch = _watch.get()
    began = time.monotonic()
    while watch and watch.seconds is not None and not future.done():
        seconds_left = max(began, watch.last_answer) + watch.seconds - time.monotonic()
        if seconds_left <= 0:
            raise _hang(list(watch.awaited), watch)
        futures.wait([future], timeout=seconds_left)
    return future.result()


def whereabouts(actors: Sequence[Killable], awaited: Collection[str]) -> list[str]:
    """Ask `actors` what they are doing, even if they are busy, and return their `hang_report`."""
    asked = {actor.label: actor.activity().future for actor in actors}
    futures.wait(asked.values(), timeout=_ASKING_SECONDS)
    activities = {
        label: answer.result() if answer.done() and not answer.exception() else None
        for label, answer in asked.items()
    }
    return hang_report(activities, awaited)


def _hang(calls: Sequence[Pending[Any]], watch: _Watch) -> ActorFailed:
    silent = abridged(sorted({f"{call.actor} ({call.method})" for call in calls}))
    summary = f"no answer within cluster.hang_timeout_seconds={watch.seconds:g} from {silent}"
    report = whereabouts(watch.actors, {call.actor for call in calls})
    return ActorFailed("\n  ".join([summary, *report]))


def _ping_all(actors: Sequence[Killable], seconds: float) -> list[BaseException]:
    """Return the errors of the actors that are found dead within `seconds`.

    A busy actor neither answers nor fails.
    """
    pings = [actor.ping().future for actor in actors]
    futures.wait(pings, timeout=seconds)
    errors = [ping.exception() for ping in pings if ping.done()]
    return [error for error in errors if error]
