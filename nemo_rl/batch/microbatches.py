"""Dividing samples into micro-batches of like size, the same number for every rank."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass
class _Bundle:
    tokens: int
    samples: list[int]


def plan_micro_batches(
    sizes: Sequence[int], reusable: Sequence[int], ranks: int, budget: int
) -> list[list[list[int]]]:
    """For each rank, the sample numbers of each of its micro-batches. Some may be empty.

    Sample i takes `sizes[i]` tokens, or `reusable[i]` fewer if it directly follows sample i - 1.
    No micro-batch passes `budget`, unless one sample does.
    """
    total = sum(sizes) - sum(reusable)
    rounds = max(1, math.ceil(total / (ranks * budget)))
    budget = max(budget, *sizes)
    while True:
        fair_share = min(budget, math.ceil(total / (ranks * rounds)))
        bins = _spread(_bundles(sizes, reusable, fair_share), ranks * rounds)
        if bins[0].tokens <= budget:
            # Ranks wait for each other in every round, so bins of like size go in the same one.
            return [[sorted(bin.samples) for bin in bins[rank::ranks]] for rank in range(ranks)]
        rounds += math.ceil(rounds / 16)


def _bundles(sizes: Sequence[int], reusable: Sequence[int], limit: int) -> list[_Bundle]:
    """Runs of neighbours that share a prompt, cut where they would pass `limit` tokens."""
    bundles: list[_Bundle] = []
    for sample, (size, reused) in enumerate(zip(sizes, reusable, strict=True)):
        if reused and bundles[-1].tokens + size - reused <= limit:
            bundles[-1].tokens += size - reused
            bundles[-1].samples.append(sample)
        else:
            bundles.append(_Bundle(size, [sample]))
    return bundles


def _spread(bundles: list[_Bundle], count: int) -> list[_Bundle]:
    """`count` bins, fullest first. Each bundle, largest first, goes into the emptiest."""
    bins: list[tuple[int, int, list[int]]] = [(0, number, []) for number in range(count)]
    for bundle in sorted(bundles, key=lambda bundle: -bundle.tokens):
        tokens, number, samples = bins[0]
        samples += bundle.samples
        heapq.heapreplace(bins, (tokens + bundle.tokens, number, samples))
    return [_Bundle(tokens, samples) for tokens, _, samples in sorted(bins, reverse=True)]
