"""This module measures how long the scoring of one training step will take."""

import math
import time
from collections.abc import Callable, Sequence
from itertools import cycle, islice
from typing import NamedTuple

from nemo_rl.diagnostics.audit.trials import Group, RowTrials

_PATIENCE_SECONDS = 5
_GROWTH = 4


class StepTime(NamedTuple):
    """This is the time that a step's samples take to score."""

    seconds: float
    samples: int
    timed_samples: int
    """If this is less than `samples`, `seconds` was scaled up from the time of this many."""


def step_groups(rows: Sequence[RowTrials], prompts: int, group_size: int) -> list[Group]:
    """Return as many groups as a step has, made of the probes of the rows in rotation."""
    groups = []
    for number, row in enumerate(islice(cycle(rows), prompts)):
        trials = list(filter(None, row.values()))
        start = number * group_size
        replies = [trials[index % len(trials)].reply for index in range(start, start + group_size)]
        groups.append(Group(trials[0].prompt, replies))
    return groups


def time_step(
    score: Callable[[Sequence[Group]], object],
    groups: Sequence[Group],
    clock: Callable[[], float] = time.perf_counter,
) -> StepTime:
    """Time `score` on more and more of a step's groups, and scale up if all would take too long.

    Calls run at the same time, so the time grows with their number only once all processes or
    connections are busy. Scaling up is right only from there on.
    """
    group_size = len(groups[0].replies)
    count = 1
    previous = math.inf
    while True:
        began = clock()
        score(groups[:count])
        seconds = clock() - began
        is_saturated = seconds > previous * _GROWTH * 3 / 4
        if count == len(groups) or (is_saturated and seconds > _PATIENCE_SECONDS):
            whole = seconds * len(groups) / count
            return StepTime(whole, len(groups) * group_size, count * group_size)
        count = min(count * _GROWTH, len(groups))
        previous = seconds
