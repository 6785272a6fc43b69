"""This module starts a run of any algorithm, restarts it after a failure, and ends it."""

import gc
import logging
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, Protocol, TypeVar

from nemo_rl.checkpoint.store import CheckpointStore
from nemo_rl.cluster.actors import ActorFailed, watching_actors
from nemo_rl.cluster.base import Cluster
from nemo_rl.cluster.env_vars import log_variables
from nemo_rl.cluster.placement import open_cluster
from nemo_rl.cluster.runtime import ray
from nemo_rl.cluster.shared_fs import check_shared
from nemo_rl.cluster.signals import StopRequest
from nemo_rl.config.base_run import Config
from nemo_rl.config.side_keys import naming_section
from nemo_rl.data.sources.splits import Row
from nemo_rl.errors import RunStopped, UserError
from nemo_rl.models.heads import Head
from nemo_rl.policy.worker_group import Policy
from nemo_rl.run.preflight import Run, RunInputs
from nemo_rl.run.train_state import TrainState
from nemo_rl.tracking.tracker import Tracker

log = logging.getLogger(__name__)


class Loop(Protocol):
    """An algorithm's loop runs the steps that remain, on actors that have been started."""

    def train(self) -> None: ...


AnyLoop = TypeVar("AnyLoop", bound=Loop)
StartActors = Callable[[RunInputs[Run, Row], Cluster, TrainState[Row], Tracker], Loop]


def launch(
    inputs: RunInputs[Run, Row],
    start_actors: StartActors[Run, Row],
    started: float,
    stop: StopRequest,
) -> None:
    """Train from the newest checkpoint, or from the start, until the run ends or is stopped.

    If that checkpoint already ends the run, this prints a message and starts nothing. If a signal
    lets a step finish and ends the run early, this raises `SystemExit`. `StopRequest` says when a
    signal raises `KeyboardInterrupt` instead.

    After an `ActorFailed` or an error of Ray's own, the run restarts, up to `cluster.max_restarts`
    times. A further failure raises `RunStopped`. There is also no restart, and `RunStopped` is
    raised at once, if a signal has asked the run to stop, or if checkpointing is off and step 2 has
    begun.

    `started` is the `time.monotonic` from which `checkpoint_must_save_by` counts.
    """
    config = inputs.config
    with ExitStack() as stack:
        state = stack.enter_context(resumed_state(inputs, started, stop))
        if is_finished(config, state):
            return
        tracker = stack.enter_context(tracker_for(config, state))
        attempt = partial(_train, inputs, start_actors, state, tracker)
        _with_restarts(attempt, config.cluster.max_restarts, state, tracker, stop)
    print_summary(state, tracker)
    if stop.signal and state.step < state.last_step:
        log.warning("Stopped by %s after step %d.", stop.signal.name, state.step)
        sys.exit(128 + stop.signal)


@contextmanager
def resumed_state(
    inputs: RunInputs[Run, Row], started: float, stop: StopRequest
) -> Iterator[TrainState[Row]]:
    """Lock the run's checkpoint folder, if it has one, and go to its newest checkpoint."""
    config = inputs.config.checkpointing
    with CheckpointStore(config).locked() if config.enabled else nullcontext() as store:
        yield TrainState(inputs, store, started, stop)


def is_finished(config: Config, state: TrainState[Any]) -> bool:
    """Say whether a run that is starting has no step left. If so, also print how to go on."""
    if state.step < state.last_step:
        return False
    print(
        f"Nothing is left to do: {state.checkpoint} ends this run. To go on, raise "
        f"{config.algorithm}.max_num_steps or {config.algorithm}.max_num_epochs; to start "
        "again, set checkpointing.checkpoint_dir."
    )
    return True


def tracker_for(config: Config, state: TrainState[Any]) -> Tracker:
    return Tracker(config, state.last_step, state.run_id, resumed=state.step > 0)


def print_summary(state: TrainState[Any], tracker: Tracker) -> None:
    if state.out_of_time:
        print("Stopped ahead of checkpoint_must_save_by. Run the same command to go on.")
    print(f"Logs: {tracker.folder}")
    print(f"Checkpoint: {state.checkpoint or 'none, as checkpointing is off'}")


