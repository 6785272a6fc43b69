"""An instance of an environment class holds what it likes, and its faults cost only itself."""

import re
import time
from concurrent.futures import CancelledError, ThreadPoolExecutor

import psutil
import pytest

from nemo_rl.environments import End, Observation
from nemo_rl.environments.outcomes import score_of_outcome
from nemo_rl.environments.spec import Target
from nemo_rl.environments.turns import EnvironmentClass
from nemo_rl.environments.types import Problem, Score
from nemo_rl.errors import UserError
from tests.functional.command import ROOT
from tests.scoring import open_scorer, score

# Each reply is an expression, and its value is the observation.
CLASSES = """
import asyncio, ctypes, inspect, os, re, signal, sqlite3, subprocess, time
from pathlib import Path
from nemo_rl.environments import End, Observation

arrived = []

def note(name, text=""):
    with open(name, "a") as file:
        file.write(text)

def freeze():
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    ctypes.PyDLL(None).sleep(120)

def swallow():
    try:
        time.sleep(120)
    except BaseException:
        return End(1)

async def meet(number):
    arrived.append(None)
    while len(arrived) < number:
        await asyncio.sleep(0.01)

async def overlap():
    arrived.append(None)
    await asyncio.sleep(0.02)
    number = len(arrived)
    arrived.pop()
    return number

def answer_with(value):
    return value if isinstance(value, End) else Observation(str(value), 0.25)

class Plain:
    def __init__(self, prompt, answer):
        self.name = prompt
        self.db = sqlite3.connect(":memory:")
        self.db.execute("create table replies (text)")

    def reset(self):
        return Observation(str(1 / len(self.name)), 1)

    def run(self, reply):
        self.db.execute("insert into replies values (?)", [reply])
        return eval(reply)

    def count(self):
        return self.db.execute("select count(*) from replies").fetchone()[0]

    def step(self, reply):
        return answer_with(self.run(reply))

    def finish(self, reason):
        return {"max_turns": 10, "max_length": End(20)}[reason]

    def close(self):
        self.db.close()
        note("closed", f"[{self.name}]")
        assert self.name != "stuck", "it will not close"

class Mixed(Plain):
    async def step(self, reply):
        value = self.run(reply)
        return answer_with(await value if inspect.isawaitable(value) else value)

    async def close(self):
        await asyncio.sleep(0.01)
        super().close()

class Limited(Mixed):
    has_limited_sessions = True

    def reset(self):
        arrived.append(None)

    async def close(self):
        arrived.pop()
"""
START_A_PROGRAM = "subprocess.Popen(['sleep', '120'], start_new_session=True).pid"
both_kinds = pytest.mark.parametrize(
    "kind", ["Plain", pytest.param("Mixed", marks=pytest.mark.slow)]
)


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(CLASSES)


def scorer_of(kind, cores=1, **settings):
    return open_scorer("mine", cores, class_path=f"mine.py:{kind}", **settings)


def open_all(scorer, *names, alone=False):
    """Open a conversation for each name, which is also its prompt."""
    return [scorer.open(Problem(str(name), ""), name, alone) for name in names]


def said(scorer, conversation, reply):
    (observation,) = scorer.step(conversation, reply).observations
    return observation.text


def closed(folder):
    return (folder / "closed").read_text()


def wait_for(path):
    deadline = time.monotonic() + 60
    while not path.exists():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@both_kinds
def test_instances_share_the_processes_and_each_keeps_its_own_connection(tmp_path, kind):
    with scorer_of(kind, cores=2) as scorer:
        assert open_all(scorer, *range(6)) == [Score(1, None, (Observation("1.0", 1),))] * 6
        pids = [said(scorer, number, "os.getpid()") for number in range(6)]
        assert sorted(map(pids.count, set(pids))) == [3, 3]
        assert [said(scorer, 4, "self.count()") for _ in range(2)] == ["2", "3"]
        assert said(scorer, 2, "self.count()") == "2"
        assert [scorer.finish(0, "max_turns"), scorer.finish(1, "max_length")] == [
            Score(10),
            Score(20),
        ]
        for _ in range(2):
            scorer.close_conversation(0)
        assert closed(tmp_path) == "[0]"
    assert sorted(closed(tmp_path).strip("[]").split("][")) == list("012345")


def test_an_instance_is_closed_after_an_error_and_a_failure_to_close_is_logged(tmp_path, caplog):
    with scorer_of("Plain") as scorer:
        assert "ZeroDivisionError" in score(scorer, "", ["End(1)"], "")[0].error
        assert "SystemExit" in score(scorer, "a", ["exit()"], "")[0].error
        assert score(scorer, "stuck", ["End(2)"] * 2, "") == [Score(3)] * 2
        assert closed(tmp_path) == "[][a][stuck][stuck]"
    assert caplog.text.count("AssertionError: it will not close") == 1


