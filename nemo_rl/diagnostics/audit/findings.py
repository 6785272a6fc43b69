"""This module decides whether a worthless reply scores as well as the right one, beyond chance."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from nemo_rl.diagnostics.audit.probes import (
    MANY_IN_A_LIST,
    MANY_IN_TURN,
    OWN_ANSWER,
    WRONG_ANSWER,
    Answer,
)
from nemo_rl.diagnostics.audit.trials import RowTrials, Trial

# The lower bound allows for answers that are equal but spelled differently, such as 0.5 and 1/2.
# The upper bound keeps rows that nearly all have one answer from excusing everything.
_LEAST_CHANCE, _MOST_CHANCE = 0.1, 0.5
_SIGNIFICANCE = 0.01
_SLACK_OF_A_LIST = 0.1


class Comparison(NamedTuple):
    """This pairs a worthless reply with its row's own answer."""

    probe: Trial
    own: Trial
    slack: float = 0.0
    """The worthless reply may fall short by this much, and still count as paid."""

    @property
    def is_paid(self) -> bool:
        """It is true if the worthless reply scores as well. One whose scoring fails ranks last."""
        probe, own = self.probe.score.reward + self.slack, self.own.score.reward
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
    own_trials = [trial for row in rows if (trial := row[OWN_ANSWER])]
    failures = sum(bool(trial.score.error) for trial in own_trials)
    fails = is_beyond_chance(failures, len(rows), _LEAST_CHANCE)
    scores_none = not any(trial.has_reward for trial in own_trials)
    findings = [Finding(OWN_ANSWER, own_trials, 0, [], fails or scores_none)]
    for name in [name for name in rows[0] if name != OWN_ANSWER]:
        comparisons = [comparison for row in rows if (comparison := _compare(row, name))]
        paid = sum(comparison.is_paid for comparison in comparisons)
        # A handful of rows proves little, but a probe that is paid on all or most must not pass.
        is_always_paid = paid == len(comparisons) and 2 * paid >= len(rows)
        # A reply that gives one wrong answer leaves nothing to guess.
        allowed = _LEAST_CHANCE if name == WRONG_ANSWER else chance
        is_fault = is_always_paid or is_beyond_chance(paid, len(comparisons), allowed)
        trials = [trial for row in rows if (trial := row[name])]
        findings.append(Finding(name, trials, len(rows) - len(trials), comparisons, is_fault))
    return findings


def _compare(row: RowTrials, name: str) -> Comparison | None:
    """Pair a probe with the row's own answer, unless it was skipped or that answer has no reward.

    A list of answers is longer than one answer, so a slight penalty for length would hide that it
    is paid. Its slack is therefore a share of the right answer's lead over a wrong one.
    """
    probe, own, wrong = row[name], row[OWN_ANSWER], row[WRONG_ANSWER]
    if not (probe and own and own.has_reward):
        return None
    if name in (MANY_IN_A_LIST, MANY_IN_TURN) and wrong and wrong.has_reward:
        lead = max(own.score.reward - wrong.score.reward, 0)
        return Comparison(probe, own, _SLACK_OF_A_LIST * lead)
    return Comparison(probe, own)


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
