"""This module is the scorer's side of an agent: it starts episodes, and kills them on request."""

import os
import signal
import threading
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection, Pipe

from nemo_rl.environments.agents.forking import serve
from nemo_rl.environments.agents.function import AgentCall
from nemo_rl.environments.keeper import WorkerDied, WorkerProcess
from nemo_rl.environments.spec import Target
from nemo_rl.environments.types import Score
from nemo_rl.errors import UserError
from nemo_rl.files import allow_many_open_files


@dataclass
class _Episode:
    """This is a handle on the process of one episode, and on its keeper."""

    calls: Connection
    lifeline: Connection
    pid: int | None = None

    def run(self, call: AgentCall) -> Score | None:
        """Return the score once the process and its programs are gone, or None if none started."""
        score, status = None, None
        with suppress(EOFError, OSError):
            self.pid = self.calls.recv()
            self.calls.send(call)
            score = self.calls.recv()
        try:
            status = self.lifeline.recv()
        except (EOFError, OSError):
            self._kill_without_the_keeper()
        if self.pid is None:
            return None
        ending = "was killed" if status is None else f"ended with status {status}"
        return score or Score(0.0, f"the agent's process {ending}")

    def kill(self) -> None:
        try:
            self.lifeline.send(None)
        except OSError:
            self._kill_without_the_keeper()

    def _kill_without_the_keeper(self) -> None:
        if self.pid:
            with suppress(OSError):
                os.killpg(self.pid, signal.SIGKILL)


class AgentRunner:
    """The runner starts to load an agent at once. Any thread may call it."""

    def __init__(self, target: Target) -> None:
        allow_many_open_files()
        self._target = target
        self._parent = WorkerProcess(partial(serve, target))
        self._parent_lock = threading.Lock()
        self._episodes: dict[str, _Episode] = {}
        """These are the running episodes, by their keys."""
        self._episodes_lock = threading.Lock()
        self._is_closed = False

    def wait_until_loaded(self) -> None:
        """Raise UserError if the agent cannot be loaded or called. Call this before `run`."""
        try:
            error = self._parent.receive()
        except WorkerDied as status:
            error = UserError(f"loading {self._target.path} ended its process with status {status}")
        if error:
            self._end_parent()
            raise error

    def run(self, call: AgentCall) -> Score:
        """Run one episode, with no time limit, and return when it has left no process."""
        try:
            # The first attempt may reach a parent that is just dying.
            score = self._attempt(call) or self._attempt(call)
        except UserError as error:
            return Score(0.0, str(error))
        return score or Score(0.0, "no process could be forked for the agent")

    def stop(self, api_key: str) -> None:
        """Start to kill the episode that has this key, if it is running."""
        with self._episodes_lock:
            if episode := self._episodes.get(api_key):
                episode.kill()

    def close(self) -> None:
        """Kill every episode and its programs, and wait until they are gone."""
        self._is_closed = True
        self._parent.kill()  # A thread that holds the lock may be waiting for the parent.
        with self._parent_lock:
            self._end_parent()

    def _attempt(self, call: AgentCall) -> Score | None:
        calls, their_calls = Pipe()
        lifeline, their_lifeline = Pipe()
        with calls, lifeline:
            with their_calls, their_lifeline:
                self._fork(their_calls, their_lifeline)
            episode = self._episodes[call.api_key] = _Episode(calls, lifeline)
            try:
                return episode.run(call)
            finally:
                with self._episodes_lock:
                    del self._episodes[call.api_key]

    def _fork(self, *connections: Connection) -> None:
        """Have the parent fork an episode. If it has died, load the agent again in a new one."""
        with self._parent_lock:
            while not self._parent.send_connections(connections):
                self._end_parent()
                if self._is_closed:
                    raise UserError("the run has ended")
                self._parent = WorkerProcess(partial(serve, self._target))
                self.wait_until_loaded()

    def _end_parent(self) -> None:
        self._parent.kill()
        with suppress(WorkerDied):
            while True:
                self._parent.receive()
