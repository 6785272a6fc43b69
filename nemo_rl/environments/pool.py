"""A worker pool runs calls to one function in processes that can be killed.

No call can cost another its result. That takes care if the function is an `async def`, since many
calls then share a worker. If such a worker dies or freezes, the calls that it held are made again:
the one whose code was running gets a worker to itself, and the rest go on together. If it is not
known which was running, they are made in smaller and smaller groups. So a call is blamed for a
death only if it was alone in its worker.
"""

import asyncio
import math
import pickle
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from queue import SimpleQueue
from typing import Any

from nemo_rl.environments.keeper import WorkerDied, WorkerProcess
from nemo_rl.environments.serving import Load, Loaded, serve
from nemo_rl.errors import UserError


class _Interrupted(Exception):
    """The call's worker ended, perhaps through the fault of another call."""


@dataclass
class _Call:
    number: int
    message: bytes
    most_sharing: float
    """At most this many calls, this one included, may be in its worker at a time."""
    result: asyncio.Future[Any] = field(init=False)


class WorkerPool:
    """The pool has `size` workers, each of which calls `load` once to get the function.

    Loading does not count against the time limit of `seconds`. The pool must be built and used on
    one running event loop.
    """

    def __init__(self, load: Load, size: int, seconds: float) -> None:
        self._size = size
        self._has_changed = asyncio.Event()
        self._start_worker = partial(_Worker, load, seconds, self._has_changed.set)
        self._workers = [self._start_worker() for _ in range(size)]
        self._queue = asyncio.Lock()  # Its waiters go first come, first served.
        self._numbers = count(1)
        self._is_closed = False
        self.is_async = False

    async def wait_until_loaded(self) -> Any:
        """Return the function's description, or raise the first worker's UserError or WorkerDied.

        Await this before the first call.
        """
        first = self._workers[0]
        while not first.loaded:
            if first.failure:
                raise first.failure
            await self._next_change()
        self.is_async = first.loaded.is_async
        return first.loaded.description

    async def call(self, *args: Any) -> Any:
        """Return what the function gives for `args`.

        This raises TimeoutError if the call takes too long, WorkerDied if it ends its worker, and
        UserError if the function no longer loads. The worker is then replaced.
        """
        number = next(self._numbers)
        call = _Call(number, pickle.dumps((number, args)), math.inf if self.is_async else 1)
        while True:
            async with self._queue:
                while (worker := self._worker_for(call)) is None:
                    await self._next_change()
                worker.start(call)
            try:
                return await call.result
            except _Interrupted:
                continue

    def close(self) -> None:
        """Kill the workers and their programs, and wait until they are gone."""
        self._is_closed = True
        for worker in self._workers:
            worker.kill()
        for worker in self._workers:
            worker.join()

    async def _next_change(self) -> None:
        self._has_changed.clear()
        await self._has_changed.wait()

    def _worker_for(self, call: _Call) -> "_Worker | None":
        """Replace the workers that take no more calls, and return the best with room for `call`."""
        if self._is_closed:
            raise asyncio.CancelledError
        self._workers = [worker for worker in self._workers if not worker.failure]
        missing = self._size - sum(worker.takes_calls for worker in self._workers)
        self._workers += [self._start_worker() for _ in range(missing)]
        with_room = [worker for worker in self._workers if worker.has_room_for(call)]
        return min(with_room, key=lambda worker: (not worker.loaded, worker.size), default=None)


class _Worker:
    """This keeps track of the calls in one worker process, and calls `on_change` as they end.

    One thread sends and another receives, so that a frozen process never blocks the event loop.
    """

    def __init__(self, load: Load, seconds: float, on_change: Callable[[], None]) -> None:
        self.loaded: Loaded | None = None
        self.failure: Exception | None = None
        """Once the process and its programs are gone, this says why it ended."""
        self.takes_calls = True
        self._seconds = seconds
        self._on_change = on_change
        self._calls: dict[int, _Call] = {}
        self._most_sharing = math.inf
        self._busy_since = 0.0
        self._cause: Exception | None = None
        self._loop = asyncio.get_running_loop()
        self._process = WorkerProcess(partial(serve, load, seconds))
        self._outbox: SimpleQueue[bytes | None] = SimpleQueue()
        self._receiver = threading.Thread(target=self._receive_all, daemon=True)
        self._receiver.start()
        threading.Thread(target=self._send_all, daemon=True).start()

    @property
    def size(self) -> int:
        return len(self._calls)

    def has_room_for(self, call: _Call) -> bool:
        return self.takes_calls and self.size < min(call.most_sharing, self._most_sharing)

    def start(self, call: _Call) -> None:
        """Send the call to the process, and give it a new `result`."""
        if not self._calls:
            self._busy_since = time.monotonic()
        call.result = self._loop.create_future()
        self._calls[call.number] = call
        self._most_sharing = min(self._most_sharing, call.most_sharing)
        self._outbox.put(call.message)

    def kill(self) -> None:
        self.takes_calls = False
        self._process.kill()

    def join(self) -> None:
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
            self._loop.call_soon_threadsafe(self._on_end, death)

    def _on_message(self, message: Any) -> None:
        if isinstance(message, UserError):
            self._cause = message
        elif isinstance(message, Loaded):
            self.loaded = message
            self._busy_since = time.monotonic()
            self._kill_if_frozen()
        else:
            self._on_answer(*message)
        self._on_change()

    def _on_answer(self, number: int, result: Any) -> None:
        _settle(self._calls.pop(number), result)
        limits = (call.most_sharing for call in self._calls.values())
        self._most_sharing = min(limits, default=math.inf)
        if isinstance(result, TimeoutError):
            # The call may have left a thread or a program running, which only a kill will end.
            self.takes_calls = False
        if not (self.takes_calls or self._calls):
            self.kill()

    def _kill_if_frozen(self) -> None:
        """Kill the process if it has calls and no pulse for too long, or else look again later."""
        if self.failure:
            return
        last_pulse = max(self._busy_since, self._process.pulse.time)
        silence = time.monotonic() - last_pulse if self._calls else 0
        if silence < self._seconds:
            self._loop.call_later(self._seconds - silence, self._kill_if_frozen)
        else:
            self._cause = TimeoutError()
            self.kill()

    def _on_end(self, death: WorkerDied) -> None:
        self.takes_calls = False
        self.failure = self._cause or death
        calls = list(self._calls.values())
        suspect = self._process.pulse.call
        # The suspect goes last, so that the others need not wait for a worker to be empty.
        for call in sorted(calls, key=lambda call: call.number == suspect):
            if not self.loaded or (len(calls) == 1 and suspect in (0, call.number)):
                _settle(call, self.failure)
                continue
            if call.number == suspect:
                call.most_sharing = 1
            elif not suspect:
                call.most_sharing = len(calls) // 2
            _settle(call, _Interrupted())
        self._on_change()


def _settle(call: _Call, outcome: Any) -> None:
    if call.result.cancelled():
        return
    if isinstance(outcome, Exception):
        call.result.set_exception(outcome)
    else:
        call.result.set_result(outcome)
