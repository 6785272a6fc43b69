"""This module runs a real Slurm cluster of two nodes, in a network namespace with only loopback.

Each node has 8 GPUs, which exist only in Slurm's books.
"""

import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

_PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin"])
_PROGRAMS = ("slurmctld", "slurmd", "sbatch", "munged", "ip")
_NAMESPACES = ("--net", "--mount", "--pid", "--ipc")
_VARIABLES = {
    "PATH": _PATH,
    "SLURM_CONF": "/run/slurm/slurm.conf",
    "HOME": "/run/home",
    "TMPDIR": "/run/local",
}
_PATIENCE_SECONDS = 400


class Slurm:
    """This is a test's handle on the cluster, and runs commands as a user on its login node."""

    def __init__(self, first_process):
        self._first_process = first_process

    def __call__(self, *words, cwd="/"):
        inside = ("nsenter", *_NAMESPACES, f"--target={self._first_process.pid}")
        command = [*inside, "env", f"--chdir={cwd}", *map(str, words)]
        return subprocess.check_output(command, env=_VARIABLES, text=True).strip()

    def job(self, number):
        """Return the fields that `scontrol` shows for a job."""
        return dict(re.findall(r"(\w+)=(\S*)", self("scontrol", "show", "job", number)))

    def programs(self):
        """Return the names of the cluster's processes."""
        names = set()
        for process in self._first_process.children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                names.add(process.name())
        return names

    def attempts_to_leave(self):
        """Count the connections and packets so far that were for an address outside the cluster."""
        text = Path(f"/proc/{self._first_process.pid}/net/snmp").read_text()
        names, values = (line.split() for line in text.splitlines()[:2])
        return int(values[names.index("OutNoRoutes")])


def wait_until(condition):
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline, f"this took more than {_PATIENCE_SECONDS} s"
        time.sleep(0.5)


@contextmanager
def slurm_cluster(log_folder):
    if missing := [name for name in _PROGRAMS if not shutil.which(name, path=_PATH)]:
        pytest.skip(f"needs Slurm, and {', '.join(missing)} cannot be found; see CONTRIBUTING.md")
    unshare = ("unshare", *_NAMESPACES, "--fork", "--kill-child", "--mount-proc")
    if os.geteuid() or subprocess.run([*unshare, "true"]).returncode:
        pytest.skip("needs root, with permission to create namespaces, to run Slurm's daemons")
    command, pipe = (*unshare, Path(__file__).with_name("slurm_cluster.sh")), subprocess.PIPE
    with subprocess.Popen(
        command, cwd=log_folder, env=_VARIABLES, stdin=pipe, stdout=pipe, text=True
    ) as holder:
        assert holder.stdout.readline() == "started\n"
        slurm = Slurm(*psutil.Process(holder.pid).children())
        wait_until(lambda: slurm("sinfo", "--noheader", "--format=%D %T") == "2 idle")
        yield slurm
