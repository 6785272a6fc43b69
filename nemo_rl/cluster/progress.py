"""This module tells the user which actors are still starting, since that can take minutes."""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Sequence

from nemo_rl.cluster.actors import Pending, results
from nemo_rl.cluster.hang_report import abridged

log = logging.getLogger(__name__)

_PERIOD_SECONDS = 30.0


def wait_for_start(calls: Sequence[Pending[None]]) -> None:
    """Wait as `results` does, and keep logging the actors that have not answered."""
    began, ended = time.monotonic(), threading.Event()

    def report() -> None:
        while not ended.wait(_PERIOD_SECONDS):
            if waiting := _unanswered(calls):
                log.info("After %.0f s, still waiting for %s.", time.monotonic() - began, waiting)

    reporter = threading.Thread(target=report, daemon=True)
    reporter.start()
    try:
        results(calls)
    finally:
        ended.set()
        reporter.join()


def _unanswered(calls: Sequence[Pending[None]]) -> str:
    actors = defaultdict(list)
    for call in calls:
        if not call.future.done():
            actors[call.method].append(call.actor)
    return " and ".join(f"{abridged(labels)} ({method})" for method, labels in actors.items())
