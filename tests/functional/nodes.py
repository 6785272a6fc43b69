"""This module holds a Ray cluster of several nodes, in a network namespace with only loopback.

Each node has an address and an interface of its own. The head offers no CPU, as on Kubernetes.
Run as a program, this holds the cluster, and adds a node for each line that it reads.
"""

import fcntl
import importlib
import json
import os
import socket
import struct
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import pytest

from tests.functional.command import ROOT

_AS_ROOT = os.geteuid() == 0
_UNSHARE = ("unshare", "--net", "--mount", *(() if _AS_ROOT else ("--map-root-user",)))
_NSENTER = ("nsenter", "--net", "--mount", *(() if _AS_ROOT else ("-U", "--preserve-credentials")))
_SET_FLAGS, _SET_ADDRESS, _UP = 0x8914, 0x8916, 1


class Nodes:
    """This is a test's handle on the process that holds the cluster."""

    def __init__(self, holder):
        self._holder = holder
        self.address = self.add(num_cpus=0)

    def add(self, **options):
        """Start a node with these arguments of Ray's `add_node`, and return the head's address."""
        print(json.dumps(options), file=self._holder.stdin, flush=True)
        return json.loads(self._holder.stdout.readline())

    def inside(self, folder):
        """Return the words that run a command on the head, in `folder`, with RAY_ADDRESS set."""
        variables = (f"RAY_ADDRESS={self.address}", f"PYTHONPATH={ROOT}")
        return (*_NSENTER, f"--target={self._holder.pid}", "env", f"--chdir={folder}", *variables)


@contextmanager
def ray_nodes(*workers):
    if subprocess.run([*_UNSHARE, "true"]).returncode:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs network namespaces")
    command, pipe = (*_UNSHARE, sys.executable, "-m", __name__), subprocess.PIPE
    with (
        tempfile.TemporaryDirectory() as scratch,  # pytest's paths are too long for Ray's sockets.
        subprocess.Popen(
            command,
            cwd=scratch,
            env=os.environ | {"PYTHONPATH": str(ROOT), "RAY_TMPDIR": scratch},
            stdin=pipe,
            stdout=pipe,
            text=True,
        ) as holder,
    ):
        nodes = Nodes(holder)
        for options in workers:
            nodes.add(**options)
        yield nodes


def _set(request, layout, *values):
    with socket.socket() as control:
        fcntl.ioctl(control, request, struct.pack(layout, *values))


def _new_address(number):
    address = f"127.0.0.{number}"
    name = f"lo:{number}".encode()
    _set(_SET_ADDRESS, "16sH2x4s16x", name, socket.AF_INET, socket.inet_aton(address))
    return address


def _hold_cluster():
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    _set(_SET_FLAGS, "16sH22x", b"lo", _UP)
    # torch's TCP store looks up the names of its peers, and no name server may be asked.
    Path("nsswitch.conf").write_text("hosts: files\n")
    subprocess.run(["mount", "--bind", "nsswitch.conf", "/etc/nsswitch.conf"], check=True)

    from nemo_rl.cluster.runtime import ray

    cluster = importlib.import_module("ray.cluster_utils").Cluster()
    with patch.object(ray._private.node.Node, "start_api_server"):
        for number, line in enumerate(sys.stdin, start=10):
            own = {"node_ip_address": _new_address(number), "include_dashboard": False}
            cluster.add_node(**own, **json.loads(line))
            print(json.dumps(cluster.address), file=answers, flush=True)
    cluster.shutdown()


if __name__ == "__main__":
    _hold_cluster()
