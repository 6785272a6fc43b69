"""A `Watch` runs a command where there is no network but a stand-in hub, and sees where it goes."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.functional import behind_a_hub

_UNSHARE = ("unshare", "--net", *(() if os.geteuid() == 0 else ("--map-root-user",)))
# strace 6.1 stops a thread at every system call, until the thread makes one that is traced. Each
# new thread calls set_robust_list, so tracing that one too makes a run much faster.
_CALLS = "trace=connect,sendto,sendmsg,sendmmsg,set_robust_list"
_STRACE = ("strace", "-fqq", "--seccomp-bpf", "-s0", "-e", _CALLS)
_LOOPBACK = ("127.0.0.1", "::1")
_DNS = 53


def can_watch():
    has_tools = shutil.which("strace") and shutil.which("unshare")
    return bool(has_tools) and subprocess.run([*_UNSHARE, "true"]).returncode == 0


def require_a_watch():
    if not can_watch():
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up("needs strace and network namespaces")


class Watch:
    """Put `words` in front of a command. strace then records every process's attempts."""

    def __init__(self, folder, model_folder):
        self._trace = folder / "trace"
        hub = (sys.executable, "-m", behind_a_hub.__name__, model_folder)
        self.words = (*_UNSHARE, *hub, *_STRACE, "-o", self._trace)

    def destinations(self):
        found = re.findall(r'sin6?_port=htons\((\d+)\)[^"]*"([^"]+)"', self._trace.read_text())
        return {(address.removeprefix("::ffff:"), int(port)) for port, address in found}

    def outside(self):
        """Return the destinations that are not on this machine, and any name server."""
        destinations = self.destinations()
        return {
            (host, port) for host, port in destinations if host not in _LOOPBACK or port == _DNS
        }
