"""Waiting for calls to actors, on the main thread and in coroutines. Futures stand in for Ray."""

import asyncio
import sys
import time
from concurrent.futures import Future
from itertools import count

import pytest

from nemo_rl.cluster.actors import (
    ActorFailed,
    Pending,
    coroutine_result,
    results,
    watching_actors,
)
from nemo_rl.cluster.event_loop import background_loop


def call(name="rank 0"):
    return Pending(Future(), name, "score")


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
    calls = [call() for _ in range(size)]

    async def end_the_next(number):
        assert await calls[number] == number
        if number + 1 < size:
            calls[number + 1].future.set_result(number + 1)

    async def serve():
        calls[0].future.set_result(0)
        await asyncio.gather(*map(end_the_next, range(size)))
        assert results(calls) == list(range(size))

    with watching_actors(60):
        return lines_run(lambda: asyncio.run(serve()))


def test_the_work_grows_in_proportion_to_the_pending_calls():
    assert work_to_serve(800) < 8.5 * work_to_serve(100)


def test_coroutines_go_on_while_the_main_thread_waits_and_results_keep_their_order():
    first, second, other = call(), call(), call()

    async def pass_on():
        first.future.set_result(await other)

    with watching_actors(60), background_loop() as loop:
        loop.start(pass_on())
        second.future.set_result("second")
        other.future.set_result("first")
        assert results([first, second]) == ["first", "second"]


def test_a_coroutine_from_before_a_restart_is_cancelled():
    old, events = call(), []
    old.future.set_running_or_notify_cancel()

    async def deliver():
        try:
            events.append(await old)
        except asyncio.CancelledError:
            events.append("cancelled")

    with background_loop() as loop:
        loop.start(deliver())
        loop.call(list)
    old.future.set_result("old")
    assert events == ["cancelled"]


def test_a_hang_names_only_the_calls_that_have_not_ended():
    quick, stuck = call("rank 0"), call("rank 1")
    quick.future.set_result(None)
    with pytest.raises(ActorFailed, match=r"from rank 1 \(score\)$"), watching_actors(0.01):
        results([quick, stuck])


def test_a_hang_in_a_coroutine_names_the_call_that_it_awaits():
    quick, stuck = call("rank 0"), call("rank 1")
    quick.future.set_result(None)

    async def await_both():
        await quick
        await stuck

    with (
        pytest.raises(ActorFailed, match=r"from rank 1 \(score\)$"),
        watching_actors(1),
        background_loop() as loop,
    ):
        coroutine_result(loop.start(await_both()))


def test_a_coroutine_may_outlast_the_limit_while_answers_keep_coming():
    async def await_many():
        began = time.monotonic()
        while time.monotonic() - began < 1.5:
            answered = call()
            answered.future.set_result(None)
            await answered
            await asyncio.sleep(0.01)
        return "done"

    with watching_actors(1), background_loop() as loop:
        assert coroutine_result(loop.start(await_many())) == "done"
