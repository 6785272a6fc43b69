"""These helpers run `nemo-rl`, either inside pytest or as a real launch.

A command that has the override `IN_PROCESS` runs inside pytest, and takes about a second. Any other
starts a new interpreter, Ray and its actors, which takes half a minute. So a test that needs only
one worker and the transformers engine should use `IN_PROCESS`.
"""

import io
import os
import signal
import subprocess
import sys
from contextlib import chdir, contextmanager, redirect_stderr, redirect_stdout
from unittest.mock import patch

import pytest
import torch

from nemo_rl.cli import main

# This import sets the variables that keep Ray off the network. If it first happened inside
# `call_main`, they would be undone with the rest of the environment.
from nemo_rl.cluster.runtime import ray
from tests.functional import with_mismatch
from tests.functional.command import NEMO_RL, run

IN_PROCESS = "cluster.in_process=true"
TWO_WORKERS = "cluster.gpus_per_node=2"
# The next word lists the faults that strike the run.
WITH_FAULTS = (sys.executable, "-m", "tests.functional.with_faults")
_WITH_MISMATCH = (sys.executable, "-m", with_mismatch.__name__)
_STOPPED_BY_A_SIGNAL = (128 + signal.SIGINT, 128 + signal.SIGTERM)


def slow(*values, id=None):
    """Return a case of a parametrized test that runs only in the slow tier."""
    return pytest.param(*values, id=id, marks=pytest.mark.slow)


def in_process_and_on_ray(*layout):
    """Parametrize `layout`: one worker in this process, and in the slow tier these overrides."""
    cases = [pytest.param((IN_PROCESS,), id="in-process"), slow(layout, id="ray")]
    return pytest.mark.parametrize("layout", cases)


def cli(*words, cwd, status=0, mismatch=None, command=None, env=None):
    """Run `nemo-rl WORDS` in `cwd`, check its exit status, and return what it printed.

    `mismatch` names a fault of `with_mismatch` to plant in the generator. `command` holds the words
    that stand for `nemo-rl`, and always starts a new process.
    """
    if command:
        assert not mismatch, "a command of the caller's own cannot be given a mismatch"
        return run(*command, *words, cwd=cwd, status=status, env=env)
    if IN_PROCESS not in words:
        command = (*_WITH_MISMATCH, mismatch) if mismatch else NEMO_RL
        return run(*command, *words, cwd=cwd, status=status, env=env)
    with pytest.MonkeyPatch.context() as monkeypatch:
        if mismatch:
            with_mismatch.plant(mismatch, monkeypatch)
        return call_main(main, *words, cwd=cwd, status=status, env=env)


def grpo(config_file, *overrides, **options):
    return cli("grpo", "--config", config_file, *overrides, cwd=config_file.parent, **options)


def sft(config_file, *overrides, **options):
    return cli("sft", "--config", config_file, *overrides, cwd=config_file.parent, **options)


def dpo(config_file, *overrides, **options):
    return cli("dpo", "--config", config_file, *overrides, cwd=config_file.parent, **options)


def rm(config_file, *overrides, **options):
    return cli("rm", "--config", config_file, *overrides, cwd=config_file.parent, **options)


def distillation(config_file, *overrides, **options):
    words = "distillation", "--config", config_file, *overrides
    return cli(*words, cwd=config_file.parent, **options)


def ppo(config_file, *overrides, **options):
    return cli("ppo", "--config", config_file, *overrides, cwd=config_file.parent, **options)


def doctor(config_file, *overrides, **options):
    return cli("doctor", "--config", config_file, *overrides, cwd=config_file.parent, **options)


def call_main(entry_point, *words, cwd, status=0, env=None):
    """Do as `run` does, but call `entry_point` in this process, and then restore the process."""
    arguments = [*map(str, words)]
    out, err = io.StringIO(), io.StringIO()
    try:
        with (
            chdir(cwd),
            patch.dict(os.environ, env or {}),
            patch.object(ray, "init", lambda *_, **__: pytest.fail("Ray was started")),
            torch.random.fork_rng(devices=[]),
            one_thread(),
            redirect_stdout(out),
            redirect_stderr(err),
        ):
            returned = entry_point(arguments)
    except SystemExit as stop:
        returned = stop.code
    finally:
        print(out.getvalue(), err.getvalue())
    if returned != status and returned in _STOPPED_BY_A_SIGNAL:
        raise KeyboardInterrupt  # The run took a signal that was meant for pytest.
    assert returned == status
    return subprocess.CompletedProcess(arguments, returned, out.getvalue(), err.getvalue())


@contextmanager
def one_thread():
    """Limit torch to one thread. A tiny model gains nothing from more, and they spin when idle."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
