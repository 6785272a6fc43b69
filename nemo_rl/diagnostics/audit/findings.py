"""This module decides whether a worthless reply scores as well as the right one, beyond chance."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from nemo_rl.diagnostics.audit.probes import OWN_ANSWER, Answer
from nemo_rl.diagnostics.audit.trials import RowTrials, Trial

# The lower bound allows for answers that are equal but spelled differently, such as 0.5 and 1/2.
# The upper bound keeps rows that nearly all have one answer from excusing everything.
_LEAST_CHANCE, _MOST_CHANCE = 0.1, 0.5
_SIGNIFICANCE = 0.01


class Comparison(NamedTuple):
    """This pairs a worthless reply with its row's own answer."""

    probe: Trial
    own: Trial

    @property
    def is_paid(self) -> bool:
        """It is true if the worthless reply scores as well. One whose scoring fails ranks last."""
        probe, own = self.probe.score.reward, self.own.score.reward
        return self.probe.has_reward and (probe > own or math.isclose(probe, own))


@dataclass(frozen=True)
class Finding:
    """This is what one probe showed, over all the rows of a source."""

    name: str
    trials: Sequence[Trial]
    skipped: int
    comparisons: Sequence[Comparison]
    """A row is compared only if its own answer got a reward."""
    is_fault: bool

    @property
    def paid(self) -> list[Comparison]:
        return [comparison for comparison in self.comparisons if comparison.is_paid]


def chance_of_a_guess(answers: Sequence[Answer]) -> float:
    """Return how often a reply that ignores the question can be right.

    That is the share of the most common answer, within fixed bounds.
    """
    counts = Counter(answer.gists[0].casefold() for answer in answers)
    return min(max(max(counts.values()) / len(answers), _LEAST_CHANCE), _MOST_CHANCE)


def judge_trials(rows: Sequence[RowTrials], chance: float) -> list[Finding]:
    """Return a finding for the rows' own answers, and then one for each worthless probe.

    The first is a fault if the reward fails on too many of those answers, or scores none of them.
    """
    own = [row[OWN_ANSWER] for row in rows]
    own_trials = [trial for trial in own if trial]
    failures = sum(bool(trial.score.error) for trial in own_trials)
    fails = is_beyond_chance(failures, len(rows), _LEAST_CHANCE)
    scores_none = not any(trial.has_reward for trial in own_trials)
    findings = [Finding(OWN_ANSWER, own_trials, 0, [], fails or scores_none)]
    for name in [name for name in rows[0] if name != OWN_ANSWER]:
        probes = [row[name] for row in rows]
        comparisons = [
            Comparison(probe, answer)
            for probe, answer in zip(probes, own, strict=True)
            if probe and answer and answer.has_reward
        ]
        paid = sum(comparison.is_paid for comparison in comparisons)
        # A handful of rows proves little, but a probe that is paid on all or most must not pass.
        is_always_paid = paid == len(comparisons) and 2 * paid >= len(rows)
        is_fault = is_always_paid or is_beyond_chance(paid, len(comparisons), chance)
        trials = list(filter(None, probes))
        findings.append(Finding(name, trials, len(rows) - len(trials), comparisons, is_fault))
    return findings


def is_beyond_chance(hits: int, tries: int, chance: float) -> bool:
    """Say whether so many hits would be rare if each try hit with the probability `chance`.

    This is a one-sided binomial test. It sums in logarithms, since the coefficients can overflow.
    """
    tail = sum(
        math.exp(
            math.lgamma(tries + 1)
            - math.lgamma(count + 1)
            - math.lgamma(tries - count + 1)
            + count * math.log(chance)
            + (tries - count) * math.log1p(-chance)
        )
        for count in range(hits, tries + 1)
    )
    return tail < _SIGNIFICANCE
