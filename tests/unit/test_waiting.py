"""Waiting for calls to actors, with futures in place of Ray."""

import sys
from concurrent.futures import Future
from itertools import count
from types import SimpleNamespace

import pytest

from nemo_rl.cluster import actors
from nemo_rl.cluster.actors import ActorFailed, Pending, results, wait_until, watching_actors


@pytest.fixture(autouse=True)
def no_actor_is_dead(monkeypatch):
    monkeypatch.setattr(actors, "_roll_call", lambda *_: [])


def call(name="rank 0"):
    future = Future()
    return Pending(SimpleNamespace(future=lambda: future), name, "score"), future


def lines_run(function):
    """Count the lines of Python that `function` runs, as a measure of work that needs no clock."""
    lines, before = count(), sys.gettrace()

    def trace(*_):
        next(lines)
        return trace

    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(before)
    return next(lines)


def work_to_serve(size):
    """The calls end one at a time, each while all the later ones are still pending."""
    pending, futures = zip(*(call() for _ in range(size)), strict=True)
    served = []

    def end_the_next(number):
        served.append(number)
        if number + 1 < size:
            futures[number + 1].set_result(number + 1)

    def serve():
        for each in pending:
            each.then(end_the_next)
        futures[0].set_result(0)
        wait_until(lambda: len(served) == size)
        assert results(pending) == served == list(range(size))

    with watching_actors(60):
        return lines_run(serve)


def test_the_work_grows_in_proportion_to_the_pending_calls():
    assert work_to_serve(800) < 8.5 * work_to_serve(100)


def test_a_wait_runs_the_callbacks_of_other_calls_and_keeps_its_own_order():
    (first, first_end), (second, second_end), (other, other_end) = call(), call(), call()
    with watching_actors(60):
        other.then(first_end.set_result)
        second_end.set_result("second")
        other_end.set_result("first")
        assert results([first, second]) == ["first", "second"]
        assert second.result() == "second"


def test_a_call_from_before_a_restart_does_not_run_its_callback():
    (old, old_end), (new, new_end), delivered = call(), call(), []
    with watching_actors(60):
        old.then(delivered.append)
    with watching_actors(60):
        old_end.set_result("old")
        new.then(delivered.append)
        new_end.set_result("new")
        wait_until(lambda: delivered)
    assert delivered == ["new"]


def test_a_hang_names_only_the_calls_that_have_not_ended():
    (quick, quick_end), (stuck, _) = call("rank 0"), call("rank 1")
    quick_end.set_result(None)
    with pytest.raises(ActorFailed, match=r"from rank 1 \(score\)$"), watching_actors(0.01):
        results([quick, stuck])
