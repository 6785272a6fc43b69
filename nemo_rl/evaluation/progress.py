"""This module reports an evaluation's progress in whole lines, which also suit a job's log file."""

import logging
import math
import time
from datetime import timedelta

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 10


class Progress:
    """This logs the first and the last row that ends, and some in between."""

    def __init__(self, label: str, done: int, total: int) -> None:
        self._label = label
        self._resumed = self._done = done
        self._total = total
        self._errors = 0
        self._began = time.monotonic()
        self._last_line = -math.inf

    def advance(self, reward_errors: int) -> None:
        """Count one more row, on `reward_errors` of whose samples the reward failed."""
        self._done += 1
        self._errors += reward_errors
        now = time.monotonic()
        left = self._total - self._done
        if left and now - self._last_line < _SECONDS_BETWEEN_LINES:
            return
        elapsed, ended = now - self._began, self._done - self._resumed
        cells = [f"{self._label}: {self._done}/{self._total} rows", f"{_clock(elapsed)} so far"]
        if left and ended > 1:  # Rows are sampled together, so the first says little of the rate.
            cells.append(f"about {_clock(elapsed / ended * left)} left")
        if self._errors:
            cells.append(f"{self._errors} reward errors")
        log.info("%s", " | ".join(cells))
        self._last_line = now


def _clock(seconds: float) -> timedelta:
    return timedelta(seconds=round(seconds))
