"""This module is the owner's side of one worker process: it sends calls, and times them."""

import asyncio
import os
import pickle
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any

from nemo_rl.environments.keeper import WorkerDied, WorkerProcess
from nemo_rl.environments.serving import INTERRUPT, Load, Loaded, serve
from nemo_rl.errors import UserError

_INTERRUPTS = 3
_SECONDS_BETWEEN_INTERRUPTS = 1.0


class WorkerEnded(Exception):
    """The call's worker ended, perhaps through the fault of another call."""


class Worker:
    """This keeps track of the calls in one worker process, and calls `on_change` as they end.

    Code that blocks the process for `seconds` gets it killed. With `interrupts`, an exception is
    first raised in that code, a few times if need be. One thread sends and another receives, so
    that a frozen process never blocks the event loop.
    """

    def __init__(
        self, load: Load, seconds: float, on_change: Callable[[], None], interrupts: bool = False
    ) -> None:
        self.loaded: Loaded | None = None
        self.failure: Exception | None = None
        """Once the process and its programs are gone, this says why it ended."""
        self.suspect: int | None = None
        """This is the number of the call whose code was running at the end, or 0 if none was."""
        self.is_sound = True
        """This is false after a time-out, which may have left a thread or a program running."""
        self._seconds = seconds
        self._grace = _INTERRUPTS * _SECONDS_BETWEEN_INTERRUPTS if interrupts else 0.0
        self._on_change = on_change
        self._results: dict[int, asyncio.Future[Any]] = {}
        self._overdue: set[int] = set()
        self._busy_since = 0.0
        self._cause: Exception | None = None
        self._has_started = asyncio.Event()
        self._has_ended = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        self._process = WorkerProcess(partial(serve, load, seconds))
        self._outbox: SimpleQueue[bytes | None] = SimpleQueue()
        self._receiver = threading.Thread(target=self._receive_all, daemon=True)
        self._receiver.start()
        threading.Thread(target=self._send_all, daemon=True).start()

    async def wait_until_loaded(self) -> Loaded:
        """Return the worker's first message, or raise its UserError or WorkerDied."""
        await self._has_started.wait()
        if not self.loaded:
            assert self.failure
            raise self.failure
        return self.loaded

    async def wait_until_ended(self) -> None:
        await self._has_ended.wait()

    def send(self, number: int, args: tuple[Any, ...]) -> asyncio.Future[Any]:
        """Start a call. Its future may raise TimeoutError or WorkerEnded.

        No other call in the worker may have the same `number`, which must be positive.
        """
        self._outbox.put(pickle.dumps((number, args)))
        if not self._results:
            self._busy_since = time.monotonic()
        result = self._results[number] = self._loop.create_future()
        return result

    def cut_short(self, number: int) -> None:
        """Treat a call as if its time had run out."""
        if not self.loaded or number not in self._results:
            return
        if self.loaded.is_async:
            self._outbox.put(pickle.dumps((number, None)))
        if not self.loaded.is_async or self._process.pulse.call == number:
            self._interrupt(number)

    def kill(self) -> None:
        """Start to kill the process, and every program that it started."""
        self.is_sound = False
        self._process.kill()

    def join(self) -> None:
        """Block until the process and its programs are gone."""
        self._receiver.join()

    def _send_all(self) -> None:
        for message in iter(self._outbox.get, None):
            self._process.send(message)

    def _receive_all(self) -> None:
        try:
            while True:
                self._loop.call_soon_threadsafe(self._on_message, self._process.receive())
        except WorkerDied as death:
            self._outbox.put(None)
            self._loop.call_soon_threadsafe(self._on_death, death)

    def _on_message(self, message: Any) -> None:
        if isinstance(message, UserError):
            self._cause = message
        elif isinstance(message, Loaded):
            self.loaded = message
            self._has_started.set()
            self._busy_since = time.monotonic()
            self._check_pulse()
        else:
            number, result = message
            if number in self._overdue:  # Its code may have caught the interruption, and gone on.
                self._overdue.remove(number)
                result = TimeoutError()
            if self._process.pulse.overdue == number:
                self._process.pulse.overdue = 0
            self._on_answer(number, result)
        self._on_change()

    def _on_answer(self, number: int, result: Any) -> None:
        settle(self._results.pop(number), result)
        if isinstance(result, TimeoutError):
            self.is_sound = False

    def _check_pulse(self) -> None:
        """Interrupt or kill the process if it has calls and no pulse for too long."""
        if self.failure:
            return
        running = self._process.pulse.call
        last_pulse = max(self._busy_since, self._process.pulse.time)
        silence = time.monotonic() - last_pulse if self._results else 0
        if silence < self._seconds:
            self._loop.call_later(self._seconds - silence, self._check_pulse)
        elif silence < self._seconds + self._grace:
            if running:
                self._interrupt(running)
            self._loop.call_later(_SECONDS_BETWEEN_INTERRUPTS, self._check_pulse)
        else:
            self._cause, self.suspect = TimeoutError(), running
            self.kill()

    def _interrupt(self, number: int) -> None:
        assert self.loaded
        self._overdue.add(number)
        self._process.pulse.overdue = number
        with suppress(ProcessLookupError):
            os.kill(self.loaded.pid, INTERRUPT)

    def _on_death(self, death: WorkerDied) -> None:
        self.is_sound = False
        self.failure = self._cause or death
        if self.suspect is None:
            self.suspect = self._process.pulse.call
        self._settle_unanswered()
        self._has_started.set()
        self._has_ended.set()
        self._on_change()

    def _settle_unanswered(self) -> None:
        for result in self._results.values():
            settle(result, WorkerEnded())
        self._results.clear()


def settle(result: asyncio.Future[Any], outcome: Any) -> None:
    """Give a call's future its outcome, which is raised if it is an exception."""
    if result.cancelled():
        return
    if isinstance(outcome, Exception):
        result.set_exception(outcome)
    else:
        result.set_result(outcome)
