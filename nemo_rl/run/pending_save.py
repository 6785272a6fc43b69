"""A pending save is a checkpoint that is being completed while training goes on."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future

from nemo_rl.checkpoint.disk import writing
from nemo_rl.checkpoint.store import CheckpointStore
from nemo_rl.cluster.actors import Pending, results

log = logging.getLogger(__name__)


class PendingSave:
    """This completes the staged checkpoint of `step`, on a thread of its own.

    The thread waits for the workers' `writes`, calls `add_files`, and publishes the checkpoint. So
    the checkpoint is published as soon as it is whole, however long the present step takes. If
    anything fails, nothing is published, and `wait` raises the error.
    """

    def __init__(
        self,
        store: CheckpointStore,
        step: int,
        writes: Sequence[Pending[None]],
        add_files: Callable[[], None],
    ) -> None:
        self._step = step
        self._store = store
        self._writes = writes
        self._add_files = add_files
        self._began = time.monotonic()
        self._abandoned = False
        self._seconds: Future[float] = Future()
        # The thread is a daemon, since the writes of a worker that hangs are never answered.
        threading.Thread(target=self._complete, name="saving", daemon=True).start()

    @property
    def done(self) -> bool:
        """It is true if the checkpoint has been published, or has failed."""
        return self._seconds.done()

    @property
    def seconds(self) -> float:
        """This is how long the save has taken so far, or in all if it has been published."""
        if self.done and not self._seconds.exception():
            return self._seconds.result()
        return time.monotonic() - self._began

    def wait(self) -> None:
        """Block until the checkpoint has been published."""
        results(self._writes)  # Unlike the thread's wait, this one notices a hang.
        self._seconds.result()

    def abandon(self) -> None:
        """Keep the checkpoint from being published, so that its folder may be deleted."""
        self._abandoned = True

    def _complete(self) -> None:
        try:
            results(self._writes)
            with writing(self._store.folder):
                if not self._abandoned:
                    self._add_files()
                if not self._abandoned:
                    self._store.publish(self._step)
                    log.info("Saved step %d.", self._step)
        except BaseException as error:
            self._seconds.set_exception(error)
        else:
            self._seconds.set_result(time.monotonic() - self._began)
