"""This module runs worker processes that can be killed, with every program that they started.

A worker here is a process that runs a reward, and not a policy worker. Each is the child of a
keeper process, which runs none of the user's code. On Linux the keeper is a subreaper, so it adopts
the worker's orphans. It kills all its descendants when the worker ends, when the pool tells it to,
or when the process that owns the pool dies. Killing only the worker would leave its programs
running.
"""

import atexit
import ctypes
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any, Generic, NoReturn, TypeVar

import psutil  # type: ignore[import-untyped]

from nemo_rl.errors import UserError

R = TypeVar("R")

_PR_SET_CHILD_SUBREAPER = 36  # From linux/prctl.h.


class WorkerDied(Exception):
    """A worker ended while it was loading or running a call. The message is its exit status."""


class WorkerPool(Generic[R]):
    """The pool runs calls to one function in `size` worker processes.

    Each worker calls `load` once to get the function. A call raises TimeoutError after `seconds`,
    or WorkerDied if its worker ends, and the worker is then replaced. Loading does not count
    against the time limit, and may raise UserError.
    """

    def __init__(self, load: Callable[[], Callable[..., R]], size: int, seconds: float) -> None:
        self._load = pickle.dumps(load)
        self._seconds = seconds
        self._threads = ThreadPoolExecutor(size)
        self._lock = threading.Lock()
        self._is_closed = False
        self._workers = [_Worker(self._load) for _ in range(size)]
        self._idle: SimpleQueue[int] = SimpleQueue()
        for slot in range(size):
            self._idle.put(slot)
        atexit.register(self.close)  # multiprocessing would wait for the keepers for ever.
        try:
            self._workers[0].wait_until_loaded()
        except BaseException:
            self.close()
            raise

    def submit(self, *args: Any) -> Future[R]:
        """Call the function with `args` in the next worker that is idle."""
        return self._threads.submit(self._call, args)

    def close(self) -> None:
        """Kill the workers and their programs, and cancel the calls that have not begun."""
        atexit.unregister(self.close)
        with self._lock:
            self._is_closed = True
            for worker in self._workers:
                worker.stop()
        self._threads.shutdown(cancel_futures=True)

    def _call(self, args: Iterable[Any]) -> R:
        slot = self._idle.get()
        try:
            if self._workers[slot].has_ended():  # A death while idle is not this call's fault.
                self._replace(slot)
            result: R = self._workers[slot].call(args, self._seconds)
            return result
        except (TimeoutError, WorkerDied, UserError):
            self._replace(slot)
            raise
        finally:
            self._idle.put(slot)

    def _replace(self, slot: int) -> None:
        with self._lock:
            if not self._is_closed:
                self._workers[slot].stop()
                self._workers[slot] = _Worker(self._load)


class _Worker:
    """This is the pool's handle on one keeper and its worker.

    One pipe carries calls to the worker and results back. A second pipe, the lifeline, goes to the
    keeper. When the pool writes to the lifeline or closes it, the keeper kills the worker. The
    keeper also sends the worker's exit status back through it.
    """

    def __init__(self, load: bytes) -> None:
        context = multiprocessing.get_context("spawn")
        self._calls, their_calls = context.Pipe()
        self._lifeline, their_lifeline = context.Pipe()
        self._keeper = context.Process(target=_run_keeper, args=(load, their_calls, their_lifeline))
        with their_calls, their_lifeline:
            self._keeper.start()
        self._is_loaded = False

    def wait_until_loaded(self) -> None:
        if not self._is_loaded:
            if refusal := self._receive():
                raise UserError(refusal)
            self._is_loaded = True

    def call(self, args: Iterable[Any], seconds: float) -> Any:
        self.wait_until_loaded()
        with suppress(OSError):  # If it has just died, `_receive` says so.
            self._calls.send(args)
        if not self._calls.poll(seconds):
            raise TimeoutError
        return self._receive()

    def has_ended(self) -> bool:
        return self._lifeline.poll()

    def stop(self) -> None:
        """Kill the worker and every program that it started, and wait until they are gone."""
        with suppress(OSError):
            self._lifeline.send(None)
        self._keeper.join()
        if self._keeper.exitcode and self._keeper.pid:  # The keeper died before cleaning up.
            with suppress(OSError):
                os.killpg(self._keeper.pid, signal.SIGKILL)

    def _receive(self) -> Any:
        with suppress(EOFError, OSError):
            return self._calls.recv()
        try:
            status = self._lifeline.recv()
        except (EOFError, OSError):
            self._keeper.join()
            status = self._keeper.exitcode
        raise WorkerDied(status)


def _run_keeper(load: bytes, calls: Connection, lifeline: Connection) -> None:
    """Fork the worker, wait until it ends, and then kill whatever it left running."""
    # A signal to the whole job or to the owner's process group must not end the keeper early.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGTERM])
    os.setsid()
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    if not (worker := os.fork()):
        lifeline.close()
        _run_worker(load, calls)

    def kill_when_cut_off() -> None:
        lifeline.poll(None)  # The owner has asked, or has died.
        _kill_descendants()

    threading.Thread(target=kill_when_cut_off, daemon=True).start()
    while (ended := os.wait())[0] != worker:
        pass  # That was an adopted program.
    while _kill_descendants():  # A program may start another just before it is killed.
        time.sleep(0.01)
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    with suppress(OSError):
        lifeline.send(os.waitstatus_to_exitcode(ended[1]))
    os._exit(0)


def _kill_descendants() -> bool:
    """Send SIGKILL to every descendant, and return whether any was still running."""
    any_running = False
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            was_running = process.status() != psutil.STATUS_ZOMBIE
            process.kill()
            any_running |= was_running
    return any_running


def _run_worker(load: bytes, calls: Connection) -> NoReturn:
    """Load the function, and then answer calls until killed.

    The first message to the pool is None if loading worked, or else the text of its UserError.
    """
    try:
        _outlast_sigterm()
        function = pickle.loads(load)()
        calls.send(None)
        while True:
            result = function(*calls.recv())
            sys.stdout.flush()  # The worker ends by being killed, which would lose what it printed.
            calls.send(result)
    except UserError as error:
        calls.send(str(error))
    except (EOFError, ConnectionError):
        pass  # The owner has died.
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(1)


def _outlast_sigterm() -> None:
    """Make the worker survive SIGTERM, since a run that gets SIGTERM still finishes its step.

    This installs a handler that does nothing, and does not block or ignore the signal. Programs
    that a reward starts would inherit a blocked or ignored signal, and the reward could then not
    terminate them. They do not inherit a handler.
    """
    signal.signal(signal.SIGTERM, lambda *_: None)
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
