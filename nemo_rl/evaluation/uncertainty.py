"""This module gives a score's confidence interval, and tests whether two models differ.

The prompt is the unit: each value is one row's score over all its samples. `prompt_ids` gives equal
numbers to rows that repeat one prompt, and those rows count as a single observation.
"""

import math
from functools import cache

import mpmath  # type: ignore[import-untyped]
import numpy as np

CONFIDENCE = 0.95
_NORMAL_QUANTILE = 1.959963984540054
_SIGN_PATTERNS = 2**14

Interval = tuple[float, float]


def score_range(*scores: np.ndarray) -> Interval:
    """Return the range from 0 to 1, widened to hold all of `scores`."""
    values = np.concatenate([*scores, [0, 1]])
    return float(values.min()), float(values.max())


def wilson_interval(values: np.ndarray, prompt_ids: np.ndarray) -> Interval | None:
    """Return Wilson's interval for the mean of `values`, or None if there is only one prompt.

    Unlike Student's, it stays within `score_range`, and has a width even if no prompt is solved. It
    is computed for the number of coin flips that would vary as much as the values do within that
    range. If they do not vary, that is the number of prompts.
    """
    prompts = len(np.unique(prompt_ids))
    if prompts < 2:
        return None
    lowest, highest = score_range(values)
    fractions = (values - lowest) / (highest - lowest)
    mean, variance = float(fractions.mean()), _variance_of_mean(fractions, prompt_ids)
    weight = _NORMAL_QUANTILE**2 / prompts
    if variance > 1e-20:  # Student's quantile allows for the error in the variance itself.
        flips = mean * (1 - mean) / variance
        weight = _student_quantile(prompts - 1) ** 2 / flips
    center = (mean + weight / 2) / (1 + weight)
    margin = math.sqrt(weight * mean * (1 - mean) + weight**2 / 4) / (1 + weight)
    low, high = np.interp([center - margin, center + margin], [0, 1], [lowest, highest])
    return float(min(low, values.mean())), float(max(high, values.mean()))


def paired_interval(
    model: np.ndarray, baseline: np.ndarray, prompt_ids: np.ndarray
) -> Interval | None:
    """Return an interval for the mean of `model - baseline`, or None if there is only one prompt.

    It is Student's, after adding one prompt that the model wins and one that it loses, each by the
    largest difference on any row (Bonett and Price 2012). So it has a width even if all prompts
    agree. It ends at the largest difference that `score_range` allows.
    """
    prompts = len(np.unique(prompt_ids))
    if prompts < 2:
        return None
    lowest, highest = score_range(model, baseline)
    limit = highest - lowest
    differences = model - baseline
    largest = abs(differences).max()
    if largest < 1e-9 * limit:  # The models differ only by rounding, which gives no scale.
        largest = limit
    rows = round(len(differences) / prompts)
    values = np.append(differences, np.repeat([largest, -largest], rows))
    ids = np.append(prompt_ids, np.repeat(prompt_ids.max() + np.array([1, 2]), rows))
    margin = _student_quantile(prompts - 1) * math.sqrt(_variance_of_mean(values, ids))
    return max(float(values.mean() - margin), -limit), min(float(values.mean() + margin), limit)


def paired_p_value(differences: np.ndarray, prompt_ids: np.ndarray) -> float:
    """Return how often chance alone gives a mean difference this far from 0, in either direction.

    This is the paired permutation test. If the models are alike, each prompt's difference could as
    well have had the other sign. All patterns of signs are tried if there are few enough, and
    otherwise a fixed random choice of them.
    """
    totals = np.bincount(prompt_ids, differences)
    totals = totals[totals != 0]
    observed = abs(totals.sum()) - 1e-9 * abs(totals).sum()  # Rounding must not break a tie.
    if 2 ** len(totals) <= _SIGN_PATTERNS:
        sums = np.zeros(1)
        for total in totals:
            sums = np.concatenate([sums + total, sums - total])
    else:
        sums = _randomly_signed_sums(totals)
    return float(np.mean(abs(sums) >= observed))


def _randomly_signed_sums(totals: np.ndarray) -> np.ndarray:
    """Sum `totals` under random signs. The observed sum is included, so that p is never 0."""
    random = np.random.default_rng(0)
    sums = np.zeros(_SIGN_PATTERNS)
    # Scores take few distinct values, and the signs of equal ones can be drawn together.
    for size, count in zip(*np.unique(abs(totals), return_counts=True), strict=True):
        sums += size * (2 * random.binomial(count, 0.5, _SIGN_PATTERNS) - count)
    return np.append(sums, totals.sum())


def _variance_of_mean(values: np.ndarray, prompt_ids: np.ndarray) -> float:
    """Estimate the variance of the mean, with the rows of each prompt as one cluster."""
    prompts = len(np.unique(prompt_ids))
    residuals = np.bincount(prompt_ids, values - values.mean())
    return float(prompts / (prompts - 1) * (residuals**2).sum() / len(values) ** 2)


@cache
def _student_quantile(degrees: int) -> float:
    """Return the `t` for which Student's distribution has `CONFIDENCE` between `-t` and `t`."""

    def excess(t: float) -> float:
        within = mpmath.betainc(0.5, degrees / 2, 0, t**2 / (degrees + t**2), regularized=True)
        return float(within) - CONFIDENCE

    return float(mpmath.findroot(excess, (1.9, 13), solver="bisect", tol=1e-12, verify=False))
