"""These functions estimate pass@k and cons@k for one prompt, from `k` or more of its samples.

Each gives the exact mean over all ways to choose `k` of the samples, which is unbiased.
"""

from collections import Counter
from fractions import Fraction
from functools import lru_cache
from math import comb


def pass_at_k(samples: int, passed: int, k: int) -> float:
    """Return the chance that at least one of `k` samples passes (Chen et al. 2021)."""
    return 1 - comb(samples - passed, k) / comb(samples, k)


@lru_cache(maxsize=4096)
def cons_at_k(passed: int, wrong_votes: tuple[int, ...], k: int) -> float:
    """Return the chance that the right answer wins a vote among `k` samples.

    `passed` samples give the right answer, and `wrong_votes` has the number that give each wrong
    one. The answer with the most votes wins, and a tie is broken at random.
    """
    wrong = sum(wrong_votes)
    wins = sum(
        comb(passed, right) * _ways_not_to_beat(right, wrong_votes, k - right)
        for right in range(max(1, k - wrong), min(passed, k) + 1)
    )
    return float(wins / comb(passed + wrong, k))


def _ways_not_to_beat(right: int, wrong_votes: tuple[int, ...], wanted: int) -> Fraction:
    """Count the ways to choose `wanted` wrong samples so that no answer gets over `right` votes.

    A way in which `t` wrong answers tie with the right one counts as `1 / (1 + t)`.
    """
    ways = Counter({(0, 0): 1})  # The key is the samples chosen so far, and the ties among them.
    for votes in wrong_votes:
        if votes >= right:
            before, ways = ways, Counter()
            for (chosen, ties), count in before.items():
                for taken in range(min(right, wanted - chosen) + 1):
                    ways[chosen + taken, ties + (taken == right)] += count * comb(votes, taken)
    # The remaining answers are too rare to tie, so any choice of their samples will do.
    rare = sum(votes for votes in wrong_votes if votes < right)
    shares = (
        Fraction(count * comb(rare, wanted - chosen), 1 + ties)
        for (chosen, ties), count in ways.items()
    )
    return sum(shares, Fraction())
