"""These tests check how the controller calls its Ray actors, and learns that one has failed."""

import os
import threading
import time

import psutil
import pytest

from nemo_rl.cluster.actors import ActorFailed, results, watching_actors
from nemo_rl.cluster.ray_actor import RayActor
from nemo_rl.cluster.runtime import running_ray


@pytest.fixture(scope="module", autouse=True)
def ray_is_running():
    with running_ray(0):
        yield


def ranks(count):
    """Start actors that have nothing to import. Return their class, them and their processes."""

    class Rank:
        def __init__(self):
            self.called = threading.Event()

        def pid(self):
            return os.getpid()

        def wait_for_peers(self):
            time.sleep(3600)

        def on_main_thread(self):
            return threading.current_thread() is threading.main_thread()

        def wait_for_next_call(self):
            return self.called.wait(60)

        def release_and_hang(self):
            self.called.set()
            time.sleep(3600)

        def fail(self, message):
            raise RuntimeError(message)

    actors = [RayActor(f"rank {number}", "os") for number in range(count)]
    results([actor.build(Rank) for actor in actors])
    pids = results([actor.call(Rank.pid) for actor in actors])
    return Rank, actors, [psutil.Process(pid) for pid in pids]


def test_a_failure_ends_the_wait_for_the_others_and_then_the_others():
    with pytest.raises(ActorFailed) as failure, watching_actors(3600):  # noqa: PT012
        rank, (first, second), processes = ranks(2)
        results([first.call(rank.wait_for_peers), second.call(rank.fail, "out of memory")])
    assert failure.match("(?s)rank 1 failed in fail.*RuntimeError: out of memory")
    assert psutil.wait_procs(processes, timeout=60)[1] == []


def test_a_death_is_reported_and_not_the_error_that_it_causes_in_a_peer():
    with pytest.raises(ActorFailed, match="rank 1 died"), watching_actors(3600):  # noqa: PT012
        rank, (first, _), processes = ranks(2)
        processes[1].kill()
        processes[1].wait()
        first.call(rank.fail, "Connection closed by peer").result()


def test_a_background_call_neither_holds_up_a_later_call_nor_waits_for_it():
    with watching_actors(120):
        rank, (actor,), _ = ranks(1)
        waiting = actor.call_in_background(rank.wait_for_next_call)
        assert actor.call(rank.on_main_thread).result()
        actor.call(rank.release_and_hang)
        assert waiting.result()
        actor.kill()