def test_a_single_turn_adds_up_reset_step_and_finish():
    """A plain class also has the main thread, with no event loop running on it."""
    alarm = "End(signal.signal(signal.SIGALRM, print) or asyncio.run(asyncio.sleep(0, 4)))"
    with scorer_of("Plain") as scorer:
        scores = score(scorer, "a", ["0", "End(2)", alarm], "")
    assert scores == [Score(11.25), Score(3), Score(5)]


def test_hundreds_of_conversations_wait_at_once():
    with scorer_of("Mixed", concurrency=300) as scorer:
        assert score(scorer, "a", ["meet(300)"] * 300, "") == [Score(11.25)] * 300


def test_concurrency_limits_calls_and_not_open_instances():
    with scorer_of("Mixed", concurrency=2) as scorer, ThreadPoolExecutor(8) as threads:
        open_all(scorer, *range(8))
        assert max(threads.map(lambda number: said(scorer, number, "overlap()"), range(8))) == "2"


@pytest.mark.slow
def test_single_turns_keep_to_a_limit_on_sessions():
    with scorer_of("Limited", concurrency=2) as scorer:
        assert scorer.traits().has_limited_sessions
        assert max(score(scorer, "a", ["End(len(arrived))"] * 8, "")).reward == 2


@pytest.mark.slow
@both_kinds
def test_waiting_behind_others_does_not_count_toward_the_limit(kind):
    with scorer_of(kind, timeout_seconds=1) as scorer, ThreadPoolExecutor(8) as threads:
        open_all(scorer, *range(8))
        scores = list(threads.map(scorer.step, range(8), ["time.sleep(0.3)"] * 8))
    assert [score.error for score in scores] == [None] * 8


@pytest.mark.parametrize(
    ("kind", "hang"),
    [
        ("Plain", "time.sleep(120)"),
        ("Mixed", "asyncio.sleep(120)"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("Plain", "re.match('(a+)+b', 'a' * 99)"),
                ("Plain", "swallow()"),
                ("Mixed", "time.sleep(120)"),
                ("Mixed", "swallow()"),
                ("Mixed", "asyncio.to_thread(time.sleep, 120)"),
            ]
        ),
    ],
)
def test_a_call_that_overruns_is_ended_and_its_neighbors_go_on(tmp_path, kind, hang):
    with scorer_of(kind, timeout_seconds=1) as scorer:
        open_all(scorer, 0, 1)
        program = int(said(scorer, 0, START_A_PROGRAM))
        assert scorer.step(0, hang) == Score(0, "no result within 1 s")
        scorer.close_conversation(0)
        assert closed(tmp_path) == "[0]"
        assert said(scorer, 1, "self.count()") == "1"
        open_all(scorer, 2)
        assert said(scorer, 2, "os.getpid()") != said(scorer, 1, "os.getpid()")
        assert psutil.pid_exists(program)
        scorer.close_conversation(1)
        assert not psutil.pid_exists(program)


@both_kinds
@pytest.mark.parametrize(
    ("fault", "error"),
    [
        ("os._exit(3)", "the environment's process ended with status 3"),
        pytest.param("freeze()", "no result within 2 s", marks=pytest.mark.slow),
    ],
)
def test_a_crash_or_a_freeze_fails_its_conversation_and_loses_the_rest(kind, fault, error):
    with scorer_of(kind, timeout_seconds=2) as scorer:
        open_all(scorer, 0, 1)
        open_all(scorer, 2, alone=True)
        program = int(said(scorer, 1, START_A_PROGRAM))
        assert scorer.step(0, fault) == Score(0, error)
        assert not psutil.pid_exists(program)
        assert scorer.step(1, "0").is_lost and scorer.finish(1, "max_turns").is_lost
        assert said(scorer, 2, "self.count()") == "1"
        scorer.close_conversation(1)
        assert open_all(scorer, 1)[0].error is None


@pytest.mark.slow
def test_a_death_with_no_known_cause_is_blamed_only_on_a_conversation_that_was_alone():
    crash = "asyncio.to_thread(lambda: time.sleep(0.2) or os._exit(3))"
    with scorer_of("Mixed") as scorer:
        open_all(scorer, 0)
        assert scorer.step(0, crash).is_lost
        scores = score(scorer, "a", [crash, "asyncio.sleep(0.5, End(2))"], "")
    assert scores == [Score(0, "the environment's process ended with status 3"), Score(3)]


@pytest.mark.parametrize(("kind", "hang"), [("Plain", "time"), ("Mixed", "asyncio")])
def test_the_end_of_the_run_closes_an_instance_in_the_middle_of_a_call(tmp_path, kind, hang):
    with ThreadPoolExecutor(1) as thread, scorer_of(kind, timeout_seconds=600) as scorer:
        open_all(scorer, 0)
        program = int(said(scorer, 0, START_A_PROGRAM))
        stepping = thread.submit(scorer.step, 0, f"note('began') or {hang}.sleep(600)")
        wait_for(tmp_path / "began")
    assert closed(tmp_path) == "[0]" and not psutil.pid_exists(program)
    with pytest.raises(CancelledError):
        stepping.result()


