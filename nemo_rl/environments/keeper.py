"""This module runs a worker process that can be killed, with every program that it started.

A worker here is a process that runs a reward, and not a policy worker. Each is the child of a
keeper process, which runs none of the user's code. On Linux the keeper is a subreaper, so it adopts
the worker's orphans. It kills all its descendants when the worker ends, when the pool tells it to,
or when the process that owns the pool dies. Killing only the worker would leave its programs
running.
"""

import ctypes
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing import spawn
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle
from typing import Any, NoReturn

import psutil  # type: ignore[import-untyped]

_PR_SET_CHILD_SUBREAPER = 36  # From linux/prctl.h.
_KEEPER = "nemo_rl keeper"
_starting = threading.Lock()


class WorkerDied(Exception):
    """A worker ended while it was loading or running a call. The message is its exit status."""


class Pulse(ctypes.Structure):
    """A worker and its owner share this memory, which works even if the worker is frozen."""

    _fields_ = (("time", ctypes.c_double), ("call", ctypes.c_int64), ("overdue", ctypes.c_int64))
    time: float
    """This is the `time.monotonic` at which the worker last showed that it was not frozen."""
    call: int
    """This is the number of the call whose code is running, or 0 if that is not known."""
    overdue: int
    """The owner writes here the number of a call that it wants interrupted."""


class WorkerProcess:
    """This is a handle on one keeper and its worker, which runs `serve(connection, pulse)`.

    The connection carries calls to the worker and results back. A second pipe, the lifeline, goes
    to the keeper. When the handle writes to the lifeline or closes it, the keeper kills the worker.
    The keeper also sends the worker's exit status back through it.
    """

    def __init__(self, serve: Callable[[Connection, Pulse], None]) -> None:
        context = multiprocessing.get_context("spawn")
        self.pulse: Pulse = context.RawValue(Pulse)
        self._calls, their_calls = context.Pipe()
        self._lifeline, their_lifeline = context.Pipe()
        args = (pickle.dumps(serve), self.pulse, their_calls, their_lifeline)
        self._keeper = context.Process(target=_run_keeper, args=args, name=_KEEPER)
        with their_calls, their_lifeline, _without_main_module():
            self._keeper.start()

    def send(self, pickled: bytes) -> None:
        """Send a message, which blocks if the worker is frozen and the pipe is full."""
        with suppress(OSError):  # If it has just died, `receive` says so.
            self._calls.send_bytes(pickled)

    def send_connections(self, connections: Sequence[Connection]) -> bool:
        """Send copies for the worker's `receive_connection`. Return False if it has ended."""
        try:
            for connection in connections:
                send_handle(self._calls, connection.fileno(), self._keeper.pid or 0)
        except OSError:
            return False
        return True

    def receive(self) -> Any:
        """Wait for the worker's next message, or raise WorkerDied once its programs are gone."""
        with suppress(EOFError, OSError):
            return self._calls.recv()
        status = None
        with suppress(EOFError, OSError):
            status = self._lifeline.recv()
        self._keeper.join()
        if self._keeper.exitcode:  # The keeper died before cleaning up.
            self._kill_process_group()
        raise WorkerDied(self._keeper.exitcode if status is None else status)

    def kill(self) -> None:
        """Start to kill the worker and every program that it started."""
        try:
            self._lifeline.send(None)
        except OSError:
            if self._keeper.exitcode:
                self._kill_process_group()

    def _kill_process_group(self) -> None:
        assert self._keeper.pid
        with suppress(OSError):
            os.killpg(self._keeper.pid, signal.SIGKILL)


@contextmanager
def _without_main_module() -> Iterator[None]:
    """Keep a keeper that starts inside the `with` from running the user's script again.

    multiprocessing has a spawned process run its parent's main module, and has no switch for that.
    A script with no `if __name__ == "__main__"` would then open its run once more in each keeper.
    """

    def without_main(name: str) -> dict[str, Any]:
        data = prepare(name)
        if name == _KEEPER:
            data.pop("init_main_from_name", None)
            data.pop("init_main_from_path", None)
        return data

    with _starting:
        prepare = spawn.get_preparation_data
        spawn.get_preparation_data = without_main
        try:
            yield
        finally:
            spawn.get_preparation_data = prepare


def receive_connection(calls: Connection) -> Connection:
    """Wait for one connection from `send_connections`. No program that is started inherits it."""
    descriptor = recv_handle(calls)
    os.set_inheritable(descriptor, False)
    return Connection(descriptor)


def _run_keeper(serve: bytes, pulse: Pulse, calls: Connection, lifeline: Connection) -> None:
    keep(lambda: pickle.loads(serve)(calls, pulse), lifeline)


def keep(work: Callable[[], None], lifeline: Connection) -> NoReturn:
    """Become a keeper: fork a worker for `work`, wait until it ends, and kill whatever it left."""
    # A signal to the whole job or to the owner's process group must not end the keeper early.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGTERM])
    os.setsid()
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    if not (worker := os.fork()):
        lifeline.close()
        _run_worker(work)

    def kill_when_cut_off() -> None:
        lifeline.poll(None)  # The owner has asked, or has died.
        _kill_descendants()

    threading.Thread(target=kill_when_cut_off, daemon=True).start()
    while (ended := os.wait())[0] != worker:
        pass  # That was an adopted program.
    # A program may start another just before it is killed.
    while _reap_children() and _kill_descendants():
        time.sleep(0.01)
    _reap_children()
    with suppress(OSError):
        lifeline.send(os.waitstatus_to_exitcode(ended[1]))
    os._exit(0)


def _reap_children() -> bool:
    """Reap the children that have ended, and say whether any is left.

    This is far cheaper than a search for descendants, which reads every process of the machine.
    """
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True


def _kill_descendants() -> bool:
    """Send SIGKILL to every descendant, and return whether any was still running."""
    any_running = False
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            was_running = process.status() != psutil.STATUS_ZOMBIE
            process.kill()
            any_running |= was_running
    return any_running


def _run_worker(work: Callable[[], None]) -> NoReturn:
    try:
        _outlast_sigterm()
        work()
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
