"""The math rewards pay the right answers and no others, in whatever way they are written."""

# ruff: noqa: RUF001

import subprocess
import sys

import pytest

from nemo_rl.environments import answer_line_reward, math_reward
from nemo_rl.environments.first_integer import first_integer_reward

# Each line is an expected answer and then guesses, with " | " between them.
RIGHT = r"""
72 | 72.0 | 072 | +72 | \$72 | \$72.00 | 72\% | 72^\circ | 72° | 72 \text{ clips} | 72 apples | 72.
72 | \textbf{72} | \mathbf{72} | \text{72 clips} | 72\,\mathrm{cm}^2 | 72 m | 72kg | 72nd | ７２
72 | x = 72 | 48 + 24 = 72 | x = 48 + 24 = 72 | \text{Total} = 72 | 8(9) | \frac{144}{2} | \{72\}
72 | \textbf{(C)}\ 72 | 72 \text{ miles per hour} | 72\text{ km/h} | \boxed{72} | x \approx 72
72 | 72 \text{ more apples} | 72 \text{ TVs} | 72^{\text{nd}} | \angle ABC = 72^\circ | €72
72 | 72 \text{ (dollars)} | 72\text{ 个} | 72 \text{ T-shirts} | \text{Total: } 72 | \$72/person
1234 | 1,234 | 1\,234 | 1 234 | 1{,}234 | 1,\!234 | 1\ 234 | \$1,234.00 | 1.234 \times 10^3
1 000 | 1000 | 1,000 | 10^3 | 1e3 | 1 thousand
5000000 | 5 \text{ million} | \$5 million | 5,000,000 \text{ dollars}
-5 | −5 | – 5 | -\$5 | \$-5 | \text{negative } 5 | -5^\circ\text{C}
1.6\times10^{-19} | 1.6e-19 | 16 \cdot 10^{-20} | 1.60 × 10⁻¹⁹ | 1.6\times10^{-19}\text{ C}
\frac{1}{3} | 0.333333 | 0.3333333333 | 0.\overline{3} | \dfrac13 | 1/3 | ⅓ | 33\frac{1}{3}\%
0.333333 | \frac13
0.30000000000000004 | 0.3
0.5 | .5 | 50\% | 50 \text{ percent} | 0{,}5 | 0,5 | 1:2 | 2^{-1} | \sin\frac{\pi}{6}
\frac12 | \sin 30^\circ
\mathbb{R} | (-\infty, \infty)
12.5\% | 0.125 | 12.5 | \frac18
2\frac{1}{2} | 2.5 | 2 1/2 | 2½ | \frac52 | 2\tfrac12
-2\frac{1}{2} | -2.5
12 | 2\binom{4}{2} | (3)(4) | 3 \times 4 | \sqrt{144} | \sqrt[3]{1728} | 2 \cdot 3!
2\sqrt{2} | \sqrt8 | 2√2 | 2*sqrt(2) | 2.828427 | \frac{4}{\sqrt2} | 2^{1.5}
1+\sqrt2 | \sqrt{3+2\sqrt2} | 1 + \sqrt{2} \approx 2.41
\frac{\pi}{2} | \pi/2 | π/2 | pi/2 | 0.5\pi | \frac12\pi \text{ radians}
4ab | 4ba | 4 a b | 2a \cdot 2b
18 m | 18 | 18\text{ meters}
5 | 5\text{ M} | 5\text{ Nm} | 5\text{ cc} | 5\text{ (cm)} | \lim_{x\to0}f(x)=5 | \text{Answer: } 5
60 | 5\text{ dozen}
\frac{x+2}{7} | f^{-1}(x)=\frac{x+2}{7}
2x | \frac{dy}{dx}=2x | dy/dx = 2x
\frac{dy}{dx}=2x | 2x
2m | 2 m | m + m | 2\text{ m}
xy | yx | x \cdot y
x^2+2x+1 | (x+1)^2 | 1+2x+x² | f(x) = (1+x)^2
3+4i | 4i+3 | 3 + 4\mathrm{i}
\ln 8 | 3\ln 2 | ln(8)
\infty | +\infty | ∞ | \text{infinity}
5 \text{ cm} | 5 | 5 cm | 5\text{ centimeters}
5\text{ cm}^2 | 5 \text{ square centimeters} | 5 cm²
\$18.90 | 18.9 | 18.90 \text{ dollars}
6 feet 2 inches | 6\text{ feet } 2\text{ inches}
2 cats, 3 dogs | 3 dogs, 2 cats
30^\circ, 60^\circ | 60, 30
52_8 | 52 | 52_{8}
4:30 \text{ p.m.} | 4:30 | 4:30 \text{ PM} | 04:30 pm
1:2:3 | 1 : 2 : 3
x=5 | 5 | 5=x | x = \frac{10}{2}
y=2x+1 | 2x+1 | y-1=2x | 2x - y + 1 = 0
2x+5y+9=0 | 4x+10y=-18 | y = -\frac{2x+9}{5}
x>2 | 2<x | (2,\infty) | x \in (2, \infty)
[1,2) | 1 \le x < 2 | \left[1, 2\right) | x \in [1,2) | x \ge 1 \text{ and } x < 2
(-\infty,1)\cup(2,\infty) | x<1 \text{ or } x>2 | (2,\infty)\cup(-\infty,1)
a<x<b | b>x>a
1,2 | 2, 1 | \{1,2\} | x=1 \text{ or } x=2 | x_1=2, x_2=1 | 1 \text{ and } 2 | x = 1, 2
\pm 2 | 2, -2 | x = \pm 2
\frac{1\pm\sqrt5}{2} | \frac{1-\sqrt5}{2}, \frac{1+\sqrt5}{2}
(1,100) | (1, 100) | 1, 100 | x=1, y=100 | y=100, x=1 | (x,y)=(1,100)
(3,\frac{\pi}{2}) | \left(3, \frac\pi2\right) | \langle 3, \pi/2 \rangle
(1,2),(4,3) | (4,3), (1,2) | \{(1,2),(4,3)\}
x=1, y=2 | y=2, x=1 | (1,2)
\emptyset | \varnothing | \{\}
\begin{pmatrix}1/2\\-3\end{pmatrix} | \begin{bmatrix} 0.5 \\ -3 \end{bmatrix}
\{x \mid x>1\} | \{ x \mid x > 1 \}
C | (C) | c | \text{C} | \textbf{(C)}\ 12 | \textbf{(C) }12 | C) 12 | C. twelve | \text{Option C}
\text{(E)} | E | \mathrm{(E)}\ -3
(C) 12 | C | 12 | (C)\ 12.0
A, C | C, A | A \text{ and } C
\text{Evelyn} | Evelyn | \text{evelyn}
no | No | \text{No.} | \textbf{no}
no solution | \text{No solution}
"""
WRONG = r"""
72 | 71 | -72 | 7.2 | 720 | 72.0000001 | 71.9999999 | 0.72 | 72x | 72ab | 72m | 72 t | 72! | 72i
72 | 71, 72 | 71 \text{ or } 72 | 72 \text{ or } 73 | 72 \text{ or more} | \pm 72 | 70 2 | 70(2)
72 | 72 \text{ million} | 72 \text{ and a half} | 72 \text{ squared} | \text{not } 72 | x > 72
72 | 1 = 72 | 2x = 72 | x + y = 72 | xy = 72 | x = 3 = 72 | x \ne 72 | (72, 72) | 72\text{ (or 73)}
72 | 72\mathrm{i} | 72\text{ab} | 72 xyz | 72 abc
72 | 72\text{万} | 72, \ldots | 72^2 | 72\pi | [71, 73] | \frac{0}{0}
0 | 1 000 | 2x+5y+9=0 | 10^{-30} | 0.0000001 | e^{-100}
0 | \frac{1}{0} | \emptyset | \pi \cdot 10^{-99}
1 000 | 0 | 1 | 1.000
234 | 1\,234 | 1 234 | 1,234
235 | 1\,234 | 1 234
1.6\times10^{-19} | 3.2\times10^{-19} | 1.6\times10^{-18} | 0 | 1.61e-19 | 1.6
0.0000001 | 0.0000004 | 0.00000011
10^{30} | 10^{30}+1 | 1.0000000000000000001e30
\sqrt2 \cdot 10^{-20} | \sqrt3 \cdot 10^{-20}
10^{-20}x | 2 \cdot 10^{-20}x
\frac13 | 0.33 | 0.333334 | \frac{333333}{1000000} | \frac13 \text{ or maybe not}
\frac12 | \frac12 @ | \frac{1}{2} + \unknown | 0.5\%
0.5\% | 0.5 | 50\%
50\% | 5000\% | 0.5\%
2\frac12 | 1 | 2
4ab | 4 | 4a | 4AB
2m | 2
\frac12 g | \frac12
3t | 3
R-r | 0 | r-R
f'(x) | f(x)
5\text{ cm} | 5\% | 5\text{ m} | 5\text{ cm}^2 | 5 kg | 5 m
\$5 | 5 \text{ cents}
5 \text{ east} | 5 \text{ west}
101_2 | 101_3
6 feet 2 inches | 2 feet 6 inches | 12
6\text{ ft } 2\text{ in} | 2\text{ ft } 6\text{ in}
2 cats, 3 dogs | 3 cats, 2 dogs
4:30 | 2:15
4:30 \text{ p.m.} | 4:30 \text{ a.m.}
1:2:3 | 1:3:2
x=5 | y=5 | 2x+3=13 | x=6 | x \ge 5 | x=x
y=2x+1 | y=2x | 0=0 | x=2y+1
2x+5y+9=0 | 0 | 2x+5y=0 | 2x+5y+9>0
x^2+y^2=-1 | x^2+y^2=-2
x>2 | x \ge 2 | x<2 | 2 | y>2 | 2x>4 | [2,\infty)
x+y>2 | -x-y>-2
(1,2) | (2,1) | [1,2] | (1,2] | \{1,2\} | 2, 1 | x=2, y=1 | x^2-3x+2<0 | 2 | (1,2,3)
(3,1] | (5,2]
[2,2] | 2
x<1 \text{ or } x>2 | x<1 \text{ and } x>2 | x>2
1,2 | 1 | 2 | 1,2,3 | 12 | 1.2 | 1, 2, \ldots | 1, 1
1,1,2 | 1,2,2
(1,100) | 1100
x=1, y=2 | x=2, y=1 | 2, 1 | 2
\begin{pmatrix}1\\2\end{pmatrix} | \begin{pmatrix}2\\1\end{pmatrix}
\begin{pmatrix}1\\2\end{pmatrix} | \begin{pmatrix}1&2\end{pmatrix}
C | D | A, C | C \text{ or } D | (C) (D) | \textbf{(D)}\ 12 | \text{(C) or (D)} | CD | \text{not C}
(C) 12 | (D) 12 | (C) 13 | 13
no | on | o \cdot n | \text{yes or no} | \text{not no} | none
listen | silent
C | (C)\ A,B,D | (C)\ A\ B\ D | (C) \text{ is wrong} | C. \text{or d}
A | (A) B, C, D
0 | \frac{dy}{dx} | \frac{d}{dx}y | \frac{\partial u}{\partial t} | \frac{dy}{dx}+y=0
\frac{dy}{dx} | 0 | \frac{dx}{dy}
\frac{dy}{dx}=2x | x=0 | \frac{dy}{dx}=3x
5 | 5\text{ dozen} | 5\text{ lakh} | 5\text{ crores} | 5\text{ quadrillion} | \$5\text{ M}
5 | \text{not: }5 | \text{at least: }5 | \text{wrong answer} = 5
ABC | ACB
"""
CHECKING = " As a check, put $x=3$ back in: the left side is then $2x+1$, as it should be." * 9


