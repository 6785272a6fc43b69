"""Each episode of an agent has a process of its own, and leaves none behind."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from itertools import count

import psutil
import pytest

from nemo_rl.environments.agents.function import AgentCall
from nemo_rl.environments.agents.runner import AgentRunner
from nemo_rl.environments.spec import Target
from nemo_rl.environments.types import Problem, Score
from nemo_rl.errors import UserError
from tests.scoring import open_scorer, replies

URL = "http://127.0.0.1:1/v1"
AGENT = """
import asyncio, ctypes, os, pathlib, random, subprocess, sys, threading, time
import numpy.random

with open("imports", "a") as file:
    print(os.getpid(), file=file)
calls = []

def start_programs(file):
    child = subprocess.Popen(["sleep", "120"])
    # This one has its own session, no environment variables, and a parent that is gone.
    script = "/bin/sleep 120 >/dev/null & echo $!"
    daemon = subprocess.check_output(script, shell=True, start_new_session=True, env={})
    pathlib.Path("new" + file).write_text(f"{child.pid} {int(daemon)} {os.getpid()}")
    os.rename("new" + file, file)

def fail():
    raise ValueError("no way")

async def run(row, base_url, extra):
    calls.append(row)
    if "pids" in row:
        start_programs(row["pids"])
    result = eval(row["code"])
    return await result if asyncio.iscoroutine(result) else result
"""
OWNER = """
from nemo_rl.environments.agents.function import AgentCall
from nemo_rl.environments.agents.runner import AgentRunner
from nemo_rl.environments.spec import Target

