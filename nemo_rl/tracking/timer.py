"""This module measures where a step's time goes."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext


class Timer:
    """A timer adds up, by name, the seconds spent inside each `with timer(name):` statement.

    Each such statement also enters `mark(name)`, which lets a profiler show the same phases.
    """

    def __init__(self, mark: Callable[[str], AbstractContextManager[object]] = nullcontext) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self.marking = mark
        """`with timer.marking(name):` shows a phase to the profiler, and does not time it."""

    @contextmanager
    def __call__(self, name: str) -> Iterator[None]:
        with self.marking(name):
            start = time.perf_counter()
            yield
            self.seconds[name] += time.perf_counter() - start
