"""A worker pool runs calls to one function in processes that can be killed.

No call can cost another its result. That takes care if the function is an `async def`, since many
calls then share a worker. If such a worker dies or freezes, the calls that it held are made again:
the one whose code was running gets a worker to itself, and the rest go on together. If it is not
known which was running, they are made in smaller and smaller groups. So a call is blamed for a
death only if it was alone in its worker.
"""

import asyncio
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any

from nemo_rl.environments.serving import Load
from nemo_rl.environments.worker import Worker, WorkerEnded, settle


@dataclass
class _Call:
    number: int
    args: tuple[Any, ...]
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
        loaded = await self._workers[0].wait_until_loaded()
        self.is_async = loaded.is_async
        return loaded.description

    async def call(self, *args: Any) -> Any:
        """Return what the function gives for `args`.

        This raises TimeoutError if the call takes too long, WorkerDied if it ends its worker, and
        UserError if the function no longer loads. The worker is then replaced.
        """
        call = _Call(next(self._numbers), args, math.inf if self.is_async else 1)
        while True:
            async with self._queue:
                while (worker := self._worker_for(call)) is None:
                    await self._next_change()
                worker.start(call)
            try:
                return await call.result
            except WorkerEnded:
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
        missing = self._size - sum(worker.is_sound for worker in self._workers)
        self._workers += [self._start_worker() for _ in range(missing)]
        with_room = [worker for worker in self._workers if worker.has_room_for(call)]
        return min(with_room, key=lambda worker: (not worker.loaded, worker.size), default=None)


class _Worker(Worker):
    """This is a worker whose calls can be made again in another, if it ends."""

    def __init__(self, load: Load, seconds: float, on_change: Callable[[], None]) -> None:
        super().__init__(load, seconds, on_change)
        self._calls: dict[int, _Call] = {}
        self._most_sharing = math.inf

    @property
    def size(self) -> int:
        return len(self._calls)

    def has_room_for(self, call: _Call) -> bool:
        return self.is_sound and self.size < min(call.most_sharing, self._most_sharing)

    def start(self, call: _Call) -> None:
        """Send the call to the process, and give it a new `result`."""
        call.result = self.send(call.number, call.args)
        self._calls[call.number] = call
        self._most_sharing = min(self._most_sharing, call.most_sharing)

    def _on_answer(self, number: int, result: Any) -> None:
        super()._on_answer(number, result)
        del self._calls[number]
        limits = (call.most_sharing for call in self._calls.values())
        self._most_sharing = min(limits, default=math.inf)
        if not (self.is_sound or self._calls):
            self.kill()

    def _settle_unanswered(self) -> None:
        calls = list(self._calls.values())
        suspect = self.suspect
        # The suspect goes last, so that the others need not wait for a worker to be empty.
        for call in sorted(calls, key=lambda call: call.number == suspect):
            if not self.loaded or (len(calls) == 1 and suspect in (0, call.number)):
                settle(call.result, self.failure)
                continue
            if call.number == suspect:
                call.most_sharing = 1
            elif not suspect:
                call.most_sharing = len(calls) // 2
            settle(call.result, WorkerEnded())