def test_the_guides_database_answers_queries_and_opens_no_file(tmp_path):
    guide = (ROOT / "docs/guides/environments.md").read_text()
    (tmp_path / "mine.py").write_text(re.search(r"import sqlite3\n[^`]*", guide)[0])
    row = {"setup": "create table pets (age); insert into pets values (3), (4)", "result": "7"}
    with scorer_of("Database") as scorer:
        (tables,) = scorer.open(Problem("", None, row=row), 0).observations
        assert tables.text == "CREATE TABLE pets (age)"
        assert said(scorer, 0, "select sum(age) from pets") == "[(7,)]"
        for writes_a_file in ("attach 'a.db' as a", "vacuum into 'a.db'"):
            assert said(scorer, 0, writes_a_file).startswith("Error")
        assert scorer.step(0, "Answer: 7") == Score(1)
    assert not (tmp_path / "a.db").exists()


def load(folder, body, **kwargs):
    (folder / "one.py").write_text(f"class One:\n    def step(self, reply): pass\n    {body}\n")
    return EnvironmentClass(Target("env.mine.class_path", "one.py:One", kwargs))


@pytest.mark.parametrize(
    ("parameters", "kwargs", "given", "needs_answer"),
    [
        ("question, truth, **rest", {}, {"question": "P", "truth": "A", "rest": {}}, True),
        ("*args", {}, {"args": ("P", "A")}, True),
        ("question, truth, row", {}, {"question": "P", "truth": "A", "row": "R"}, True),
        ("prompt, answer, row=0", {"row": 3}, {"prompt": "P", "answer": "A", "row": 3}, True),
        ("row", {}, {"row": "R"}, False),
        ("row, cost=0, **rest", {"cost": 1}, {"row": "R", "cost": 1, "rest": {}}, False),
        ("url, depth, row", {"url": 1, "depth": 2}, {"url": 1, "depth": 2, "row": "R"}, False),
        ("prompt, row", {}, {"prompt": "P", "row": "R"}, False),
        ("row, answer", {}, {"row": "R", "answer": "A"}, True),
        ("row, answer=None", {}, {"row": "R", "answer": "A"}, False),
    ],
)
def test_a_constructor_gets_what_it_asks_for(tmp_path, parameters, kwargs, given, needs_answer):
    one = load(tmp_path, f"def __init__(self, {parameters}): self.given = dict(locals())", **kwargs)
    instance = one("P", "A", "R")
    assert instance.given == {"self": instance, **given}
    assert one.traits.needs.answer == needs_answer


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("def reset(self, seed): pass", r"called as reset\(self\).*'seed'.*rename it"),
        ("def finish(self): pass", r"called as finish\(self, reason\)"),
        ("def __init__(self, row, level): pass", "missing a required argument: 'level'"),
    ],
)
def test_a_method_that_cannot_be_called_is_refused(tmp_path, body, cause):
    with pytest.raises(UserError, match=cause):
        load(tmp_path, body)


def test_an_attribute_with_the_name_of_a_method_is_left_alone(tmp_path):
    assert load(tmp_path, "finish = 10").traits.methods == {"step"}


def test_several_observations_are_kept_in_order_and_their_rewards_are_summed():
    both = (Observation("a", 1, "tool"), Observation("b", 0.5))
    assert score_of_outcome("step", list(both)) == Score(1.5, None, both)
    assert score_of_outcome("reset", ["a", both[1]]) == Score(
        0.5, None, (Observation("a"), both[1])
    )
    nothing = [
        score_of_outcome(*call) for call in [("reset", None), ("reset", []), ("finish", None)]
    ]
    assert nothing == [Score(0)] * 3


@pytest.mark.parametrize(
    ("method", "outcome", "cause"),
    [
        ("step", [], "to end the conversation, return an End"),
        ("step", None, "returned None, and not an Observation"),
        ("step", [Observation("a"), End(1)], "or a list of Observations"),
        ("step", [Observation("")] * 1001, "1,001 observations, and the limit is 1,000"),
        ("step", [Observation("x" * 2_000_001)] * 2, "4,000,002 characters, and the limit"),
        ("step", [Observation("", 1e308)] * 2, "add up to inf"),
        ("reset", End(1), "and not None, text, an Observation"),
        ("finish", Observation("a", 1), "not a finite number"),
        ("finish", "1", "not a finite number"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_a_result_that_a_method_may_not_give_fails(method, outcome, cause):
    failed = score_of_outcome(method, outcome)
    assert cause in failed.error and failed.reward == 0 and not failed.observations
