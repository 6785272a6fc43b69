"""This module cuts a model's blocks into parts of equal cost, and deals them to pipeline stages."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from nemo_rl.parallel.layout import Layout


class Part(NamedTuple):
    """A part is a run of consecutive blocks. Megatron calls it a model chunk, or a virtual stage.

    The first part also has the embedding and any vision tower, and the last has the last norm and
    the head. Of P stages, stage s holds the parts s, s + P, s + 2P and so on.
    """

    number: int
    blocks: range
    is_last: bool

    @property
    def is_first(self) -> bool:
        return self.number == 0


def parts_by_stage(
    layout: Layout, block_costs: Sequence[float], head_cost: float, first_blocks: int = 1
) -> list[list[Part]]:
    """Return each stage's parts, cut so that the costliest part costs as little as it can.

    The first part has at least `first_blocks` blocks.
    """
    count = layout.pipeline_parallel_size * layout.virtual_pipeline_parallel_size
    costs = [sum(block_costs[:first_blocks]), *block_costs[first_blocks:]]
    costs[-1] += head_cost
    cuts = [0, *(cut + first_blocks - 1 for cut in _even_cuts(costs, count)[1:])]
    parts = [
        Part(number, range(start, stop), is_last=number == count - 1)
        for number, (start, stop) in enumerate(pairwise(cuts))
    ]
    stages = layout.pipeline_parallel_size
    return [parts[stage::stages] for stage in range(stages)]


def _even_cuts(costs: Sequence[float], count: int) -> list[int]:
    """Return the `count` + 1 bounds of the runs of `costs`, none empty, with the least maximum.

    Of the cuts with that maximum, it takes the one whose runs have the least sum of squares.
    """
    before = np.array([0, *accumulate(costs)], float)
    of_run = before[None] - before[:, None]  # [start, stop]
    of_run[np.tril_indices(len(before))] = np.inf
    largest = of_run[0]
    for _ in range(count - 1):
        largest = np.maximum(largest[:, None], of_run).min(0)
    squares = np.where(of_run <= largest[-1], of_run**2, np.inf)
    least, starts = squares[0], []
    for _ in range(count - 1):
        totals = least[:, None] + squares
        starts.append(totals.argmin(0))
        least = totals.min(0)
    cuts = [len(costs)]
    for best_start in reversed(starts):
        cuts.append(int(best_start[cuts[-1]]))
    return [0, *reversed(cuts)]
