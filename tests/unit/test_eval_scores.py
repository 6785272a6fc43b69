"""A set's results follow from its samples, and a missing reward never raises them."""

import numpy as np
import pytest

from nemo_rl.config.eval_run import EvalRun
from nemo_rl.config.load import QUICK_START, load_config
from nemo_rl.evaluation.results import ValidationSet, build_results
from nemo_rl.evaluation.sampling import SamplingPlan
from nemo_rl.evaluation.scores import Grader
from nemo_rl.evaluation.table import describe
from nemo_rl.sampling import Sampling

MATH = "data.default.env_name=math"
OWN = ("data.default.env_name=python", "env.python.reward=mine.py:score")
WEIGHTED = (
    "data.default.env_name=mixed",
    "env.mixed.rewards=[{path: f.py:tidy, weight: 1}, {path: math, weight: 0.1}]",
)


def sample(reward, response="", **others):
    return {
        "prompt": "Which?\nA. one\nB. two\nC. three",
        "response": response,
        "answer": "7",
        "reward": reward,
        "rewards": {},
        "reward_error": None,
        "unscored": False,
        "response_tokens": 3,
        "truncated": False,
    } | others


FAILED, UNSCORED = sample(0, reward_error="timed out"), sample(0, unscored=True)


def results_of(*models, overrides=(MATH,)):
    """Score each model's groups of samples. A group of None stands for a row that was dropped."""
    config = load_config(
        QUICK_START, [*overrides, *["eval.baseline=b"][: len(models) - 1]], EvalRun
    )
    grader = Grader(config.data.scored_sources[0].environment, config)
    rows = np.arange(len(models[0]))
    plan = SamplingPlan(len(models[0][0]), Sampling())
    grades = [
        {row: [*map(grader.grade, group)] for row, group in enumerate(groups) if group}
        for groups in models
    ]
    return build_results(config, [ValidationSet("s", rows.tolist(), rows, plan, grader)], grades)


def scores_of(groups, *overrides):
    return results_of(groups, overrides=overrides or (MATH,))["sets"]["s"]


def boxed(*answers):
    return [sample(float(answer == "7"), rf"So \boxed{{{answer}}}.") for answer in answers]


def test_the_scores_of_three_prompts_are_those_worked_by_hand():
    groups = [boxed("7", "7", "1", "2"), boxed("7", "3", "3", "3"), boxed("1", "1", "2", "3")]
    scores = scores_of(groups, MATH, "eval={num_tests_per_prompt: 4, k_value: 3, metric: cons@k}")
    assert scores["prompts"] == 3
    assert scores["mean_reward"] == scores["pass@1"] == pytest.approx(3 / 12)
    assert scores["pass@3"] == pytest.approx((1 + 3 / 4 + 0) / 3)
    assert scores["score"] == scores["cons@3"] == pytest.approx((2 / 3 + 0 + 0) / 3)


@pytest.mark.parametrize(
    ("reward", "same", "different"),
    [
        (
            "math",
            [r"\boxed{0.5}", r"\boxed{\dfrac{1}{2}}", "The answer is 1/2"],
            ["1", "-1", "0.1"],
        ),
        (
            "math",
            [r"\boxed{1,000}", r"\boxed{1000.0}", r"\boxed{1000 \text{ cm}}"],
            ["1", "2", "3"],
        ),
        (
            "answer_line",
            ["Answer: 3", "1\nAnswer: 3.", "Answer: $3$"],
            ["Answer: 1", "Answer: 2", "3"],
        ),
        ("first_integer", ["3", "3.0 or 4", "It is 3"], ["1", "2", "3"]),
        ("multiple_choice", ["B", "Answer: (B)", r"\boxed{B}"], ["A", "B", "none"]),
        ("exact_match", ["Paris", "paris", "Answer: Paris"], ["Paris", "Rome", "Bern"]),
    ],
)
def test_spellings_of_one_wrong_answer_vote_together(reward, same, different):
    groups = [
        [sample(1), sample(1), *(sample(0, text) for text in texts)] for texts in (same, different)
    ]
    overrides = ("data.default.env_name=e", f"env.e.rewards=[{{path: {reward}}}]")
    assert [scores_of([group], *overrides)["cons@5"] for group in groups] == [0, 1]


def test_wrong_answers_that_cannot_be_told_apart_vote_together():
    results = results_of([boxed("7", "7", "1", "2", "3")], overrides=OWN)
    assert results["sets"]["s"]["cons@5"] == 0 and "lower bound" in describe(results)


