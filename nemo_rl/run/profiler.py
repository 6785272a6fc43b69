"""This module has every policy worker trace the steps in `logger.profile_steps`."""

import logging
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from nemo_rl.checkpoint.disk import writing
from nemo_rl.cluster.actors import results
from nemo_rl.policy.worker import PolicyWorker
from nemo_rl.policy.worker_group import Policy
from nemo_rl.run.train_state import TrainState

log = logging.getLogger(__name__)


class Profiler:
    """A profiler traces `steps` on each worker of `policy`, and calls no worker in other steps.

    The traces come back to the controller, because `log_folder` need not be shared between nodes.
    """

    def __init__(
        self, policy: Policy, steps: Collection[int], state: TrainState[Any], log_folder: Path
    ) -> None:
        self._policy = policy
        self._steps = steps
        self._folder = log_folder / "traces"
        self._is_tracing = False
        first, last = state.step + 1, state.last_step
        if outside := [step for step in steps if not first <= step <= last]:
            log.warning(
                "logger.profile_steps has %s, but only steps %d to %d remain.", outside, first, last
            )

    def tracing(self, steps: Iterable[int]) -> Iterator[int]:
        """Yield each of `steps`. A chosen one is traced until the next is asked for."""
        for step in steps:
            self._is_tracing = step in self._steps
            if self._is_tracing:
                results(self._policy.on_all(PolicyWorker.start_trace))
            yield step
            if self._is_tracing:
                self._is_tracing = False
                self._write(step, results(self._policy.on_all(PolicyWorker.finish_trace)))

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Mark the `with` statement in every worker's trace, if the step is being traced."""
        if self._is_tracing:
            results(self._policy.on_all(PolicyWorker.begin_phase, name))
        yield
        if self._is_tracing:
            results(self._policy.on_all(PolicyWorker.end_phase))

    def _write(self, step: int, traces: list[bytes]) -> None:
        folder = self._folder / f"step_{step}"
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            for rank, trace in enumerate(traces):
                (folder / f"rank_{rank}.json.gz").write_bytes(trace)
        log.info("The traces of step %d are in %s.", step, folder)