def pairs(table):
    rows = [line.split(" | ") for line in table.strip().splitlines()]
    return [(gold, guess) for gold, *guesses in rows for guess in guesses]


# Parsing is slow, so the default tier takes every wrong answer, and every third right one.
@pytest.mark.parametrize(
    ("cases", "reward"),
    [
        pytest.param(pairs(WRONG), 0, id="wrong"),
        pytest.param(pairs(RIGHT)[::3], 1, id="some right"),
        pytest.param(pairs(RIGHT), 1, id="right", marks=pytest.mark.slow),
    ],
)
def test_only_right_answers_are_paid(cases, reward):
    forms = [(math_reward, r"So we get \boxed{{{}}}."), (answer_line_reward, "Answer: ${}$")]
    misjudged = [
        (gold, form.format(guess))
        for gold, guess in cases
        for grade, form in forms
        if grade("", form.format(guess), gold) != reward
    ]
    assert misjudged == []


@pytest.mark.parametrize("stride", [3, pytest.param(1, marks=pytest.mark.slow)])
def test_every_expected_answer_is_equal_to_itself(stride):
    answers = {answer for pair in pairs(RIGHT)[::stride] + pairs(WRONG) for answer in pair}
    assert [gold for gold in answers if not math_reward("", rf"\boxed{{{gold}}}", gold)] == []


