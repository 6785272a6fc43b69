"""What starting and ending any run takes."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Protocol

from nemo_rl.algorithms.inputs import Inputs, Run
from nemo_rl.algorithms.progress import Progress
from nemo_rl.checkpoint.store import CheckpointStore
from nemo_rl.cluster.placement import Cluster, open_cluster
from nemo_rl.data.splits import Row
from nemo_rl.policy.group import Policy
from nemo_rl.tracking.tracker import Tracker

log = logging.getLogger(__name__)


class Loop(Protocol):
    def train(self) -> None: ...


def launch(
    inputs: Inputs[Run, Row],
    start_actors: Callable[[Inputs[Run, Row], Cluster, Progress[Row], Tracker], Loop],
    started: float,
) -> None:
    """`started` is the `time.monotonic` from which checkpoint_must_save_by counts."""
    config = inputs.config
    with ExitStack() as stack:
        store = None
        if config.checkpointing.enabled:
            store = stack.enter_context(CheckpointStore(config.checkpointing).locked())
        progress = Progress(inputs, store, started)
        if progress.step >= progress.last_step:
            print(
                f"Nothing is left to do: {progress.checkpoint} ends this run. To go on, raise "
                f"{config.algorithm}.max_num_steps or {config.algorithm}.max_num_epochs; to start "
                "again, set checkpointing.checkpoint_dir."
            )
            return
        tracker = stack.enter_context(Tracker(config, progress.last_step))
        cluster = stack.enter_context(open_cluster(config.cluster, inputs.device_type))
        log.info(
            "Starting %s on %d %s device(s) in %s, with %d rows and %d held out.",
            config.policy.model_name,
            len(config.devices),
            inputs.device_type,
            config.policy.precision,
            len(inputs.train_rows),
            len(inputs.validation_rows),
        )
        start_actors(inputs, cluster, progress, tracker).train()
    if progress.out_of_time:
        print("Stopped ahead of checkpoint_must_save_by. Run the same command to go on.")
    print(f"Logs: {tracker.folder}")
    print(f"Checkpoint: {progress.checkpoint or 'none, as checkpointing is off'}")


def load_policy(
    policy: Policy,
    inputs: Inputs[Any, Any],
    progress: Progress[Any],
    with_reference: bool,
    engines_share: float = 0,
) -> None:
    policy.load(inputs.source, with_reference, progress.tokens_that_fit, engines_share)
    if progress.checkpoint:
        log.info("Resuming from %s", progress.checkpoint)
        policy.resume(progress.checkpoint / "policy", progress.step)
    log.info("Kernels: %s", policy.kernels)
    log.info("A micro-batch holds up to %d tokens.", policy.budgets.train)
