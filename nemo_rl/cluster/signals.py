"""This module lets the controller decide how a run stops on SIGINT, SIGTERM or SIGUSR1.

If the controller starts a local Ray, those processes block these signals, and the controller ends
them. The processes of a cluster at RAY_ADDRESS get no such protection.
"""

import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing import resource_tracker
from typing import Any, Self
from unittest.mock import patch

import psutil  # type: ignore[import-untyped]

from nemo_rl.cluster.runtime import ray

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
# A launcher such as uv passes on a signal that we were sent as well, so two signals within this
# time count as one.
_DUPLICATE_SECONDS = 1
_DYING_SECONDS = 30


class StopRequest:
    """This records a signal, so that the run can finish its step and save before it stops.

    The signal instead raises `KeyboardInterrupt` at once if `can_wait` is false, as it is before
    the first step, or if it is a second signal. Two signals within `_DUPLICATE_SECONDS` count as
    one.

    SIGUSR1 is a scheduler's warning, and never interrupts. A run that gets it while starting still
    takes a step, so that a job which is requeued after each warning makes progress.
    """

    def __init__(self) -> None:
        self.signal: signal.Signals | None = None
        self.can_wait = False
        self._received_at = 0.0

    @contextmanager
    def listening(self) -> Iterator[Self]:
        with ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                for number in _SIGNALS:
                    stack.callback(signal.signal, number, signal.signal(number, self._receive))
            stack.enter_context(_ray_kept_from_signals())
            try:
                yield self
            except KeyboardInterrupt:
                if self.signal != signal.SIGTERM:
                    raise
                print("Terminated.", file=sys.stderr)
                sys.exit(128 + self.signal)

    def forget_ctrl_c(self) -> None:
        """Let a script or a notebook that has been interrupted take more steps."""
        if self.signal == signal.SIGINT:
            self.signal = None

    def _receive(self, number: int, _: object) -> None:
        repeated = self.signal is not None
        interrupts = number != signal.SIGUSR1
        now = time.monotonic()
        if repeated and (not interrupts or now - self._received_at < _DUPLICATE_SECONDS):
            return
        self.signal = signal.Signals(number)
        self._received_at = now
        if interrupts and (repeated or not self.can_wait):
            raise KeyboardInterrupt
        notice = f"{self.signal.name}: stopping after this step. Another signal stops at once.\n"
        with suppress(OSError):
            os.write(2, notice.encode())  # print may be what the signal interrupted.


def keep_signals_blocked() -> None:
    """Start multiprocessing's resource tracker in an actor, without unblocking its signals.

    Python 3.12.1 unblocks SIGINT and SIGTERM when it starts the tracker by itself.
    """
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [])
    resource_tracker.ensure_running()
    signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextmanager
def _ray_kept_from_signals() -> Iterator[None]:
    """Make a local Ray start its processes, and so its actors, with the stop signals blocked.

    Slurm and `timeout` signal every process, and Ray 2.61's processes would exit in the middle of a
    step. Inside the `with`, Ray also installs no SIGTERM handler, and its shutdown kills its
    processes and their descendants outright.
    """
    services, node = ray._private.services, ray._private.node.Node
    start, kill = services.start_ray_process, node.kill_all_processes

    def start_blocked(*args: Any, **kwargs: Any) -> Any:
        before = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
        try:
            return start(*args, **kwargs)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)

    def kill_with_descendants(self: Any, **options: Any) -> None:
        roots = {entry.process.pid for kind in self.all_processes.values() for entry in kind}
        children = [child for child in psutil.Process().children() if child.pid in roots]
        descendants = [process for child in children for process in child.children(recursive=True)]
        kill(self, **options | {"allow_graceful": False})
        _kill(descendants)

    with (
        patch.object(ray._private.utils, "set_sigterm_handler"),
        # Ray's crash reporter handles SIGTERM too, and ends the process by an alarm.
        patch.object(ray._private.ray_constants, "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True),
        patch.object(services, "start_ray_process", start_blocked),
        patch.object(node, "kill_all_processes", kill_with_descendants),
    ):
        yield


def _kill(processes: list[psutil.Process]) -> None:
    """Kill `processes`, and wait up to `_DYING_SECONDS` for them to end. Init reaps them."""
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    deadline = time.monotonic() + _DYING_SECONDS
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.01)
