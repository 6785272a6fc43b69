"""The generator routes, pauses and fails as it should. The test answers for the engines."""

import asyncio
from concurrent.futures import Future
from queue import SimpleQueue
from types import SimpleNamespace

import pytest

from nemo_rl.cluster.actors import ActorDied, Pending
from nemo_rl.cluster.event_loop import background_loop
from nemo_rl.config.generation import GenerationConfig
from nemo_rl.generation.engine import Collected, EngineAllocation, EngineSpec, Group, Request
from nemo_rl.generation.generator import Generator, RoutedRequest


class ScriptedActor:
    def __init__(self):
        self.calls = SimpleQueue()

    def call(self, method, *arguments):
        pending = Pending(Future(), "generator", method.__name__)
        self.calls.put((pending, arguments))
        return pending

    def expect(self, method):
        pending, arguments = self.calls.get(timeout=60)
        assert pending.method == method
        return pending.future, arguments


@pytest.fixture
def generator():
    policy = SimpleNamespace(generation=GenerationConfig())
    spec = EngineSpec("transformers", policy, None, None, [], "cpu", EngineAllocation())
    with background_loop() as loop:
        cluster = SimpleNamespace(loop=loop, in_process=False, spawn=lambda *_: ScriptedActor())
        yield Generator(cluster, spec, [(0, 0), (0, 1)])


def actor_of(generator, number):
    return generator._engines[number].actor


def submit(generator, engines, seed=None, on_steps=None):
    """Each request's prompt is its place in the list."""

    async def all_responses():
        requests = [
            RoutedRequest(engine, Request(place, 1, 1, None), on_steps)
            for place, engine in enumerate(engines)
        ]
        return await asyncio.gather(*generator.submit(requests, seed))

    return generator.loop.start(all_responses())


def let_the_loop_settle(generator):
    for _ in range(10):
        generator.loop.call(list)


def test_each_engine_gets_its_requests_in_order_with_its_own_seed(generator):
    responses = submit(generator, [0, 1, 0, 1], seed=[7])
    seeds = set()
    for number, places in enumerate([[0, 2], [1, 3]]):
        _, (requests, seed) = actor_of(generator, number).expect("submit")
        assert [request.prompt for request in requests] == places
        seeds.add(seed)
        for request in reversed(requests):
            collected, _ = actor_of(generator, number).expect("collect")
            collected.set_result(Collected([Group(request.id, [request.prompt])], 1, 0))
    assert len(seeds - {None}) == 2
    assert responses.result(60) == [[0], [1], [2], [3]]


def test_a_request_is_told_a_bound_on_its_steps_and_then_their_number(generator):
    actor, told = actor_of(generator, 0), []
    for _ in range(2):  # The steps of earlier requests do not count.
        responses = submit(generator, [0], on_steps=told.append)
        _, ([request], _) = actor.expect("submit")
        collected, (seconds,) = actor.expect("collect")
        assert seconds < 1, "groups on other engines would wait for this one's next answer"
        collected.set_result(Collected([], 5, 0))
        actor.expect("collect")[0].set_result(Collected([Group(request.id, [])], 3, 0))
        responses.result(60)
    assert told == [6, 8, 6, 8]


def test_an_engines_unfinished_samples_include_those_sent_since_its_report(generator):
    actor = actor_of(generator, 1)
    submit(generator, [1, 1, 1])
    actor.expect("submit")
    collected, _ = actor.expect("collect")
    submit(generator, [1, 1])
    actor.expect("submit")
    assert generator.loop.call(generator.unfinished_samples) == [0, 5]
    collected.set_result(Collected([], 9, unfinished_samples=1))
    actor.expect("collect")
    assert generator.loop.call(generator.unfinished_samples) == [0, 3]


def test_no_engine_is_asked_to_sample_during_a_pause(generator):
    actor = actor_of(generator, 0)
    responses = submit(generator, [0])
    _, ([request], _) = actor.expect("submit")
    collected, _ = actor.expect("collect")
    with generator.paused():
        collected.set_result(Collected([], 1, 0))
        let_the_loop_settle(generator)
        # One pause ends and the next begins, before the collecting task has had a turn.
        may_sample = generator._may_sample
        generator.loop.call(lambda: (may_sample.set(), may_sample.clear()))
        let_the_loop_settle(generator)
        assert actor.calls.empty()
    actor.expect("collect")[0].set_result(Collected([Group(request.id, ["reply"])], 1, 0))
    assert responses.result(60) == [["reply"]]


@pytest.mark.parametrize("failing", ["submit", "collect"])
def test_a_failed_call_fails_the_requests_that_wait_for_its_engine(generator, failing):
    responses = submit(generator, [0, 0])
    calls = {method: actor_of(generator, 0).expect(method)[0] for method in ("submit", "collect")}
    calls[failing].set_exception(ActorDied("generator 0 died"))
    with pytest.raises(ActorDied):
        responses.result(60)


def test_a_late_answer_to_a_failed_request_does_not_fail_the_next(generator):
    actor = actor_of(generator, 0)
    failed = submit(generator, [0])
    submitted, ([first], _) = actor.expect("submit")
    collected, _ = actor.expect("collect")
    submitted.set_exception(ActorDied("generator 0 died"))
    assert failed.exception(60)
    responses = submit(generator, [0])
    _, ([second], _) = actor.expect("submit")
    collected.set_result(Collected([Group(first.id, ["late"]), Group(second.id, ["reply"])], 1, 0))
    assert responses.result(60) == [["reply"]]
