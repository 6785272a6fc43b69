"""This module is the process's side of a `Worker`: it loads a function, and answers calls.

A call is the pair `(number, args)`, and its answer is `(number, result)`. A plain function gets one
call at a time, and the owner enforces the time limit. An `async def` gets many, which share an
event loop. The worker then enforces the limit itself, and the owner steps in only if the loop is
frozen. The pair `(number, None)` ends the time of an `async` call at once.
"""

import asyncio
import inspect
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable, Coroutine
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor
from contextlib import suppress
from contextvars import Context, ContextVar
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from nemo_rl.environments.keeper import Pulse
from nemo_rl.errors import UserError

Load = Callable[[], tuple[Callable[..., Any], Any]]
"""This returns the function, which must not raise, and a description of it for the pool's owner."""

INTERRUPT = signal.SIGURG
"""This signal interrupts an overdue call. It leaves SIGALRM to the user's code."""

_MOST_THREADS = 4096


class OutOfTime(BaseException):
    """This is raised in the code of an overdue call. `except Exception` does not catch it."""


class Loaded(NamedTuple):
    """This is a worker's first message, unless that is the UserError which loading raised."""

    is_async: bool
    description: Any
    pid: int


def serve(load: Load, seconds: float, calls: Connection, pulse: Pulse) -> None:
    """Load the function, and then answer calls until the process is killed."""
    try:
        function, description = load()
    except UserError as error:
        calls.send(UserError(str(error)))
        return
    is_async = inspect.iscoroutinefunction(function)
    signal.signal(INTERRUPT, lambda *_: _interrupt_if_overdue(pulse))
    calls.send(Loaded(is_async, description, os.getpid()))
    if is_async:
        with asyncio.Runner(loop_factory=partial(_MeteredLoop, pulse)) as runner:
            runner.run(_serve_concurrently(function, seconds, calls))
    while True:
        number, args = calls.recv()
        result: Any = TimeoutError()
        pulse.time = time.monotonic()
        with suppress(OutOfTime):
            try:
                pulse.call = number
                _interrupt_if_overdue(pulse)
                result = function(*args)
            finally:
                pulse.call = 0
        pulse.time = time.monotonic()
        _answer(calls, number, result)


def _interrupt_if_overdue(pulse: Pulse) -> None:
    if pulse.call and pulse.call == pulse.overdue:
        raise OutOfTime


def _answer(calls: Connection, number: int, result: Any) -> None:
    sys.stdout.flush()  # The worker ends by being killed, which would lose what it printed.
    calls.send((number, result))


@dataclass
class _Account:
    """This says for how long one call's code has kept the event loop busy."""

    number: int
    seconds: float = 0.0


_account: ContextVar[_Account] = ContextVar("account")
"""The tasks that a call starts inherit its account."""


class _MeteredLoop(asyncio.SelectorEventLoop):
    """This event loop keeps track of which call's code it is running, and for how long.

    Every step of a task is a callback of `call_soon`, and runs in the task's context.
    """

    def __init__(self, pulse: Pulse) -> None:
        super().__init__()
        self._pulse = pulse
        self.busy_seconds = 0.0

    def call_soon(  # type: ignore[override]
        self, callback: Callable[..., object], *args: Any, context: Context | None = None
    ) -> asyncio.Handle:
        return super().call_soon(self._run_metered, callback, args, context=context)

    def _run_metered(self, callback: Callable[..., object], args: tuple[Any, ...]) -> None:
        account = _account.get(_Account(0))
        self._pulse.call = account.number
        self._pulse.time = began = time.monotonic()
        with suppress(OutOfTime):
            callback(*args)
        self._pulse.call = 0
        self._pulse.time = ended = time.monotonic()
        account.seconds += ended - began
        self.busy_seconds += ended - began


async def _serve_concurrently(
    function: Callable[..., Coroutine[Any, Any, Any]], seconds: float, calls: Connection
) -> None:
    loop = asyncio.get_running_loop()
    # By default, `asyncio.to_thread` would have only a few more threads than there are cores.
    loop.set_default_executor(ThreadPoolExecutor(_MOST_THREADS))
    running: set[asyncio.Task[None]] = set()  # The loop itself keeps no task alive.
    stops: dict[int, asyncio.Future[None]] = {}

    async def answer(number: int, args: tuple[Any, ...]) -> None:
        try:
            result = await _within_limit(function(*args), number, seconds, stops[number])
            del stops[number]
            _answer(calls, number, result)
        except BaseException:  # The pool notices a death, but would wait for ever for an answer.
            with suppress(Exception):  # The reward may have closed stderr.
                traceback.print_exc()
            os._exit(1)

    def accept() -> None:
        try:
            number, args = calls.recv()
        except (EOFError, ConnectionError):
            os._exit(1)  # The owner has died.
        if args is not None:
            stops[number] = loop.create_future()
            running.add(task := loop.create_task(answer(number, args)))
            task.add_done_callback(running.discard)
        elif number in stops:
            stops[number].cancel()

    loop.add_reader(calls.fileno(), accept)
    while True:
        await asyncio.sleep(seconds / 10)  # Each wake-up renews the pulse.


async def _within_limit(
    call: Coroutine[Any, Any, Any], number: int, seconds: float, stop: asyncio.Future[None]
) -> Any:
    """Return the call's result, or cancel it at `seconds` or `stop` and return a TimeoutError.

    The time for which other calls kept the loop busy does not count. Otherwise a call that blocks,
    as `time.sleep` does, would use up the time of all the rest.
    """
    loop = asyncio.get_running_loop()
    assert isinstance(loop, _MeteredLoop)
    account = _Account(number)
    _account.set(account)

    def clock() -> float:
        return time.monotonic() - loop.busy_seconds + account.seconds

    deadline = clock() + seconds
    task = loop.create_task(call)
    while not task.done():
        if clock() >= deadline or stop.done():
            task.cancel()
            return TimeoutError()
        await asyncio.wait([task, stop], timeout=deadline - clock(), return_when=FIRST_COMPLETED)
    return task.result()
