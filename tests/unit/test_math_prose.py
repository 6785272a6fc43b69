"""The math rewards read answers that stand in sentences, in replies and in rows."""

import pytest

from nemo_rl.environments import answer_line_reward, math_reward

BOTH_REWARDS = pytest.mark.parametrize("grade", [math_reward, answer_line_reward])


def paid(grade, response, golds):
    return [gold for gold in golds if grade("", response, gold)]


@BOTH_REWARDS
@pytest.mark.parametrize(
    "statement",
    [
        "The total cost of the 3 boxes is $18.",
        "3 boxes cost $18.",
        "There are 18 ways to choose 3 people.",
        "Tom has 18 apples (2 x 9).",
        "18 to 2 decimal places.",
        "The price went from 9 to 18.",
        "After 3 days, she has 18 eggs.",
        "She earns $18 in 2 weeks.",
        "She has **18** eggs and sold 3.",
        "She needs at least 18 boxes.",
        "approximately 18 eggs, leaving 3.",
        "\nStep 1: She has 9 eggs.\nStep 2: 9*2=18.\nTherefore she makes $18.",
        "\n1. She has 9 eggs.\n2. So she makes $18.",
        "less than 20. We find x = 18.",
        "actually 18, not 20.",
        "\nFirst, she has 9 eggs. So she makes $18.",
        "not 20, it is 18.",
        "9 times 2 = 18.",
        "20 minus 2 = 18.",
        "2 less than 20, so 18.",
        "For 9 eggs she gets\n\\boxed{18}",
    ],
)
def test_a_sentence_gives_its_result_and_none_of_its_other_numbers(grade, statement):
    golds = ["1", "2", "3", "9", "18", "20"]
    assert paid(grade, f"**Final Answer:** {statement}", golds) == ["18"]


@pytest.mark.parametrize(
    "statement",
    [
        *("half of 18", "twice 18", "the square root of 18", "20% of 18", "18 plus 20"),
        *("$18$ plus $20$", "18 dollars minus 20 dollars", "18 divided by 2, which is 9"),
        *("18 less than 40, so 22", "not equal to 18", "at least 18", "18 at most", "minus 18"),
        *("18 to 20", "18 out of 20", "18. Or 20", "either **18** or 20", "18 dozen"),
        "18 plus four",
    ],
)
def test_a_number_that_words_change_or_deny_is_not_the_answer(statement):
    assert paid(math_reward, f"The answer is {statement}.", ["18", "20"]) == []
    assert paid(answer_line_reward, f"Answer: {statement}", ["18", "20"]) == []


@pytest.mark.parametrize(
    ("response", "gold"),
    [
        ("So $r = 3$, and $A = 18$.", "18"),
        ("So $x = 3$ or $y = 18$.", "3, 18"),
        ("So $x = 3$ and $x = 18$.", "3, 18"),
        (r"So $r = \boxed{3}$, and $A = \boxed{18}$.", "18"),
        (r"\boxed{3}, or maybe \boxed{18}", None),
        ("The answer is 18 - a nice number.", "18"),
        ("It is 18m long.", "18"),
        ("It weighs 18g.", "18"),
        ('{"answer": 18}', "18"),
        ('{"answer": "18", "confidence": 3}', "18"),
        ("The answer is minus 18.", "-18"),
        ("So the correct choice is **C**.", "C"),
        ("The answer is C (12).", "C"),
        ("Answer: C - Paris", "C"),
        ("The answer is C. A square has 4 sides.", "C"),
        ("The answer is C (or A).", None),
        ("The answer is A. B C D", None),
    ],
)
def test_a_reply_without_a_box_gives_one_answer(response, gold):
    assert paid(math_reward, response, sorted({"3", "18", "A", "C"} - {gold})) == []
    assert gold is None or math_reward("", response, gold) == 1


@BOTH_REWARDS
@pytest.mark.parametrize("response", [r"\boxed{Answer: 18}", r"$\boxed{\text{Answer: } 18}$"])
def test_the_answer_line_may_be_inside_a_box(grade, response):
    assert grade("", response, "18") == 1


@pytest.mark.parametrize(
    ("prompt", "equation", "reward"),
    [
        ("Find $m + n$.", "m+n = 18", 1),
        ("Then $m+n = $ ?", "m+n = 7 + 11 = 18", 1),
        ("What is $x^{2}$?", "x^2 = 18", 1),
        ("Find $m + n$.", "m+n = 18 or 19", 0),
        ("Find $m + n$.", "m-n = 18", 0),
        ("Find $m + n + p$.", "m+n = 18", 0),
        ("Find $2m + n$.", "m+n = 18", 0),
        ("If $m + n = 18$, find $mn$.", "m+n = 18", 0),
    ],
)
def test_a_reply_may_name_the_quantity_that_the_prompt_asks_for(prompt, equation, reward):
    assert math_reward(prompt, rf"\boxed{{{equation}}}", "18") == reward
    assert math_reward(prompt, f"Hence ${equation}$.", "18") == reward
    assert answer_line_reward(prompt, f"Answer: {equation}", "18") == reward


def test_restating_the_equation_to_solve_does_not_give_zero():
    for prompt in ("Solve $x^2 - 5x = 0$.", "Find the least root of $x^2 - 5x$."):
        assert math_reward(prompt, r"\boxed{x^2-5x=0}", "0") == 0


