"""`with_faults 'STEP FAULT [ACTOR]; ...' WORDS...` runs `nemo-rl WORDS...` with planted faults.

Each fault is a function of this module, and strikes once, in the order given. A signal strikes as
its step begins, so that every actor is called after it. Any other fault strikes just before the
update, once any earlier save has been published, unless its name ends in `while_saving`. Step 0 is
the loading of the policy.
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

from nemo_rl.checkpoint.host_copy import HostCopy
from nemo_rl.checkpoint.store import CheckpointStore
from nemo_rl.cli import main
from nemo_rl.cluster import actors
from nemo_rl.cluster.runtime import ray
from nemo_rl.policy.trainer import Trainer
from nemo_rl.policy.worker_group import Policy
from nemo_rl.run.train_state import TrainState

FROZEN = []


def inside(label, function):
    """Call `function` in the process of the actor with this label."""
    (actor,) = (actor for actor in actors._watch.get().actors if actor.label == label)
    return ray.get(actor.handle.__ray_call__.remote(lambda _: function()))


def process_of(label):
    return psutil.Process(inside(label, os.getpid))


def everyone():
    return [*psutil.Process().children(recursive=True), psutil.Process()]


def kill(label):
    process_of(label).kill()


def freeze(label):
    """Suspend an actor. The time limit shrinks only now, so that a slow start cannot meet it."""
    FROZEN.append(process_of(label))
    FROZEN[-1].suspend()
    actors._watch.get().seconds = 5


def stall(label):
    """Make a policy worker's next update wait for ever, before it joins any collective."""

    def wait_for_ever(*_):
        time.sleep(1e6)

    inside(label, lambda: setattr(Trainer, "update", wait_for_ever))
    actors._watch.get().seconds = 5


def fill_disk(label):
    process_of(label).rlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))


def die_writing(label):
    """Make an actor die part of the way through its first large file."""
    inside(label, lambda: signal.signal(signal.SIGXFSZ, signal.SIG_DFL))
    process_of(label).rlimit(resource.RLIMIT_CORE, (0, 0))
    fill_disk(label)


def slow_disk(label):
    """Make each of an actor's saves take some seconds longer to write."""

    def delay_writes():
        save = HostCopy.save
        HostCopy.save = lambda *arguments: (time.sleep(5), save(*arguments))

    inside(label, delay_writes)


def fail_while_saving(label):
    """Make an actor's update raise an error, which leaves its peers stuck in a collective."""

    def break_updates():
        Trainer.update = None

    inside(label, break_updates)


def kill_while_saving(label):
    kill(label)


def ctrl_c():
    os.killpg(0, signal.SIGINT)


def ctrl_c_twice():
    ctrl_c()
    time.sleep(1.5)
    ctrl_c()


def terminate_all():
    """Send SIGTERM to every process as Slurm does, and again to ours as a launcher does."""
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
    reservations = [
        group["state"] != "REMOVED" for group in ray.util.placement_group_table().values()
    ]
    frozen = sum(process.is_running() for process in FROZEN)
    counts = {"reservations": sum(reservations), "frozen": frozen}
    Path("holders.json").write_text(json.dumps(counts))


def weigh():
    sizes = {process.pid: (process.name(), process.memory_info().rss) for process in everyone()}
    with Path("memory.jsonl").open("a") as file:
        print(json.dumps(sizes), file=file)


def plant(plan):
    faults = [fault.split(maxsplit=2) for fault in plan.split("; ")]
    steps, load = TrainState.steps, Policy.load
    present_step = 0
    train_state = None

    def strike(step, kinds=""):
        while faults and int(faults[0][0]) == step and faults[0][1].startswith(kinds):
            _, name, *actor = faults.pop(0)
            if train_state and not kinds and not name.endswith("while_saving"):
                train_state.finish_save()
            globals()[name](*actor)
            if name.startswith(("kill", "freeze", "stall", "fail")):
                return  # Any other fault at this step is meant for the restarted run.

    def steps_with_signals(state):
        nonlocal present_step, train_state
        train_state = state
        for present_step in steps(state):
            strike(present_step, ("ctrl_c", "terminate"))
            yield present_step

    def load_after_faults(*arguments):
        strike(0)
        return load(*arguments)

    def after_faults(train):
        def train_after_faults(*arguments):
            strike(present_step)
            return train(*arguments)

        return train_after_faults

    TrainState.steps = steps_with_signals
    Policy.load = load_after_faults
    Policy.start_training = after_faults(Policy.start_training)
    Policy.apply_accumulated = after_faults(Policy.apply_accumulated)


if __name__ == "__main__":
    os.setpgid(0, 0)  # Ctrl-C must not reach the tests.
    plant(sys.argv[1])
    sys.exit(main(sys.argv[2:]))