def _with_restarts(
    attempt: Callable[[], None],
    limit: int,
    state: TrainState[Any],
    tracker: Tracker,
    stop: StopRequest,
) -> None:
    failures: list[str] = []
    while True:
        try:
            return attempt()
        except (ActorFailed, ray.exceptions.RayError) as error:
            failures.append(str(error))
        except UserError as error:
            if not failures:
                raise
            # The same inputs passed the first time, so a node or a file has gone since.
            raise RunStopped(f"{failures[0]}\nThe restart failed: {error}") from error
        stop.can_wait = False
        if len(failures) > limit or stop.signal:
            if len(failures) > 1:
                log.error("%s\nThat was the last restart. The first error follows.", failures[-1])
            raise RunStopped(failures[0])
        if state.folder is None and state.step > 1:
            # Starting again would replace the log, which is all that is left of those steps.
            raise RunStopped(f"{failures[-1]}\nThere is no restart, as checkpointing is off.")
        # Collect the failed attempt's object references now. Ray reuses object ids, so an old
        # reference that was freed later would free a new object.
        gc.collect()
        state.rewind()
        tracker.rewind(state.step + 1 if state.checkpoint else 0)
        origin = state.checkpoint or "the start"
        log.warning("%s\nRestart %d of %d, from %s.", failures[-1], len(failures), limit, origin)


def _train(
    inputs: RunInputs[Run, Row],
    start_actors: StartActors[Run, Row],
    state: TrainState[Row],
    tracker: Tracker,
) -> None:
    with started_loop(inputs, start_actors, state, tracker) as loop:
        loop.train()


@contextmanager
def started_loop(
    inputs: RunInputs[Run, Row],
    start_actors: Callable[[RunInputs[Run, Row], Cluster, TrainState[Row], Tracker], AnyLoop],
    state: TrainState[Row],
    tracker: Tracker,
) -> Iterator[AnyLoop]:
    """Open the run's cluster and start its actors, which end when the `with` does."""
    config = inputs.config
    with cluster_for(inputs, state.folder) as cluster, state.saving_despite_errors():
        log.info(
            "Starting %s on %d %s device(s) in %s, with %d rows and %d held out.",
            config.policy.model_name,
            len(config.devices),
            inputs.device_type,
            config.policy.precision,
            len(inputs.train_rows),
            len(inputs.validation_rows),
        )
        if config.policy.init == "random":
            log.info("Its starting weights are random, from seed %d.", config.schedule.seed)
        log_variables(config.policy)
        yield start_actors(inputs, cluster, state, tracker)


@contextmanager
def cluster_for(inputs: RunInputs[Any, Any], checkpoints: Path | None) -> Iterator[Cluster]:
    """Open the run's cluster, and watch its actors for failures and hangs.

    On a cluster at RAY_ADDRESS, this also checks that every node can reach the models, the
    tokenizer and `checkpoints`.
    """
    config = inputs.config.cluster
    with (
        open_cluster(config, inputs.device_type) as cluster,
        watching_actors(config.hang_timeout_seconds),
    ):
        check_shared(cluster, inputs.base_model.folder, inputs.chat.folder, checkpoints)
        for name, side in inputs.side_models.items():
            with naming_section(name):
                check_shared(cluster, side.base_model.folder, inputs.chat.folder, None)
        yield cluster


def load_policy(
    policy: Policy,
    inputs: RunInputs[Any, Any],
    state: TrainState[Any],
    engine_memory_fraction: float = 0,
    heads: Mapping[str, Head] | None = None,
) -> None:
    """Load the run's models into the workers, and then the trained ones from any checkpoint.

    `heads` gives the "policy" or a side model another head than its default.
    """
    policy.load(
        inputs.base_model,
        inputs.config.frozen_models,
        state.tokens_that_fit,
        engine_memory_fraction,
        inputs.side_models,
        heads or {},
    )
    if state.checkpoint:
        log.info("Resuming from %s", state.checkpoint)
        policy.resume(state.checkpoint / "policy", inputs.config.policy_steps_by(state.step))
        for name in inputs.trained_side_models:
            policy.side_models[name].resume(state.checkpoint / name, state.step)
    log.info("Kernels: %s", policy.kernels)
    log.info("A micro-batch holds up to %d tokens.", policy.budgets.train)
