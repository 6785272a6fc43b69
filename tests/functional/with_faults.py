"""`nemo-rl` with planted faults: `'STEP FAULT [WHOM]; ...' ARGUMENTS...`.

Each strikes once, in turn: a signal as its step begins, so that every actor is called after it, and
any other just before the update. Step 0 is the loading of the policy.
"""

import json
import os
import resource
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from nemo_rl.checkpoint.store import CheckpointStore
from nemo_rl.cli import main
from nemo_rl.cluster import actors
from nemo_rl.cluster.runtime import ray
from nemo_rl.policy.worker_group import Policy
from nemo_rl.run.train_state import TrainState

FROZEN = []


def inside(label, function):
    (actor,) = (it for it in actors._watch.get().actors if it.label == label)
    return ray.get(actor.handle.__ray_call__.remote(lambda _: function()))


def process_of(label):
    return psutil.Process(inside(label, os.getpid))


def everyone():
    return [*psutil.Process().children(recursive=True), psutil.Process()]


def kill(label):
    process_of(label).kill()


def freeze(label):
    """The limit is shortened only now, so that a slow start-up cannot meet it."""
    FROZEN.append(process_of(label))
    FROZEN[-1].suspend()
    actors._watch.get().seconds = 5


def fill_disk(label):
    process_of(label).rlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))


def die_writing(label):
    """Part of the way through its first large file."""
    inside(label, lambda: signal.signal(signal.SIGXFSZ, signal.SIG_DFL))
    process_of(label).rlimit(resource.RLIMIT_CORE, (0, 0))
    fill_disk(label)


def ctrl_c():
    os.killpg(0, signal.SIGINT)


def ctrl_c_twice():
    ctrl_c()
    time.sleep(1.5)
    ctrl_c()


def terminate_all():
    """As Slurm does, and then once more, as a launcher that passes it on does."""
    for process in [*everyone(), psutil.Process()]:
        with suppress(psutil.NoSuchProcess):
            process.terminate()


def die_in_save():
    CheckpointStore.publish = lambda *_: psutil.Process().kill()


def leak(label):
    """Print the actor's HF_TOKEN, as a careless library would, and keep it for the test."""
    Path("received").write_text(inside(label, lambda: os.environ["HF_TOKEN"]))
    print("The token is", Path("received").read_text())


def list_holders():
    reservations = [it["state"] != "REMOVED" for it in ray.util.placement_group_table().values()]
    counts = {"reservations": sum(reservations), "frozen": sum(it.is_running() for it in FROZEN)}
    Path("holders.json").write_text(json.dumps(counts))


def weigh():
    sizes = {it.pid: (it.name(), it.memory_info().rss) for it in everyone()}
    with Path("memory.jsonl").open("a") as file:
        print(json.dumps(sizes), file=file)


def plant(plan):
    faults = [it.split(maxsplit=2) for it in plan.split("; ")]
    now, steps, load, train = [0], TrainState.steps, Policy.load, Policy.train

    def strike(step, kinds=""):
        while faults and int(faults[0][0]) == step and faults[0][1].startswith(kinds):
            _, name, *whom = faults.pop(0)
            globals()[name](*whom)
            if name in ("kill", "freeze"):
                return  # Any other at this step is for the restart.

    def counted(progress):
        for now[0] in steps(progress):
            strike(now[0], ("ctrl_c", "terminate"))
            yield now[0]

    TrainState.steps = counted
    Policy.load = lambda *arguments: strike(0) or load(*arguments)
    Policy.train = lambda *arguments: strike(now[0]) or train(*arguments)


if __name__ == "__main__":
    os.setpgid(0, 0)  # Ctrl-C must not reach the tests.
    plant(sys.argv[1])
    sys.exit(main(sys.argv[2:]))
