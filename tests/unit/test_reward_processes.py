"""A reward leaves behind neither running programs nor huge messages."""

import os
import signal
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from nemo_rl.environments.failures import excerpt
from nemo_rl.environments.types import Score
from nemo_rl.errors import UserError
from tests.scoring import open_scorer, score

STARTS_PROGRAMS = """
import ctypes, os, pathlib, subprocess

def reward(prompt, response, answer):
    if response == "pid":
        return os.getpid()
    child = subprocess.Popen(["sleep", "120"])
    # This one has its own session, no environment variables, and a parent that is gone.
    script = "/bin/sleep 120 >/dev/null & echo $!"
    daemon = subprocess.check_output(script, shell=True, start_new_session=True, env={})
    pids = f"{child.pid} {int(daemon)} {os.getpid()}"
    pathlib.Path(prompt).write_text(pids)
    print(pids, flush=True)
    if response == "crash":
        os.kill(os.getpid(), 9)
    if response == "freeze":
        ctypes.PyDLL(None).sleep(120)  # This holds the GIL, as a huge calculation would.
    return 1
"""
OWNER = """
import sys
from nemo_rl.config.env import EnvConfig
from nemo_rl.environments.scorer import Scorer
from nemo_rl.environments.spec import EnvironmentSpec
from nemo_rl.environments.types import Problem, Reply

scorer = Scorer(EnvironmentSpec.of("python", EnvConfig(python={"reward": "mine.py:reward"})), 1)
scorer.score(Problem("pids", ""), [Reply.of_text(sys.argv[1])])
"""
SAYS_TOO_MUCH = """
import sys
from nemo_rl.environments import End, Observation

HUGE = "x" * 20_000_000

def fail():
    raise ValueError(HUGE)

def reward(prompt, response, answer):
    return eval(response)

class Game:
    def __init__(self, prompt, answer):
        pass

    def step(self, reply):
        return eval(reply)
"""


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def scorer_of(folder, source, name="python", **settings):
    (folder / "mine.py").write_text(source)
    target = {"reward": "mine.py:reward"} if name == "python" else {"class_path": "mine.py:Game"}
    return open_scorer(name, **target, **settings)


def running(pids):
    processes = []
    for pid in map(int, pids.split()):
        with suppress(psutil.NoSuchProcess):
            processes.append(psutil.Process(pid))
    return processes


def test_programs_end_with_a_reward_that_times_out_or_crashes_and_with_the_scorer(tmp_path):
    pids = tmp_path / "pids"
    with scorer_of(tmp_path, STARTS_PROGRAMS, timeout_seconds=2) as scorer:
        assert score(scorer, "pids", ["freeze"], "") == [Score(0, "no result within 2 s")]
        assert running(pids.read_text()) == []
        crashed = Score(0, "the reward's process ended with status -9")
        assert score(scorer, "pids", ["crash"], "") == [crashed]
        assert running(pids.read_text()) == []
        assert score(scorer, "pids", ["return"], "") == [Score(1)]
        assert len(running(pids.read_text())) == 3  # A reward may keep a server for later calls.
    assert running(pids.read_text()) == []


@pytest.mark.parametrize("ending", [None, signal.SIGKILL], ids=["exit", "killed"])
def test_programs_end_with_the_process_that_owns_the_scorer(tmp_path, ending):
    (tmp_path / "mine.py").write_text(STARTS_PROGRAMS)
    command = [sys.executable, "-c", OWNER, "freeze" if ending else "return"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as owner:
        pids = owner.stdout.readline()
        if ending:
            os.killpg(owner.pid, ending)
    assert len(pids.split()) == 3
    assert psutil.wait_procs(running(pids), timeout=30)[1] == []


def test_a_worker_that_died_while_idle_costs_no_reply_its_reward(tmp_path):
    with scorer_of(tmp_path, STARTS_PROGRAMS) as scorer:
        worker = psutil.Process(int(score(scorer, "", ["pid"], "")[0].reward))
        worker.kill()
        (pool,) = scorer._pools.values()
        pool._workers[0].join()
        assert score(scorer, "pids", ["return"], "") == [Score(1)]


@pytest.mark.parametrize(
    ("name", "replies"),
    [
        ("python", ["HUGE", "[HUGE]", "HUGE.encode()", "fail()", "sys.exit(HUGE)"]),
        ("game", ["HUGE", "End(HUGE)", "Observation('', HUGE)", "Observation('', 0, HUGE)"]),
    ],
)
def test_a_huge_value_is_shortened_in_whatever_form_it_comes(tmp_path, name, replies):
    with scorer_of(tmp_path, SAYS_TOO_MUCH, name) as scorer:
        for failed in score(scorer, "", replies, ""):
            assert len(repr(failed._replace(traceback=None))) < 700 and "(20,000,0" in failed.error
            assert len(failed.traceback or "") < 1500


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("raise ValueError('no ' * 7_000_000)", "ValueError: no no"),
        ("import os; os._exit(3)", "ended its process with status 3"),
    ],
)
def test_a_reward_that_fails_as_it_loads_is_refused_briefly(tmp_path, source, cause):
    with pytest.raises(UserError, match=cause) as refusal:
        scorer_of(tmp_path, source)
    assert len(str(refusal.value)) < 700


def test_shortening_a_message_leaves_no_part_of_a_secret(monkeypatch):
    monkeypatch.setenv("JUDGE_PASSWORD", "correct horse battery staple")
    for padding in range(470, 500):
        for secret in ("correct horse battery staple", "https://me:correct-horse@judge/"):
            assert "corr" not in excerpt(f"{'x' * padding} {secret} {'y' * 600}")
