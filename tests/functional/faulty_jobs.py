"""This helper launches a run with planted faults, and checks that it leaves no process behind."""

import signal
import time
from contextlib import suppress

import psutil

from tests.functional.command import NEMO_RL, run
from tests.functional.launching import WITH_FAULTS
from tests.functional.outputs import untimed_lines


class Job:
    """A job launches one command in its folder, as often as it is called."""

    def __init__(self, algorithm, config_file, *overrides):
        self.algorithm = algorithm
        self.folder = config_file.parent
        self.arguments = (algorithm, "--config", config_file, *overrides)
        self._excused = set()

    def __call__(self, faults, *overrides, status=0, env=None):
        """Launch the command with `faults` planted, and check that it leaves no process."""
        command = (*WITH_FAULTS, faults) if faults else NEMO_RL
        done = run(*command, *self.arguments, *overrides, cwd=self.folder, status=status, env=env)
        if status == -signal.SIGKILL:  # Ray's two agents keep trying to reach the dead cluster.
            agents = {process for process, name in self._processes() if name.endswith("Agent")}
            self._excused |= agents
        self.assert_no_process_is_left()
        return done

    def assert_no_process_is_left(self):
        deadline = time.monotonic() + 30
        while left := list(self._processes()):
            assert time.monotonic() < deadline, left
            time.sleep(0.2)

    def _processes(self):
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.cwd() == str(self.folder) and process not in self._excused:
                    yield process, process.name()

    @property
    def saved(self):
        return sorted(path.name for path in self.folder.glob("results/*step*"))

    def lines(self, experiment):
        return untimed_lines(self.folder, experiment)

    def checkpoint(self, step):
        return self.folder / f"results/step_{step}"