@pytest.mark.parametrize(
    ("response", "paid", "unpaid"),
    [
        (r"We have $5+2=7$, so \fbox{31}", "31", "7"),
        (r"First \boxed{7}, but really \fbox{31}", "31", "7"),
        (r"$\boxed 31$, put in \boxed{} as asked", "31", "3"),
        (r"$\boxed{1}$ or $\boxed{2}$", "1, 2", "2"),
        (r"\boxed{1}, \boxed{2}, \boxed{3}", "1, 2, 3", "3"),
        (r"$x = \boxed{1}$ and $x = \boxed{2}$", "1, 2", "2"),
        (r"$A = \boxed{1}$ or $A = \boxed{2}$", "1, 2", "2"),
        (r"$A = \boxed{1}$, $B = \boxed{2}$", "1, 2", "1"),
        (r"\boxed{0.5} or \boxed{\frac12}", "0.5", "1"),
        (r"It is 12, so \boxed{12", None, "12"),
        (r"The answer is 42." + CHECKING, "42", "2x+1"),
        ("The answer is 5. Wait, the answer is 6. This answer is right.", "6", "5"),
        ("The answer to this problem is **72** clips in 2 months.", "72", "2"),
        ("The answer is 72 (48 + 24).", "72", "24"),
        ("The answer is 71 or 72.", "71, 72", "71"),
        ("The answer is 71 cats or 72 cats.", None, "71"),
        ("The answer is 71 (or maybe 72).", None, "71"),
        ("The answer is 70 to 72.", None, "70"),
        ("The correct option is C.", "C", "D"),
        ("The answer is May 3.", "May 3", "June 3"),
        ("The answer is not 72.", None, "72"),
        ("The answer is 72 or more.", None, "72"),
        ("The answer is 1 000.", "1000", "0"),
        ("The answer is 4ab.", "4ab", "4"),
        ("The answer is −5 degrees.", "-5", "5"),
        ("The answer is negative 5.", "-5", "5"),
        ("The answer is 3.2 × 10^-19 coulombs.", "3.2e-19", "3.2"),
        ("The answer is C.", "C", "A"),
        ("The correct answer is **(C) 12** because 3 * 4 = 12.", "C", "B"),
        ("The answer is (C) 12.", "12", "13"),
        ("The answer is A or C.", None, "C"),
        ("Answer: A triangle.", None, "A"),
        ("The answer is yes, since 2 > 1.", "Yes", "no"),
        ("**Final Answer**\n\n72\n\nThat took 3 steps.", "72", "3"),
        ("<answer>72</answer> in 3 steps", "72", "3"),
        ("It is 70, 71, 72", None, "72"),
        ("It could be 71 or 72", None, "72"),
        ("Out of 100, 72 are red.", "72", "100"),
        ("She pays $5 for one and $1,250.50 for the rest.", "1250.5", "5"),
        ("She earns 0.2 x 50 = $<<0.2*50=10>>10.\n#### 10", "10", "50"),
        ("He earns 2 points/answer = 48 points.\n#### 66", "66", "48"),
        ("The answer is 72 TVs \N{WHITE HEAVY CHECK MARK}", "72", "7"),
        ("It weighs 46*7kg = 322kg", "322", "46"),
        ("That is 5 million people.", "5000000", "5"),
        ("He needs 2 1/2 cups.", "2.5", "0.5"),
        ("There are 72 values of $x$.", "72", "x"),
        (r"So $2x+5y+9=0$.", "2x+5y=-9", "0"),
        ("So 2x + 5y + 9 = 0", "2x+5y=-9", "0"),
        ("The point is (1, 2).", "(1,2)", "2"),
        ("\\[\\begin{aligned} t &= 48 + 24 \\\\ &= 72 \\end{aligned}\\]", "72", "48"),
        ("Totals:\n- 72 clips", "72", "-72"),
        (r"<think>Perhaps \boxed{18}? No, let me start over, since the second", None, "18"),
        ("<think>First take 9 times 2, which is 18", None, "18"),
        (r"<think>Perhaps \boxed{18}. No.</think> The answer is 25.", "25", "18"),
        (r"<think>\boxed{18}</think>", None, "18"),
    ],
)
def test_one_answer_is_taken_from_a_reply(response, paid, unpaid):
    assert math_reward("", response, unpaid) == 0
    assert paid is None or math_reward("", response, paid) == 1


