"""Seeded searches find no wrong answer that the math rewards pay, and no right one they miss."""

import random
from decimal import Decimal
from fractions import Fraction
from itertools import permutations

import pytest

from nemo_rl.environments import answer_line_reward, math_reward

REPLIES = [
    (math_reward, r"First 3 + 4 = 7, so we get \boxed{{{}}}."),
    (math_reward, "<think>Perhaps \\boxed{{{gold}}}.</think>\n\\[ \\fbox{{{}}} \\]"),
    (math_reward, "The final answer is ${}$. It took 3 steps."),
    (answer_line_reward, "Answer: {gold}\nNo.\n**Answer:** ${}$"),
]
SEPARATORS = ["", ",", " ", "\N{THIN SPACE}", "\N{NARROW NO-BREAK SPACE}", r"\,", "{,}", r",\!"]
UNITS = ["", r" \text{ cm}", " apples", r"\,\mathrm{kg}", r"^\circ", r" \text{ square feet}"]


@pytest.fixture
def rng():
    return random.Random(0)


def check(rng, gold, right=(), wrong=()):
    for reward, guesses in ((1, right), (0, wrong)):
        for guess in guesses:
            grade, form = rng.choice(REPLIES)
            reply = form.format(guess, gold=gold)
            assert grade("", reply, gold) == reward, (gold, reply)


def spelled(rng, number):
    sign = rng.choice(["-", "\N{MINUS SIGN}"]) if number < 0 else ""
    digits = f"{abs(number):,}".replace(",", rng.choice(SEPARATORS))
    return sign + digits + rng.choice(["", ".0", ".00"])


def test_an_integer_equals_only_itself_however_it_is_grouped(rng):
    for _ in range(60):
        number = rng.choice([-1, 1]) * rng.randrange(1001, 10 ** rng.randint(4, 25))
        groups = [int(group) for group in f"{abs(number):,}".split(",")]
        near = {number + 1, -number, 10 * number, groups[0], groups[-1], sum(groups)} - {number}
        check(rng, spelled(rng, number), [spelled(rng, number) + rng.choice(UNITS)])
        for other in sorted(near):
            check(rng, spelled(rng, number), wrong=[spelled(rng, other) + rng.choice(UNITS)])
            check(rng, spelled(rng, other), wrong=[spelled(rng, number)])


def test_no_difference_is_too_small_to_count(rng):
    def forms(mantissa, power):
        plain = f"{mantissa.scaleb(power):f}"
        return [plain, f"{mantissa}e{power}", rf"{mantissa} \times 10^{{{power}}}"]

    for _ in range(40):
        mantissa, power = Decimal(rng.randrange(101, 999)).scaleb(-2), rng.randint(-60, 60)
        nudged = mantissa + Decimal(1).scaleb(-rng.randint(2, 20))
        wrong = [rng.choice(forms(nudged, power)), rng.choice(forms(mantissa, power + 1)), "0"]
        check(rng, rng.choice(forms(mantissa, power)), forms(mantissa, power), wrong)


def test_a_fraction_equals_its_mixed_number_and_its_rounding_to_six_places(rng):
    for _ in range(25):
        whole, part = rng.randint(1, 99), Fraction(rng.randint(1, 6), 7)
        value, fraction = whole + part, rf"\frac{{{part.numerator}}}{{7}}"
        right = [f"{whole}{fraction}", f"{whole} {part}", f"{float(value):.6f}"]
        wrong = [f"{whole}({fraction})", f"-{whole}{fraction}", f"{float(value) + 1e-6:.6f}"]
        check(rng, str(value), right, [*wrong, f"{float(value):.2f}", fraction])


def test_letters_are_never_dropped_from_a_product(rng):
    for _ in range(30):
        number, letters = rng.randint(2, 99), rng.sample("abcghmnprstxyz", rng.randint(1, 2))
        product = f"{number}{''.join(letters)}"
        if product.endswith(("th", "st")):  # These are ordinals.
            continue
        check(rng, product, [rf"{number} \cdot {' '.join(reversed(letters))}"], [str(number)])
        check(rng, str(number), wrong=[product])


def test_offering_several_answers_or_an_equation_earns_nothing(rng):
    hedges = ["{}, {}", r"{} \text{{ or }} {}", r"\{{{}, {}\}}", "({}, {})", r"{} \pm {}", "{}; {}"]
    hedges += ["x = {}, x = {}", "{}x + y = {}", r"{} \le x \le {}", r"{} \quad {}", "{} {}"]
    for hedge in hedges * 2:
        first, second = rng.sample(range(2, 99), 2)
        for gold in (first, second, first + second):
            check(rng, str(gold), wrong=[hedge.format(first, second)])


def test_order_counts_in_a_tuple_and_not_in_a_set(rng):
    for size in (2, 2, 2, 3, 3):
        gold, *others = (
            ", ".join(map(str, order)) for order in permutations(rng.sample(range(-999, 999), size))
        )
        check(rng, f"({gold})", [f"({gold})", gold], [*(f"({other})" for other in others), *others])
        check(rng, rf"\{{{gold}\}}", others, [f"{gold}, 1000", gold.partition(",")[0]])


def test_no_jumble_of_symbols_is_paid_for_two_different_answers(rng):
    """A policy that found such a reply could give it to every problem."""
    pieces = [*"1223x=,()-/^ ", r"\pm", r"\infty", r"\frac{0}{0}", r"\text{ or }", r"\approx", "<"]
    pieces += [r"\in", r"\mathbb{R}", r"\boxed{2}", r"\boxed{3}", "0.000000", "_", r"\cup", "e"]
    for _ in range(300):
        jumble = "".join(rng.choices(pieces, k=rng.randint(1, 5)))
        paid = [
            gold for gold in ("0", "1", "2", "3") if math_reward("", rf"\boxed{{{jumble}}}", gold)
        ]
        assert len(paid) <= 1, jumble
