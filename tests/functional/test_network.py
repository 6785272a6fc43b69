"""A local run contacts the model hub and nothing else. strace sees every process's attempts."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.functional import behind_a_hub
from tests.functional.command import NEMO_RL, run
from tests.functional.launching import IN_PROCESS, grpo, slow
from tests.functional.wandb_log import QUIET_WANDB

_UNSHARE = ("unshare", "--net", *(() if os.geteuid() == 0 else ("--map-root-user",)))
_DNS = 53


@pytest.fixture
def watched(tmp_path, model_folder):
    """Return the words that put a command under watch, and a function that lists where it went."""
    tools = shutil.which("strace") and shutil.which("unshare")
    if not tools or subprocess.run([*_UNSHARE, "true"]).returncode:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(
            "needs strace and network namespaces"
        )
    trace, calls = tmp_path / "trace", "trace=connect,sendto,sendmsg,sendmmsg"
    hub = (sys.executable, "-m", behind_a_hub.__name__, model_folder)

    def destinations():
        found = re.findall(r'sin6?_port=htons\((\d+)\)[^"]*"([^"]+)"', trace.read_text())
        return {(address.removeprefix("::ffff:"), int(port)) for port, address in found}

    return (
        *_UNSHARE,
        *hub,
        "strace",
        "-fqq",
        "--seccomp-bpf",
        "-s0",
        "-e",
        calls,
        "-o",
        trace,
    ), destinations


def outside(destinations):
    loopback = ("127.0.0.1", "::1")
    return {(host, port) for host, port in destinations if host not in loopback or port == _DNS}


@pytest.mark.parametrize(
    "setting",
    [
        pytest.param("policy.generation.backend=vllm", id="vllm"),
        pytest.param(IN_PROCESS, id="in-process"),
        slow("policy.generation.backend=transformers", id="transformers"),
    ],
)
def test_a_run_contacts_only_the_hub(watched, config_file, setting):
    watch, destinations = watched
    grpo(
        config_file,
        "policy.model_name=tiny/model",
        setting,
        "logger={wandb_enabled: true, tensorboard_enabled: true}",
        QUIET_WANDB,
        command=(*watch, *NEMO_RL),
    )
    assert ("127.0.0.1", behind_a_hub.PORT) in destinations()
    assert outside(destinations()) == set()


def test_the_watch_sees_an_attempt_to_go_elsewhere(watched, tmp_path):
    watch, destinations = watched
    dial = "import socket; socket.socket().connect_ex(('127.0.0.2', 80))"
    run(*watch, sys.executable, "-c", dial, cwd=tmp_path)
    assert outside(destinations()) == {("127.0.0.2", 80)}