@pytest.mark.parametrize("worst", [0, -1])
@pytest.mark.parametrize(
    ("group", "key", "note"),
    [
        ([FAILED, FAILED], "reward_errors", "The reward failed on 2 sample(s)"),
        ([UNSCORED, UNSCORED], "unscored_samples", "No reward applied to 2 sample(s)"),
        (None, "dropped_prompts", "1 prompt(s) were too long"),
    ],
)
def test_a_missing_reward_scores_like_the_worst_reply_and_is_reported(worst, group, key, note):
    first = [sample(1), sample(worst)]
    results = results_of([first, group], overrides=OWN)
    scores, if_wrong = results["sets"]["s"], scores_of([first, [sample(worst)] * 2], *OWN)
    for metric in ("prompts", "mean_reward", "pass@1", "pass@2", "cons@2"):
        assert scores[metric] == if_wrong[metric]
    assert scores[key] and note in describe(results)


def test_a_missing_reward_does_not_pass_a_threshold_of_zero():
    assert (
        scores_of([[FAILED, sample(0), sample(-1)]], *OWN, "eval.correct_threshold=0")["pass@1"]
        == 1 / 3
    )


def test_weighted_rewards_pass_at_full_marks_or_by_the_one_that_is_named():
    terms = [(1, 1), (1, 0), (0, 1), (1, None)]
    group = [
        sample(tidy + 0.1 * (math or 0), rewards={"tidy": tidy, "math": math})
        for tidy, math in terms
    ]
    assert scores_of([group], *WEIGHTED)["pass@1"] == 2 / 4  # Math does not apply to the last.
    assert scores_of([group], *WEIGHTED, "eval.correct_reward=math")["pass@1"] == 2 / 4
    assert scores_of([group], *WEIGHTED, "eval.correct_threshold=1")["pass@1"] == 3 / 4
    assert scores_of([[*group, FAILED]], *WEIGHTED)["reward/math"] == 2 / 4


@pytest.mark.parametrize(
    ("gained", "p_value", "verdict"),
    [(5, 2 / 32, "could be chance"), (6, 2 / 64, "is higher than the baseline's, beyond chance")],
)
def test_a_baseline_is_compared_prompt_by_prompt(gained, p_value, verdict):
    """The two models' own intervals overlap widely, so only pairing can show the gain."""
    model, baseline = (
        [[sample(float(row < solved))] for row in range(40)] for solved in (20 + gained, 20)
    )
    results = results_of(model, baseline)
    gap = results["differences"]["s"]["pass@1"]
    assert (gap["difference"], gap["p_value"]) == (gained / 40, p_value)
    assert gap["could_be_chance"] == (p_value > 0.05) and verdict in describe(results)
    assert results["baseline"]["sets"]["s"]["pass@1"] == 0.5


def test_a_gain_on_every_prompt_is_not_printed_as_certain():
    table = describe(results_of([[sample(1)]] * 64, [[sample(0)]] * 64))
    assert "+1.000 [+0.909, +1.000]  < 0.001" in table and "(+1.000, p < 0.001)" in table


def test_a_failure_cannot_beat_the_baselines_negative_reward():
    results = results_of([[FAILED], [sample(1)]], [[sample(-1)], [sample(1)]], overrides=OWN)
    assert results["differences"]["s"]["mean_reward"]["difference"] == 0


@pytest.mark.parametrize(
    ("terms", "passes"),
    [
        ({"math": 1, "code": None, "length": 0}, True),
        ({"math": None, "code": 1, "length": 0}, True),
        ({"math": None, "code": 0.5, "length": 0}, False),
        ({"math": 0, "code": 1, "length": None}, False),
        ({"math": None, "code": None, "length": 0}, False),
    ],
)
def test_full_marks_leave_out_the_rewards_that_do_not_apply(terms, passes):
    weights = {"math": 1, "code": 2, "length": -1}
    listed = ", ".join(f"{{path: f.py:{name}, weight: {weights[name]}}}" for name in weights)
    reward = sum(weights[name] * value for name, value in terms.items() if value is not None)
    overrides = ("data.default.env_name=mixed", f"env.mixed.rewards=[{listed}]")
    assert scores_of([[sample(reward, rewards=terms)]], *overrides)["pass@1"] == passes