runner = AgentRunner(Target("env.mine.agent", "agent.py:run", {"extra": 0}))
runner.wait_until_loaded()
row = {"pids": "pids", "code": "time.sleep(120)"}
runner.run(AgentCall("http://127.0.0.1:1/v1", "key", "policy", row))
"""
KEYS = map(str, count())


@contextmanager
def open_runner(folder, source, name="run", **kwargs):
    (folder / "agent.py").write_text(source)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("NO_PROXY", "example.test")
        patch.delenv("no_proxy", raising=False)
        with closing(AgentRunner(Target("env.mine.agent", f"agent.py:{name}", kwargs))) as runner:
            runner.wait_until_loaded()
            yield runner


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("agent")


@pytest.fixture(scope="module")
def runner(folder):
    with open_runner(folder, AGENT, extra=3) as opened:
        yield opened


def run(runner, code, key=None, **row):
    return runner.run(AgentCall(URL, key or next(KEYS), "policy", {"code": code} | row))


def running(file):
    """Wait until the agent has listed its processes in `file`, and return those that still run."""
    while not file.exists():
        time.sleep(0.01)
    processes = []
    for pid in map(int, file.read_text().split()):
        with suppress(psutil.NoSuchProcess):
            if (process := psutil.Process(pid)).status() != psutil.STATUS_ZOMBIE:
                processes.append(process)
    return processes


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("extra", Score(3.0)),
        ("asyncio.sleep(0, 0.5)", Score(0.5)),
        ("None", Score(0.0, unscored=True)),
        ("dict(reward=1, n=2, url=base_url)", Score(1.0, extras={"n": 2.0}, notes={"url": URL})),
        ("float('nan')", Score(0.0, "the agent returned nan, not a finite number")),
        ("'done'", Score(0.0, "the agent returned 'done', not a finite number")),
        ("{'a': 1}", Score(0.0, "the agent returned a map with no `reward`, only the keys ['a']")),
    ],
)
def test_the_result_is_read_like_a_reward_s(runner, code, expected):
    assert run(runner, code) == expected


def test_an_exception_fails_the_episode_with_a_traceback_of_the_agent_s_code(runner):
    score = run(runner, "fail()")
    assert score.error == "ValueError: no way"
    assert "in fail" in score.traceback and "nemo_rl" not in score.traceback
    assert run(runner, "sys.exit(3)").error == "SystemExit: 3"


def test_episodes_share_one_import_but_no_state_or_random_numbers(runner, folder):
    code = "dict(reward=len(calls), python=random.random(), numpy=numpy.random.rand())"
    first, second = run(runner, code), run(runner, code)
    assert first.reward == second.reward == 1
    assert all(first.extras[name] != second.extras[name] for name in ("python", "numpy"))
    assert len((folder / "imports").read_text().split()) == 1


def test_a_program_of_the_agent_s_is_told_where_the_policy_is(runner):
    script = "echo -n $OPENAI_BASE_URL $OPENAI_API_KEY $OPENAI_MODEL $no_proxy $NO_PROXY"
    code = f"dict(reward=0, said=subprocess.check_output(['bash', '-c', {script!r}], text=True))"
    exempt = "example.test,127.0.0.1"
    assert run(runner, code, key="mine").notes["said"] == f"{URL} mine policy {exempt} {exempt}"


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("threading.Thread(target=time.sleep, args=[120]).start() or 1", Score(1.0)),
        ("os._exit(0)", Score(0.0, "the agent's process ended with status 0")),
        ("os.system('kill -9 0')", Score(0.0, "the agent's process ended with status -9")),
    ],
)
def test_an_episode_that_returns_or_crashes_leaves_no_process(runner, folder, code, expected):
    pids = f"pids{next(KEYS)}"
    assert run(runner, code, pids=pids) == expected
    assert running(folder / pids) == []


def test_stopping_a_frozen_episode_kills_its_programs_and_spares_the_others(runner, folder):
    freezes = "ctypes.PyDLL(None).sleep(120)"  # This holds the GIL, as a huge calculation would.
    waits = "os.system('until [ -e go ]; do sleep 0.01; done') + 1"
    with ThreadPoolExecutor() as threads:
        frozen = threads.submit(run, runner, freezes, key="frozen", pids="frozen")
        healthy = threads.submit(run, runner, waits, pids="healthy")
        assert len(running(folder / "frozen")) == len(running(folder / "healthy")) == 3
        runner.stop("frozen")
        assert frozen.result().error == "the agent's process ended with status -9"
        assert running(folder / "frozen") == [] and len(running(folder / "healthy")) == 3
        (folder / "go").touch()
        assert healthy.result() == Score(1.0)


@pytest.mark.slow
def test_the_agent_is_loaded_again_if_its_parent_process_dies(tmp_path):
    with open_runner(tmp_path, AGENT, extra=3) as runner, ThreadPoolExecutor() as threads:
        episode = threads.submit(run, runner, "time.sleep(120)", pids="pids")
        assert running(tmp_path / "pids")
        parent = psutil.Process(int((tmp_path / "imports").read_text()))
        parent.kill()
        assert episode.result().error.startswith("the agent's process ")
        assert run(runner, "extra") == Score(3.0)
        assert running(tmp_path / "pids") == []


@pytest.mark.slow
def test_closing_the_runner_ends_its_episodes(tmp_path):
    with ThreadPoolExecutor() as threads, open_runner(tmp_path, AGENT, extra=3) as runner:
        episode = threads.submit(run, runner, "time.sleep(120)", pids="pids")
        assert running(tmp_path / "pids")
    assert episode.result().error and running(tmp_path / "pids") == []
    assert run(runner, "1") == Score(0.0, "the run has ended")


@pytest.mark.slow
def test_no_process_outlives_a_killed_run(tmp_path):
    (tmp_path / "agent.py").write_text(AGENT)
    with subprocess.Popen([sys.executable, "-c", OWNER], cwd=tmp_path) as owner:
        assert len(running(tmp_path / "pids")) == 3
        everything = psutil.Process(owner.pid).children(recursive=True)
        os.kill(owner.pid, signal.SIGKILL)
    (tmp_path / "all").write_text(" ".join(str(process.pid) for process in everything))
    while running(tmp_path / "all"):  # pytest's time limit fails this if one stays.
        time.sleep(0.05)
    assert running(tmp_path / "pids") == []


@pytest.mark.slow
def test_a_plain_function_may_run_its_own_event_loop(tmp_path):
    source = "import asyncio\ndef run(model): return asyncio.run(asyncio.sleep(0, len(model)))"
    with open_runner(tmp_path, source) as runner:
        assert run(runner, "") == Score(len("policy"))


@pytest.mark.slow
def test_a_class_is_built_once_with_the_kwargs(tmp_path):
    source = (
        "import os\n"
        "class Agent:\n"
        "    def __init__(self, extra): self.extra, self.pid = extra, os.getpid()\n"
        "    async def __call__(self, **given):\n"
        "        return dict(reward=self.extra, pid=self.pid, given=sorted(given))"
    )
    with open_runner(tmp_path, source, "Agent", extra=4) as runner:
        first, second = run(runner, ""), run(runner, "")
    assert first == second and first.reward == 4
    assert first.notes["given"] == "['api_key', 'base_url', 'model', 'row']"


@pytest.mark.slow
def test_a_thread_that_the_import_starts_is_warned_of(tmp_path, capfd):
    source = (
        "import threading, time\n"
        "threading.Thread(target=time.sleep, args=[120], name='uploader').start()\n"
        "def run(): return 1"
    )
    with open_runner(tmp_path, source) as runner:
        assert run(runner, "") == Score(1.0)
    assert "started the threads uploader" in capfd.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "kwargs", "message"),
    [
        ("import missing_module", {}, "env.mine.agent=agent.py:run does not give .*missing_module"),
        ("import os; os._exit(7)", {}, "loading agent.py:run ended its process with status 7"),
        ("run = 3", {}, "this int cannot be called"),
        ("def run(client): pass", {}, "nothing supplies its argument `client`. An agent can ask"),
        ("def run(row): pass", {"depth": 1}, "unexpected keyword argument 'depth'"),
        ("def run(model): pass", {"model": "x"}, "kwargs cannot set model"),
    ],
)
def test_an_agent_that_could_not_be_called_is_refused_as_it_loads(
    tmp_path, source, kwargs, message
):
    with pytest.raises(UserError, match=message), open_runner(tmp_path, source, **kwargs):
        pass


@pytest.mark.slow
def test_beside_rewards_the_agent_s_result_is_a_term_that_may_not_apply(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "agent.py").write_text("def run(row, bonus): return row['result'] and bonus")
    rewards = [{"path": "first_integer", "weight": 0.5}]
    with open_scorer("mine", agent="agent.py:run", kwargs={"bonus": 2}, rewards=rewards) as scorer:
        calls = [AgentCall(URL, "key", "policy", {"result": result}) for result in (True, None)]
        earned = [scorer.run_agent(call) for call in calls]
        paid, unpaid = scorer.score(Problem("", "7"), replies(["7", "7"]), earned)
    assert (paid.reward, paid.terms["environment"]) == (2.5, 2)
    assert (unpaid.reward, unpaid.terms["environment"], unpaid.unscored) == (0.5, None, False)
