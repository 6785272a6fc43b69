"""This module turns the samples of a validation set into its scores.

Nothing is left out of a score. A sample whose reward failed or did not apply, and a row that was
too long to be sampled, count as wrong and get the lowest reward.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Literal

import numpy as np

from nemo_rl.config.rollout_run import RolloutRun
from nemo_rl.evaluation.estimators import cons_at_k, pass_at_k
from nemo_rl.evaluation.sampling import Record
from nemo_rl.evaluation.votes import vote_reader

# A weighted sum such as 0.7 + 0.2 + 0.1 may round to just below its threshold.
_ROUNDING = 1e-9


@dataclass(frozen=True, slots=True)
class Grade:
    """A grade is all that the scores need to know of one sample."""

    status: Literal["scored", "failed", "unscored", "dropped"]
    reward: float = 0.0
    passed: bool = False
    vote: object = None
    """This is the answer of a sample that did not pass, or None if that is unknown."""
    terms: Mapping[str, float | None] = field(default_factory=dict)
    tokens: int = 0
    truncated: bool = False


class Grader:
    """The grader decides which samples of one environment pass, and reads the others' answers."""

    def __init__(self, env_name: str, config: RolloutRun) -> None:
        own = config.env.own.get(env_name)
        weights = {term.display_name: term.weight for term in own.rewards} if own else {}
        self.term = config.eval.correct_reward if config.eval.correct_reward in weights else None
        """If this is set, that term must reach `threshold`, and otherwise the whole reward must."""
        self.threshold = 1.0
        self.full_marks: dict[str, float] = {}
        """If a sample needs full marks, this holds each term's part of `threshold`."""
        if config.eval.correct_threshold is not None:
            self.threshold = config.eval.correct_threshold
        elif own and not self.term:
            self.full_marks = {name: max(weight, 0) for name, weight in weights.items()}
            self.threshold = (1.0 if own.gives_reward else 0.0) + sum(self.full_marks.values())
        self.read_vote = vote_reader(env_name, config.env)

    def grade(self, record: Record) -> Grade:
        tokens, truncated = record["response_tokens"], record["truncated"]
        if record["reward_error"] or record["unscored"]:
            status: Literal["failed", "unscored"] = (
                "failed" if record["reward_error"] else "unscored"
            )
            return Grade(status, tokens=tokens, truncated=truncated)
        passed = self._passes(record["reward"], record["rewards"])
        vote = self.read_vote(record) if self.read_vote and not passed else None
        return Grade("scored", record["reward"], passed, vote, record["rewards"], tokens, truncated)

    def _passes(self, reward: float, terms: Mapping[str, float | None]) -> bool:
        """Say whether a sample passes. Full marks leave out the terms that do not apply to it."""
        omitted = sum(self.full_marks.get(name, 0) for name in terms if terms[name] is None)
        if omitted and omitted >= self.threshold - _ROUNDING:
            return False  # Only penalties apply, so nothing says that the sample is right.
        deciding = terms.get(self.term) if self.term else reward
        return deciding is not None and deciding >= self.threshold - omitted - _ROUNDING


def lowest_reward(groups: Iterable[Sequence[Grade]]) -> float:
    """Return what a sample without a reward counts as: 0, or the lowest reward if that is less."""
    return min(0.0, min(grade.reward for group in groups for grade in group))


def score_rows(groups: Sequence[Sequence[Grade]], k: int, lowest: float) -> dict[str, np.ndarray]:
    """Return `mean_reward`, pass@1, pass@K and cons@K, each with one value for each group."""
    scores = defaultdict(list)
    for group in groups:
        rewards = [grade.reward if grade.status == "scored" else lowest for grade in group]
        passed = sum(grade.passed for grade in group)
        # Samples with no known answer vote together, which can only lower cons@K.
        wrong_votes = Counter(grade.vote for grade in group if not grade.passed)
        of_row = {
            "mean_reward": fmean(rewards),
            "pass@1": passed / len(group),
            f"pass@{k}": pass_at_k(len(group), passed, k),
            f"cons@{k}": cons_at_k(passed, tuple(sorted(wrong_votes.values())), k),
        }
        for name, value in of_row.items():
            scores[name].append(value)
    return {name: np.array(values) for name, values in scores.items()}


def describe_set(groups: Sequence[Sequence[Grade]]) -> dict[str, float]:
    """Return what helps to judge a set's scores: lengths, and what was counted as wrong unseen."""
    grades = [grade for group in groups for grade in group]
    sampled = [grade for grade in grades if grade.status != "dropped"]
    statuses = Counter(grade.status for grade in grades)
    return {
        "avg_length": sum(grade.tokens for grade in sampled) / max(len(sampled), 1),
        "truncation_rate": sum(grade.truncated for grade in sampled) / max(len(sampled), 1),
        "reward_errors": statuses["failed"],
        "unscored_samples": statuses["unscored"],
    }


def term_means(groups: Sequence[Sequence[Grade]]) -> dict[str, float]:
    """Return the mean of each named reward, over the samples to which it applied.

    A sample with no reward at all counts as 0, or as that term's lowest value if that is less.
    """
    grades = [grade for group in groups for grade in group]
    missing = sum(grade.status != "scored" for grade in grades)
    by_term = defaultdict(list)
    for grade in grades:
        for name, value in grade.terms.items():
            if value is not None:
                by_term[name].append(value)
    return {
        f"reward/{name}": fmean(values + [min(0.0, *values)] * missing)
        for name, values in by_term.items()
    }
