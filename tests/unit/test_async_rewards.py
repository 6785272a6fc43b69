"""Calls to an async reward share processes, and none can cost another its reward."""

import random

import psutil
import pytest

from nemo_rl.environments.types import Score
from tests.scoring import open_scorer, score

REWARDS = """
import asyncio, ctypes, os, pathlib, sys, threading, time

in_flight = most_in_flight = 0
threads = threading.Barrier(64)

async def meet(prompt):
    # No call returns until `prompt` of them have been in flight together.
    global in_flight, most_in_flight
    in_flight += 1
    most_in_flight = max(most_in_flight, in_flight)
    while most_in_flight < int(prompt):
        await asyncio.sleep(0.01)
    await asyncio.sleep(0.05)
    in_flight -= 1
    return most_in_flight

async def meet_in_threads():
    await asyncio.to_thread(threads.wait)
    return 1

async def crash():
    os._exit(3)

async def act(response):
    await asyncio.sleep(0.05)
    match response:
        case "raise":
            raise ValueError("no")
        case "exit":
            sys.exit(4)
        case "raise what cannot be shown":
            raise type("Broken", (Exception,), {"__str__": None})
        case "crash":
            await asyncio.create_task(crash())
        case "crash in a thread":
            await asyncio.to_thread(lambda: (time.sleep(0.02), os._exit(5)))
        case "hang":
            program = await asyncio.create_subprocess_exec("sleep", "120")
            pathlib.Path("pid").write_text(str(program.pid))
            await program.wait()
        case "refuse to end":
            while True:
                try:
                    await asyncio.sleep(120)
                except asyncio.CancelledError:
                    pass
        case "block":
            time.sleep(120)
        case "hold the GIL in a thread":
            await asyncio.to_thread(ctypes.PyDLL(None).sleep, 120)
        case "block briefly":
            time.sleep(0.3)
    await asyncio.sleep(0.1)
    return len(response)
"""
TIMED_OUT = "no result within 1 s"
FAULTS = {
    "raise": "ValueError: no",
    "exit": "SystemExit: 4",
    "raise what cannot be shown": "the reward's process ended with status 1",
    "crash": "the reward's process ended with status 3",
    "crash in a thread": "the reward's process ended with status 5",
    "hang": TIMED_OUT,
    "refuse to end": TIMED_OUT,
    "block": TIMED_OUT,
    "hold the GIL in a thread": TIMED_OUT,
}


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(REWARDS)


@pytest.mark.parametrize(("settings", "most"), [({}, 256), ({"concurrency": 3}, 3)])
def test_one_core_has_as_many_calls_in_flight_as_concurrency_allows(settings, most):
    with open_scorer("python", reward="mine.py:meet", **settings) as scorer:
        assert score(scorer, str(most), [""] * (most + 9), "") == [Score(most)] * (most + 9)


@pytest.mark.slow
def test_threads_that_calls_start_are_not_limited_by_the_cores():
    with open_scorer("python", reward="mine.py:meet_in_threads") as scorer:
        assert score(scorer, "", [""] * 64, "") == [Score(1)] * 64


def check_contained(faults, cores):
    texts = ["x" * length for length in range(1, 21)] + faults
    random.Random(0).shuffle(texts)
    with open_scorer("python", cores, reward="mine.py:act", timeout_seconds=1) as scorer:
        scores = score(scorer, "", texts, "")
        assert score(scorer, "", ["after"], "") == [Score(5)]
    expected = [(0, FAULTS[text]) if text in FAULTS else (len(text), None) for text in texts]
    assert [(it.reward, it.error) for it in scores] == expected


@pytest.mark.parametrize("fault", ["crash", pytest.param("block", marks=pytest.mark.slow)])
def test_a_call_that_ends_the_only_process_costs_only_its_own_reward(fault):
    check_contained(["raise", "exit", fault], cores=1)


@pytest.mark.slow
@pytest.mark.parametrize("faults", [*([fault] for fault in FAULTS), [*FAULTS]], ids="+".join)
def test_every_kind_of_fault_is_contained(faults):
    check_contained(faults, cores=2)


@pytest.mark.slow
def test_time_for_which_others_block_the_loop_counts_against_no_call():
    with open_scorer("python", reward="mine.py:act", timeout_seconds=1) as scorer:
        assert score(scorer, "", ["block briefly"] * 8, "") == [Score(13)] * 8


def test_a_program_ends_with_the_call_that_times_out(tmp_path):
    with open_scorer("python", reward="mine.py:act", timeout_seconds=1) as scorer:
        assert score(scorer, "", ["hang", "x"], "") == [Score(0, TIMED_OUT), Score(1)]
        (pool,) = scorer._pools.values()
        pool._workers[0]._receiver.join(30)
        assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))
