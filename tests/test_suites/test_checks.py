"""These tests check how a script's pass marks are read and judged."""

import json
import math

import pytest

from nemo_rl.errors import UserError
from tests.test_suites.checks import Check, read_metrics

LOG = {step: {"train/loss": loss} for step, loss in enumerate([8, 2, 5, 1], start=1)}
LOG |= {0: {"validation/val_loss": 6}, 4: LOG[4] | {"validation/val_loss": 3}}


@pytest.mark.parametrize(
    ("text", "holds", "evidence"),
    [
        ("min(train/loss) > 0.5", True, "1 against 0.5"),
        ("max(train/loss) < 8", False, "8 against 8"),
        ("max(train/loss) <= 8", True, "8 against 8"),
        ("mean(train/loss) > 4", False, "4 against 4"),
        ("mean(train/loss) >= 4", True, "4 against 4"),
        ("median(train/loss) < 2e-3", False, "3.5 against 0.002"),
        ("median(train/loss, 1..3) > -1", True, "5 against -1"),
        ("min(train/loss,1..3)<2", False, "2 against 2"),
        ("mean(train/loss, 3..4) < mean(train/loss, 1..2)", True, "3 against 5"),
        ("mean(train/loss, 3..3) < mean(train/loss, 2..2)", False, "5 against 2"),
        ("mean(validation/val_loss) < 4", True, "3 against 4"),
        ("mean(validation/val_loss, 0..4) < 4", False, "4.5 against 4"),
        ("max(validation/val_loss, 1..3) < 9", False, "no step from 1 to 3 was validated"),
        ("max(validation/accuracy) < 9", False, "step 4 has no validation/accuracy"),
        ("max(train/los) < 9", False, "step 1 has no train/los"),
        ("min(train/loss) < max(train/loss, 0..1)", False, "step 0 has no train/loss"),
    ],
)
def test_verdicts_worked_by_hand(text, holds, evidence):
    assert Check.parse(text, steps=4).verdict(LOG) == (holds, evidence)


@pytest.mark.parametrize("statistic", ["min", "max", "mean", "median"])
@pytest.mark.parametrize(
    "line", [{}, {"train/loss": None}, {"train/loss": math.nan}, {"train/loss": -math.inf}]
)
def test_one_step_without_a_finite_value_fails_any_check_that_covers_it(statistic, line):
    log = LOG | {2: line}
    holds, evidence = Check.parse(f"{statistic}(train/loss) < 9", 4).verdict(log)
    assert not holds and "step 2" in evidence
    assert Check.parse(f"{statistic}(train/loss, 3..4) < 9", 4).verdict(log)[0]


@pytest.mark.parametrize(
    "text",
    [
        "mean(train/loss)",
        "mean(train/loss) == 1",
        "0 < mean(train/loss) < 1",
        "sum(train/loss) < 1",
        "mean(train/loss) < nan",
        "mean(train/loss) < 1 + 1",
        "mean(train/loss, 3..2) < 1",
        "mean(train/loss, 3..5) < 1",
    ],
)
def test_a_check_that_cannot_be_read_is_refused(text):
    with pytest.raises(UserError, match=r"train/loss|nan|1 \+ 1"):
        Check.parse(text, steps=4)


@pytest.mark.parametrize(
    ("full", "short"),
    [("1..200", "1..6"), ("1..20", "1..1"), ("151..200", "5..6"), ("0..0", "0..0")],
)
def test_a_range_keeps_its_fraction_of_a_shorter_run(full, short):
    text = "min(a, {0}) < max(a, {0})"
    assert str(Check.parse(text.format(full), 200).shrunk(200, 6)) == text.format(short)


@pytest.mark.parametrize(
    ("parts", "joined"),
    [
        ({1: [1, 2, 3], 2: [], 3: [3, 4]}, {1: 1, 2: 1, 3: 3, 4: 3}),
        ({999: [1, 2], 1000: [2]}, {1: 999, 2: 1000}),
        # A run that started afresh does not borrow the later steps of an earlier one.
        ({1: [0, 1, 2, 3], 2: [0, 1]}, {0: 2, 1: 2}),
    ],
)
def test_parts_are_joined_and_the_later_one_wins(tmp_path, parts, joined):
    for part, steps in parts.items():
        lines = [json.dumps({"step": step, "part": part}) for step in steps]
        (tmp_path / f"exp_{part:03}").mkdir()
        (tmp_path / f"exp_{part:03}/metrics.jsonl").write_text("\n".join([*lines, '{"step": 9, ']))
    assert {step: line["part"] for step, line in read_metrics(tmp_path).items()} == joined
