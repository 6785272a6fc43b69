"""pass@k, cons@k, the intervals and the paired test equal values that were worked out apart."""

import random
from collections import Counter
from fractions import Fraction
from itertools import combinations
from statistics import mean

import numpy as np
import pytest

from nemo_rl.evaluation.estimators import cons_at_k, pass_at_k
from nemo_rl.evaluation.uncertainty import paired_interval, paired_p_value, wilson_interval


@pytest.mark.parametrize(
    ("samples", "passed", "k", "expected"),
    [
        (4, 1, 1, 1 / 4),
        (4, 1, 2, 1 / 2),  # Three of the six pairs hold the right sample.
        (4, 2, 2, 5 / 6),  # Only one pair is all wrong.
        (5, 2, 3, 9 / 10),
        (10, 3, 5, 11 / 12),  # 1 - 21 / 252
        (8, 0, 8, 0),
        (8, 1, 8, 1),
        (2000, 1, 1000, 1 / 2),  # Both binomials are beyond the range of a float.
    ],
)
def test_pass_at_k(samples, passed, k, expected):
    assert pass_at_k(samples, passed, k) == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize(
    ("passed", "wrong_votes", "k", "expected"),
    [
        (2, (1, 1), 4, 1),  # Two votes beat one and one.
        (2, (3,), 5, 0),
        (2, (2,), 4, 1 / 2),  # A tie is broken at random.
        (1, (1, 1, 1), 4, 1 / 4),
        (2, (2,), 3, 1 / 2),  # The right answer wins if a wrong sample is left out.
        (2, (1, 1), 3, 2 / 3),  # Two triples win, and two are ties of three.
        (3, (2,), 3, 7 / 10),
        (1, (3,), 1, 1 / 4),
        (0, (4,), 2, 0),
        (4, (), 2, 1),
    ],
)
def test_cons_at_k(passed, wrong_votes, k, expected):
    assert cons_at_k(passed, wrong_votes, k) == pytest.approx(expected, abs=1e-12)


def share_of_the_win(answers):
    votes = Counter(answers)
    winners = [answer for answer in votes if votes[answer] == max(votes.values())]
    return Fraction("R" in winners, len(winners))


def test_both_are_the_mean_over_every_choice_of_k_samples():
    draw = random.Random(0)
    for _ in range(100):
        answers = draw.choices("RRabbcd", k=draw.randint(1, 8))
        k, passed = draw.randint(1, len(answers)), answers.count("R")
        wrong = tuple(Counter(answer for answer in answers if answer != "R").values())
        chosen = list(combinations(answers, k))
        assert cons_at_k(passed, wrong, k) == float(mean(map(share_of_the_win, chosen)))
        expected = mean("R" in subset for subset in chosen)
        assert pass_at_k(len(answers), passed, k) == pytest.approx(expected)


def rows(*values):
    """Return the arguments for rows that each have a prompt of their own."""
    return np.array(values, float), np.arange(len(values))


def against_zero(values, prompt_ids):
    return paired_interval(values, np.zeros(len(values)), prompt_ids)


