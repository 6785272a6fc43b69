"""What starting, restarting and ending any run takes."""

import gc
import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from nemo_rl.checkpoint.store import CheckpointStore
from nemo_rl.cluster.actors import ActorFailed, watching_actors
from nemo_rl.cluster.env_vars import log_variables
from nemo_rl.cluster.placement import Cluster, open_cluster
from nemo_rl.cluster.runtime import ray
from nemo_rl.cluster.shared_fs import check_shared
from nemo_rl.cluster.signals import StopRequest
from nemo_rl.data.sources.splits import Row
from nemo_rl.errors import RunStopped, UserError
from nemo_rl.policy.worker_group import Policy
from nemo_rl.run.preflight import Run, RunInputs
from nemo_rl.run.train_state import TrainState
from nemo_rl.tracking.tracker import Tracker

log = logging.getLogger(__name__)


class Loop(Protocol):
    def train(self) -> None: ...


StartActors = Callable[[RunInputs[Run, Row], Cluster, TrainState[Row], Tracker], Loop]


def launch(
    inputs: RunInputs[Run, Row],
    start_actors: StartActors[Run, Row],
    started: float,
    stop: StopRequest,
) -> None:
    """`started` is the `time.monotonic` from which checkpoint_must_save_by counts."""
    config = inputs.config
    with ExitStack() as stack:
        store = None
        if config.checkpointing.enabled:
            store = stack.enter_context(CheckpointStore(config.checkpointing).locked())
        progress = TrainState(inputs, store, started, stop)
        if progress.step >= progress.last_step:
            print(
                f"Nothing is left to do: {progress.checkpoint} ends this run. To go on, raise "
                f"{config.algorithm}.max_num_steps or {config.algorithm}.max_num_epochs; to start "
                "again, set checkpointing.checkpoint_dir."
            )
            return
        tracker = Tracker(config, progress.last_step, progress.run_id, resumed=progress.step > 0)
        stack.enter_context(tracker)
        attempt = partial(_train, inputs, start_actors, progress, tracker)
        _with_restarts(attempt, config.cluster.max_restarts, progress, tracker, stop)
    if progress.out_of_time:
        print("Stopped ahead of checkpoint_must_save_by. Run the same command to go on.")
    print(f"Logs: {tracker.folder}")
    print(f"Checkpoint: {progress.checkpoint or 'none, as checkpointing is off'}")
    if stop.signal and progress.step < progress.last_step:
        log.warning("Stopped by %s after step %d.", stop.signal.name, progress.step)
        sys.exit(128 + stop.signal)


def _with_restarts(
    attempt: Callable[[], None],
    limit: int,
    progress: TrainState[Any],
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
            # It was no mistake the first time: a node or a file has gone since.
            raise RunStopped(f"{failures[0]}\nThe restart failed: {error}") from error
        stop.can_wait = False
        if len(failures) > limit or stop.signal:
            if len(failures) > 1:
                log.error("%s\nThat was the last restart. The first error follows.", failures[-1])
            raise RunStopped(failures[0])
        if progress.folder is None and progress.step > 1:
            # Starting again would replace the log, which is all that is left of those steps.
            raise RunStopped(f"{failures[-1]}\nThere is no restart, as checkpointing is off.")
        gc.collect()  # Ray reuses ids, so an old reference that died later would free a new one.
        progress.rewind()
        tracker.rewind(progress.step + 1 if progress.checkpoint else 0)
        origin = progress.checkpoint or "the start"
        log.warning("%s\nRestart %d of %d, from %s.", failures[-1], len(failures), limit, origin)


def _train(
    inputs: RunInputs[Run, Row],
    start_actors: StartActors[Run, Row],
    progress: TrainState[Row],
    tracker: Tracker,
) -> None:
    config = inputs.config
    with cluster_for(inputs, progress.folder) as cluster:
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
        start_actors(inputs, cluster, progress, tracker).train()


@contextmanager
def cluster_for(inputs: RunInputs[Any, Any], checkpoints: Path | None) -> Iterator[Cluster]:
    config = inputs.config.cluster
    with (
        open_cluster(config, inputs.device_type) as cluster,
        watching_actors(config.hang_timeout_seconds),
    ):
        check_shared(cluster, inputs.base_model.folder, inputs.chat.folder, checkpoints)
        yield cluster


def load_policy(
    policy: Policy,
    inputs: RunInputs[Any, Any],
    progress: TrainState[Any],
    with_reference: bool,
    engine_memory_fraction: float = 0,
) -> None:
    policy.load(inputs.base_model, with_reference, progress.tokens_that_fit, engine_memory_fraction)
    if progress.checkpoint:
        log.info("Resuming from %s", progress.checkpoint)
        policy.resume(progress.checkpoint / "policy", progress.step)
    log.info("Kernels: %s", policy.kernels)
    log.info("A micro-batch holds up to %d tokens.", policy.budgets.train)
