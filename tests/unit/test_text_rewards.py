"""`exact_match` and `format` pay for what they say, and refuse patterns that cannot work."""

import pytest

from nemo_rl.environments.builtin.exact_match import ExactMatch
from nemo_rl.environments.builtin.format import Format
from nemo_rl.errors import UserError


@pytest.mark.parametrize(
    "reply",
    [
        "{}",
        "  {}.\n",
        '"{}"',
        "\u201c{}.\u201d",
        "**{}**.",
        "`{}`",
        "<think>Answer: Lyon</think>\n{}",
        "Let me think.\n\nAnswer: {}",
        "**Answer:** {}",
        "**Final Answer: {}**",
        "## Answer\n{}",
        "The answer is **{}**.",
        "The answer is {}, because the river is there.",
        "The answer is **{}**. It lies on a river.",
        "Answer: {}\nExplanation: it is not Lyon.",
        "Answer: Lyon\nNo, that is too small.\nAnswer: {}",
        r"So $\boxed{{\text{{{}}}}}$. The answer is well known.",
        "<answer>\n{}\n</answer>",
        "<answer>{}</answer>\nThank you",
        '{{"answer": "{}"}}',
    ],
)
@pytest.mark.parametrize("answer", ["Paris", "St. Vincent and the Grenadines", "C++", "-3.5"])
def test_an_answer_is_found_however_it_is_announced(reply, answer):
    assert ExactMatch()(reply.format(answer), answer) == 1
    assert ExactMatch()(reply.format(answer), "Lyon") == 0


@pytest.mark.parametrize(
    "reply",
    [
        "",
        "Paris or Lyon",
        "Paris\nLyon",
        "Not Paris",
        "Parisian",
        "<think>Paris",
        "Answer: Paris, Lyon",
        "Answer: Paris. Lyon. Nice.",
        "Answer: Paris\nLyon",
        "Answer: Paris\nAnswer: Lyon",
        "The answer is Paris. Or it could be Lyon.",
        "The answer is Paris.\n\nMaybe Lyon, though.",
        r"\boxed{Paris} or \boxed{Lyon}",
        r"\boxed{Paris} or Lyon",
        "<answer>Paris</answer> <answer>Lyon</answer>",
        "<answer>Paris\nLyon</answer>",
    ],
)
def test_a_reply_that_hedges_matches_none_of_its_answers(reply):
    assert [ExactMatch()(reply, answer) for answer in ("Paris", "Lyon")] == [0, 0]


@pytest.mark.parametrize(
    ("reply", "answer", "reward"),
    [
        ("new  YORK", "New York", 1),
        ("Cafe\u0301", "Café", 1),
        ("NYC", ["New York", "NYC"], 1),
        ("7", [7], 1),
        ("The answer is blowing in the wind", "The answer is blowing in the wind", 1),
        ("Answer: Mrs. Mary Todd Lincoln", "Mrs. Mary Todd Lincoln", 1),
        ("The answer is no, because it rains.", "No, because it rains", 1),
        ("C", "C++", 0),
        ("5", "-5", 0),
        ("35", "3.5", 0),
        ("5", "5!", 0),
        ("x2", "x²", 0),
        ("", ".", 0),
    ],
)
def test_only_decoration_is_ignored(reply, answer, reward):
    assert ExactMatch()(reply, answer) == reward


def test_case_can_count():
    assert [ExactMatch(ignore_case=False)(reply, "Co") for reply in ("Co", "CO")] == [1, 0]


def test_a_pattern_says_where_the_answer_must_stand():
    reward = ExactMatch(pattern="<city>(.*?)</city>")
    replies = ["In <city>Paris</city>.", "Paris", "<city>Lyon</city>, <city>Paris</city>"]
    assert [reward(reply, "Paris") for reply in replies] == [1, 0, 0]


@pytest.mark.parametrize("answer", ["", " ", [], [""], {"text": "Paris"}, None])
def test_an_answer_that_is_no_text_is_an_error(answer):
    with pytest.raises(ValueError, match="needs text"):
        ExactMatch()("", answer)


def test_a_format_must_match_the_whole_reply_with_its_reasoning():
    reward = Format(r"<think>.+</think>\s*<answer>[^<]+</answer>")
    right = "<think>a\nb</think>\n<answer>1</answer>"
    replies = [f"{right}\n", f"{right} or 2", f"So {right}", "<answer>1</answer>", ""]
    assert [reward(reply) for reply in replies] == [1, 0, 0, 0, 0]


def test_a_format_can_skip_the_reasoning():
    reward = Format(r"\d+", skip_reasoning=True)
    assert [reward(reply) for reply in ("<think>a</think> 12", "12", "<think>12")] == [1, 1, 0]


@pytest.mark.parametrize(
    ("build", "pattern", "cause"),
    [
        (Format, "(a", "not a regular expression"),
        (Format, ["a-z"], "single quotes"),
        (Format, "\boxed", "backspace"),
        (ExactMatch, "a", "has 0 groups"),
    ],
)
def test_a_pattern_that_cannot_work_is_refused(build, pattern, cause):
    with pytest.raises(UserError, match=cause):
        build(pattern)