@pytest.mark.parametrize(("prompts", "t"), [(6, 2.5706), (30, 2.0452), (10**5, 1.96)])
def test_the_paired_interval_has_the_quantiles_of_students_tables(prompts, t):
    margin = t / (prompts + 1) ** 0.5  # With the two added prompts, there are n + 2 values of ±1.
    interval = against_zero(*rows(*[-1, 1] * (prompts // 2)))
    assert interval == pytest.approx((-margin, margin), abs=1e-4)


@pytest.mark.parametrize(
    ("won", "expected"),
    [
        (64, (0.9091, 1)),  # 65 wins and a loss give 64/66 - 1.998 x 2/66.
        (62, (0.8662, 1)),
        (0, (-0.0431, 0.0431)),  # 1.998 x the root of 2 / (65 x 66).
    ],
)
def test_the_paired_interval_has_a_width_and_stays_possible(won, expected):
    model, ids = rows(*[1] * won, *[0] * (64 - won))
    assert against_zero(model, ids) == pytest.approx(expected, abs=1e-4)
    low, high = paired_interval(np.zeros(64), model, ids)
    assert (-high, -low) == pytest.approx(expected, abs=1e-4)


def test_a_small_steady_gain_is_not_drowned_by_the_added_prompts():
    low, high = against_zero(*rows(*[0.01, 0.02] * 32))
    assert 0.01 < low < 0.015 < high < 0.02


@pytest.mark.parametrize(("wins", "losses"), [(0.03, 0), (0.2, 0.1), (0.97, 0), (0.9, 0.03)])
def test_the_paired_interval_covers_the_true_difference_on_thirty_prompts(wins, losses):
    draw = np.random.default_rng(0)
    covered = []
    for _ in range(500):
        outcomes = draw.choice(3, 30, p=[wins, losses, 1 - wins - losses])
        low, high = paired_interval(1.0 * (outcomes == 0), 1.0 * (outcomes == 1), np.arange(30))
        covered.append(low <= wins - losses <= high)
    assert mean(covered) > 0.93


def test_a_reward_on_another_scale_gets_the_same_interval_on_that_scale():
    for values in ([1] * 30, [1] * 29 + [0]):
        low, high = wilson_interval(*rows(*values))
        scaled = wilson_interval(*rows(*(1.5 * value for value in values)))
        assert scaled == pytest.approx((1.5 * low, 1.5 * high))


def test_wilsons_interval_has_a_width_when_no_prompt_or_every_prompt_is_solved():
    assert wilson_interval(*rows(*[0] * 30)) == pytest.approx((0, 3.8415 / 33.8415), abs=1e-5)
    assert wilson_interval(*rows(*[1] * 30)) == pytest.approx((30 / 33.8415, 1), abs=1e-5)


def test_one_prompt_has_no_interval():
    assert wilson_interval(*rows(1)) is None and against_zero(*rows(1)) is None


def test_repeating_the_rows_of_a_prompt_adds_no_evidence():
    values, ids = rows(0, 0.25, 1, 1, 0.5)
    for measure in (wilson_interval, against_zero, paired_p_value):
        repeated = measure(np.tile(values, 32), np.tile(ids, 32))
        assert repeated == pytest.approx(measure(values, ids))


@pytest.mark.parametrize(("skill", "samples"), [(0.1, 1), (0.1, 16), (0.5, 4)])
def test_the_interval_covers_the_true_score_on_thirty_prompts(skill, samples):
    draw = np.random.default_rng(0)
    covered = []
    for _ in range(1000):
        chances = draw.beta(skill, 1 - skill, 30)
        low, high = wilson_interval(*rows(*draw.binomial(samples, chances) / samples))
        covered.append(low <= skill <= high)
    assert 0.92 < mean(covered) < 0.99


@pytest.mark.parametrize(
    ("differences", "expected"),
    [
        ([1] * 6 + [0] * 50, 2 / 64),
        ([-1] * 5, 2 / 32),
        ([1] * 8 + [-1] * 2, 112 / 1024),  # McNemar's exact test: 2 x (1 + 10 + 45) of 2 ** 10.
        ([0.1, 0.2, -0.3, 0.4], 10 / 16),  # Sums of size 1, 0.8, 0.6, 0.4 and 0.4, with each sign.
        ([0] * 9, 1),
    ],
)
def test_the_paired_test_is_exact_for_few_differences(differences, expected):
    assert paired_p_value(*rows(*differences)) == expected


def test_the_paired_test_samples_signs_for_many_differences():
    assert paired_p_value(*rows(*[1] * 60, *[-1] * 40)) == pytest.approx(0.0569, abs=0.005)
    assert 0 < paired_p_value(*rows(*[1] * 100)) < 1e-4
