"""These tests check how the controller calls its Ray actors, and learns that one has failed."""

import os
import socket
import threading
import time

import psutil
import pytest

from nemo_rl.cluster.actors import ActorFailed, add_to_watch, results, watching_actors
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


def test_a_hang_names_the_collective_and_the_rank_that_has_not_joined_it(tmp_path):
    class Rank:
        def __init__(self, rank):
            import torch.distributed as dist

            dist.init_process_group("gloo", (tmp_path / "store").as_uri(), None, 2, rank)
            dist.barrier()
            self.all_gather = lambda: dist.all_gather_object([None, None], rank)

        def gather(self):
            self.all_gather()

        def dawdle(self):
            time.sleep(3600)

    neighbor, env = RayActor("neighbor", "os"), {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
    first, second = (RayActor(f"rank {rank}", "os", env, neighbor) for rank in range(2))
    results([first.build(Rank, 0), second.build(Rank, 1)])
    calls = [first.call(Rank.gather), second.call(Rank.dawdle)]
    while not (
        first.activity().result().collective and "dawdle" in second.activity().result().place
    ):
        time.sleep(0.1)
    with pytest.raises(ActorFailed) as failure, watching_actors(0.01):  # noqa: PT012
        add_to_watch(first)
        add_to_watch(second)
        results(calls)
    _, culprit, waiting = str(failure.value).splitlines()
    assert culprit.startswith("  rank 1: in dawdle (")
    assert waiting == "  rank 0: waiting in gloo:all_gather #2 of ranks 0-1, without rank 1"
