"""Rollouts run as coroutines, on an asyncio loop that has a thread of its own.

In asynchronous training, they can therefore go on while the main thread trains, logs or saves.
"""

import asyncio
import threading
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any, TypeVar

from nemo_rl.cluster.actors import coroutine_result

R = TypeVar("R")


class BackgroundLoop:
    """This is the main thread's handle on the loop. Coroutines themselves use plain asyncio."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop

    def start(self, coroutine: Coroutine[Any, Any, R]) -> Future[R]:
        """Start `coroutine` on the loop, and return at once."""
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def call(self, function: Callable[..., R], *args: Any) -> R:
        """Run a plain function on the loop's thread, wait for it, and return its result.

        On that thread, it can safely use the objects that the coroutines use.
        """

        async def called() -> R:
            return function(*args)

        return coroutine_result(self.start(called()))


@contextmanager
def background_loop() -> Iterator[BackgroundLoop]:
    """Run an event loop on its own thread. Leaving the `with` cancels any coroutines left on it."""
    loop = asyncio.new_event_loop()

    def run() -> None:
        with asyncio.Runner(loop_factory=lambda: loop):
            loop.run_forever()

    thread = threading.Thread(target=run, name="rollouts", daemon=True)
    thread.start()
    try:
        yield BackgroundLoop(loop)
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
