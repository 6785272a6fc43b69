"""MATH-500, AIME 2025 and GPQA are read from local rows that have their columns."""

import csv
from collections import Counter

import pytest

from fixtures import tiny
from nemo_rl.config.data import SourceConfig
from nemo_rl.data.chat.columns import Columns
from nemo_rl.data.sources.rows import read_rows
from nemo_rl.environments import math_reward
from nemo_rl.environments.builtin.multiple_choice import MultipleChoice
from nemo_rl.errors import UserError

GPQA_COLUMNS = ["Question", "Correct Answer", *(f"Incorrect Answer {n}" for n in (1, 2, 3))]


def problems(name, path):
    source = SourceConfig(dataset_name=name, data_path=str(path))
    read = [Columns(source).problem(row, where) for where, row in read_rows(source)]
    return [(messages[-1]["content"], answer) for messages, answer in read]


def write_gpqa(path, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([GPQA_COLUMNS, *rows])
    return path


@pytest.mark.parametrize(
    ("name", "row", "answer"),
    [
        ("MATH-500", {"solution": "It is half.", "answer": r"\frac{1}{2}"}, r"\frac{1}{2}"),
        ("math500", {"answer": "3", "level": 2}, "3"),
        ("AIME 2025", {"problem_idx": 1, "answer": 70}, "70"),
    ],
)
def test_a_math_set_gives_its_problem_and_its_final_answer(tmp_path, name, row, answer):
    path = tiny.write_rows(tmp_path / "rows.jsonl", [{"problem": "How much?"} | row])
    assert problems(name, path) == [("How much?", answer)]


@pytest.mark.parametrize("name", ["GPQA", "gpqa_diamond"])
def test_gpqa_lists_its_options_in_an_order_that_gives_nothing_away(tmp_path, name):
    rows = [[f"Why {n}?\n", " the right\none\n", "wrong", "4", "worse"] for n in range(200)]
    read = problems(name, write_gpqa(tmp_path / "gpqa.csv", rows))
    for number, (prompt, letter) in enumerate(read):
        question, _, *options = prompt.splitlines()
        assert question == f"Why {number}?" and f"{letter}. the right one" in options
        assert [option[:3] for option in options] == ["A. ", "B. ", "C. ", "D. "]
    assert all(35 < Counter(letter for _, letter in read)[letter] < 65 for letter in "ABCD")
    assert problems(name, write_gpqa(tmp_path / "last.csv", rows[-2:])) == read[-2:]


@pytest.mark.parametrize("reward", [math_reward, MultipleChoice()])
def test_gpqa_pays_only_the_right_letter(tmp_path, reward):
    path = write_gpqa(tmp_path / "gpqa.csv", [["Why?", "right", "one", "two", "three"]])
    ((prompt, answer),) = problems("GPQA", path)
    for form in (r"So \boxed{{{}}}", "The answer is ({})."):
        assert [x for x in "ABCD" if reward(prompt, form.format(x), answer)] == [answer]


def test_a_gpqa_row_without_an_option_is_named(tmp_path):
    path = write_gpqa(tmp_path / "gpqa.csv", [["Why?", "right", "one", "", "three"]])
    with pytest.raises(UserError, match=r"gpqa.csv, line 2: .*Incorrect Answer 2"):
        problems("GPQA", path)