def test_named_values_stay_together_where_several_are_expected():
    assert math_reward("", "So $x = 3$ and $y = 18$.", "(3, 18)") == 1


def test_a_number_of_the_prompt_is_no_name():
    assert math_reward("Add 3 to 15.", r"\boxed{3 = 18}", "18") == 0


def test_dozens_may_be_what_is_asked_for():
    assert math_reward("How many dozens of eggs?", "She has 5 dozens.", "5") == 1


@pytest.mark.parametrize(
    ("solution", "right", "wrong"),
    [
        (r"<think>maybe \boxed{41}</think>42", "42", "41"),
        ("<think>hm\n#### 41</think>42", "42", "41"),
        ("6 times 7 is 42. The answer is 42.", "42", "6"),
        ("6 times 7 is 42.", "42", "7"),
        ("Each box holds 7.\nSix boxes hold 42 eggs.", "42", "7"),
        ("Ben has 14/2 = 7 shells\nAlan has 7*6 = 42 shells", "42", "7"),
        ("It has 2 million people. The answer is Paris.", "Paris", "2000000"),
        ("(C) The total is 12.", "C", "D"),
        ("The maximum is 5 and the minimum is 2.", "The maximum is 5 and the minimum is 2", "2"),
        ("width = 3, length = 4", "width = 3, length = 4", "4"),
        ("None of the answers is right", "None of the answers is right", "right"),
        ("It is not divisible by 3", "It is not divisible by 3", "3"),
        ("All real numbers except 3.", "All real numbers except 3", "3"),
    ],
)
def test_a_worked_solution_is_taken_for_its_final_answer(solution, right, wrong):
    assert math_reward("", rf"\boxed{{{right}}}", solution) == 1
    assert math_reward("", rf"\boxed{{{wrong}}}", solution) == 0


def test_an_expected_answer_whose_reasoning_never_closed_is_an_error():
    with pytest.raises(ValueError, match="cannot read the expected answer"):
        math_reward("", r"\boxed{41}", r"<think>maybe \boxed{41}")


@pytest.mark.parametrize(
    ("prompt", "calculation", "gold"),
    [
        ("What is 11 + 11?", "11+11", "22"),
        ("12 \N{MULTIPLICATION SIGN} 4 = ?", "12 \N{MULTIPLICATION SIGN} 4", "48"),
        ("What is 1.5 - 2?", "1.5 - 2", "-0.5"),
        (r"Evaluate $\dfrac{12}{4}$.", r"\frac{12}{4}", "3"),
        (r"Find $\sqrt{16}$.", r"\sqrt{16}", "4"),
        ("What is 1/2 + 1/3?", "1/2 + 1/3", r"\frac{5}{6}"),
        ("Simplify $2x + 3x$.", "2x + 3x", "5x"),
        ("Think first.\nFind the value of\n$$2^{5} - 2$$\nBe brief.", "2^{5} - 2", "30"),
        ("7 * 6", "7*6", "42"),
    ],
)
def test_the_questions_own_calculation_is_no_answer(prompt, calculation, gold):
    replies = [prompt, rf"\boxed{{{calculation}}}", rf"\boxed{{{calculation} = {gold}}}", gold]
    assert [math_reward(prompt, reply, gold) for reply in replies] == [0, 0, 1, 1]
    assert math_reward("Another question", replies[1], gold) == 1


def test_an_echo_of_the_prompt_is_no_answer_in_any_language():
    prompt = "Combien font 11 + 11 ?"
    assert [math_reward(prompt, reply, "22") for reply in (prompt, f"{prompt} 22")] == [0, 1]


@pytest.mark.parametrize(
    ("prompt", "reply", "gold"),
    [
        ("Which is larger, 2^3 or 3^2?", "3^2", "3^2"),
        ("Which is larger, 2^3 or 3^2?", "3^2", "9"),
        ("Pick the larger:\n2^3\n3^2", "3^2", "9"),
        ("Find the greatest common divisor of $5!$ and $7!$.", "5!", "120"),
        ("What is the largest divisor of $2^{10}$?", "2^{10}", "1024"),
        ("Find $2^{10} + 2^{10} - 4^5$.", "2^{10}", "1024"),
        ("Compute 2^{11} - 2^{10} = ?", "2^{10}", "1024"),
        ("Half of the 4 million left, so 2 million left. How many stay?", "2 million", "2000000"),
        (r"Light travels at $3 \times 10^8$ m/s. And radio?", r"3 \times 10^8", "300000000"),
        (r"If $\sin x = \frac{\sqrt{2}}{2}$, find $\cos x$.", r"\frac{\sqrt{2}}{2}", "0.707107"),
        ("What is 12^3 / 216?", "2^3", "8"),
        ("Tom ate 1/2 of it. How much is left?", "1/2", "0.5"),
        ("Which is less, -3 or 2.0?", "-3", "-3"),
        ("Which is more, -3 or 2.0?", "2.0", "2"),
        ("It keeps to 60 km/h. How fast is it?", "60 km/h", "60"),
        ("One plot has 5 m^2. And its twin?", "5 m^2", "5"),
        (r"One base angle is $30^\circ$. Find the other.", r"30^\circ", "30"),
    ],
)
def test_an_answer_may_also_stand_in_the_question(prompt, reply, gold):
    assert math_reward(prompt, rf"\boxed{{{reply}}}", gold) == 1