@pytest.mark.parametrize(
    ("response", "reward"),
    [
        ("Answer: 34. That settles it, and 35 does not." + CHECKING, 1),
        ("**Final Answer:**\n$$\n\\boxed{34}\n$$", 1),
        ("Answer:\nThe total is\n\\[ \\boxed{34} \\]", 1),
        ("Answer: 34 apples", 1),
        ("Answer: \\boxed{34}\nIt is not \\boxed{35}.", 1),
        ("Answer: 34 or 35", 0),
        ("Answer: 35\n\nNot \\boxed{34}", 0),
        ("Answer: \\boxed{35} or \\boxed{34}", 0),
        ("The answer is 34", 0),
        ("<think>Answer: 34", 0),
        ("<think>Answer: 34\n</think>I give up.", 0),
        ("<think>Answer: 35\n</think>Answer: 34", 1),
    ],
)
def test_an_answer_line_may_have_prose_after_it_or_its_answer_below(response, reward):
    assert answer_line_reward("", response, "34") == reward


def test_a_reply_may_repeat_the_scale_that_the_question_asks_for():
    reply = r"\boxed{2 \text{ thousand dollars}}"
    assert math_reward("How much, in thousands of dollars?", reply, "2") == 1
    assert math_reward("How much?", reply, "2") == 0


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        ("12", ["12.0", "012", "12.", "It is 12, not 7"], ["12.5", ".12", "−12", "12/5", "12e3"]),
        ("7", ["007", "<think>6</think>7"], ["<think>7", "<think>7</think>6", "7,000", "7 000"]),
        ("1000", ["1,000", "1 000", "$1,000.00"], ["1,000,000", "1,0000", "1.000"]),
        ("1,000.0", ["1000"], ["1"]),
    ],
)
def test_the_first_integer_is_read_as_a_whole_number(answer, right, wrong):
    assert [reply for reply in right + wrong if first_integer_reward("", reply, answer)] == right


@pytest.mark.parametrize(
    ("reward", "answer"),
    [(math_reward, " "), (answer_line_reward, "$$"), (first_integer_reward, "x")],
)
def test_an_expected_answer_that_nothing_could_equal_is_an_error(reward, answer):
    with pytest.raises(ValueError, match="cannot read the expected answer"):
        reward("", "Answer: 1", answer)


def test_importing_the_outcomes_of_a_turn_loads_no_large_library():
    script = (
        "import sys; from nemo_rl.environments import End, Observation; "
        "print({'sympy', 'torch', 'transformers', 'ray'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
