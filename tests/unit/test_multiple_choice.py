"""`multiple_choice` reads replies as models write them, and pays nothing for hedging."""

import itertools

import pytest

from nemo_rl.environments.builtin.multiple_choice import MultipleChoice, chosen_letter
from nemo_rl.environments.builtin.options import listed_options

CITIES = {"A": "London", "B": "Rome", "C": "Paris", "D": "Berlin"}
PROMPT = "What is the capital of France?\nA. London\nB. Rome\nC. Paris\nD. Berlin\n\nThink first."
reward = MultipleChoice()

# In these, X is the chosen letter and Y another. `city` and `other` are their options.
CHOICES = [
    "{X}",
    " {X}.\n",
    "({X})",
    "{X})",
    "[{X}]",
    "**{X}**",
    "{x}",
    "({x})",
    "{X}. {city}",
    "{X}: {city}",
    "{X} - {city}",
    "{X} ({city})",
    "**{X}) {city}**\n\nIt has been the capital for centuries.",
    "{X}\n\nExplanation: {other} is in another country.",
    "{X}. {city} is the capital, and not {other}.",
    "Option {X}",
    "{X}. {city}\n\nLet's break it down:\n\n1. It is large.\n2. {other} is not in France.",
    "{city}",
    "{city}.",
    "The capital of France is {city}.",
    "{city} is the capital.\nIt lies on a river.",
    "{other} is in another country. So it has to be {city}.",
    "The capital of France is **{X}. {city}**.",
    "A quick look at a map settles it.\n\n{X}",
    "{Y}. {other} is too far away.\nThat leaves one.\n\n**{X}**",
    "Answer: {X}",
    "ANSWER: ${X}$",
    "answer: {x}",
    "Answer:{X}",
    "**Answer:** {X}",
    "**Answer**: ({X}) {city}",
    "**Answer: {X}**",
    "### Final Answer\n\n**{X}. {city}**",
    "Final answer:\n\n$$\n\\text{{{X}}}\n$$",
    "The answer is {X}",
    "The answer is ({X}).",
    "The answer is: {X}. I hope that helps!",
    "The answer is {city}.",
    'The answer is "{X}".',
    "The answer is therefore option {X}.",
    "The answer to this question is {X}.",
    "The correct answer is:\n\n{X}) {city}",
    "The correct option is **{X}**.",
    "The best choice would be {X}, I think.",
    "The answer is {X} because {Y} is in another country.",
    "The answer is {X}, not {Y}.",
    "The answer is {X} ({Y} is wrong).",
    "The answer is {X} rather than {Y}.",
    "The answer is {X}. {Y} is a common mistake.",
    "The answer is {X}.\n\n{Y}. {other} is the capital of another country.",
    "The answer is {X}. A capital is where the government sits.",
    "The answer is {X}. Or, in other words, {city}.",
    "The answer is {X}. This answer is based on geography.",
    "The answer is not {Y}. The answer is {X}.",
    "The answer is a city in Europe. Answer: {X}",
    "The answer is {Y}. Wait, I misread the question. The answer is {X}.",
    "Answer: {X}\n\nAnswer: {X}",
    "Option {X} is correct.",
    "{Y} is wrong, so {X} is the correct answer.",
    "I think {X} is the best answer here.",
    "I would choose {X}.",
    "I'll go with ({X}).",
    "It is {city}, which corresponds to option {X}.\nLet me know if you need more.",
    "A. London: no.\nB. Rome: no.\nC. Paris: no.\nD. Berlin: no.\n\nAnswer: {X}",
    r"\boxed{{{X}}}",
    r"The final answer is $\boxed{{\text{{{X}}}}}$.",
    r"\[ \boxed{{\textbf{{({X})}}\ \text{{{city}}}}} \]",
    r"\boxed{{{city}}}",
    r"Put it in \boxed{{}}: \boxed{{{X}}}. The answer is unlike {Y}.",
    "<answer>\n{X}\n</answer>",
    '```json\n{{"reason": "not {Y}", "answer": "{X}"}}\n```',
    "<think>The answer is {Y}.</think>\n\n{X}",
    "答案\N{FULLWIDTH COLON}{X}",
]
NO_CHOICES = [
    "",
    "I don't know.",
    "A capital is a city.",
    "Is it {X}?",
    "{city} is one candidate, and {other} is another.",
    "It is not {city}.",
    "{X} is wrong.",
    "Based on that, {X}) {city} is incorrect. {city} is a city.",
    "The answer is not {X}.",
    "The answer is Z.",
    "<think>The answer is {X}.",
    "{X}{Y}",
    "{X} {Y}",
    "{X}, {Y}",
    "{X}/{Y}",
    "{X} or {Y}",
    "{x} or {y}",
    "({X}) ({Y})",
    "{X}\n{Y}",
    "{X}. {Y}.",
    "{X}. {city}\n{Y}. {other}",
    "{X}. {city} {Y}. {other}",
    "{city} or {other}",
    "{city}, {other}",
    "{X}. {other}",
    "Either {X} or {Y}.",
    "Answer: {X} or {Y}",
    "Answer: {X} and {Y}",
    "Answer: {X}, {Y}",
    "Answer: {X} or {other}",
    "Answer: {X}\n{Y}",
    "Answer:\n- {X}. {city}\n- {Y}. {other}",
    "Answer: {X}\nAnswer: {Y}",
    "Answer: {X}\nAnswer: {Y}\nAnswer: {Y}",
    "The answer is {X}. The answer is {Y}.",
    "The answer is {X}, or maybe the answer is {Y}.",
    "The answer is {X} (or possibly {Y}).",
    "The answer is {X}, but it could also be {Y}.",
    "The answer is {X}. Or maybe {Y}.",
    "The answer is {X}. Or {Y}, I am not sure.",
    "The answer is {X}, or if not, {Y}.",
    "The answer is {X}.\n\nAlternatively, {Y}.",
    "The answer is either {X} or {Y}.",
    "{X} is correct. {Y} is correct.",
    r"\boxed{{{X}, {Y}}}",
    r"\boxed{{{X}{Y}}}",
    r"\boxed{{{X}}} \boxed{{{Y}}}",
    r"\boxed{{{X}}} or \boxed{{{Y}}}",
    r"\boxed{{{X}}} or {Y}",
    "<answer>{X}</answer><answer>{Y}</answer>",
    "<answer>{X}\n{Y}</answer>",
    PROMPT,
]


def readings(template):
    """Yield the chosen letter and the letter that is read, for each pair of options."""
    for one, other in itertools.permutations(CITIES, 2):
        letters = {"X": one, "Y": other, "x": one.lower(), "y": other.lower()}
        reply = template.format(**letters, city=CITIES[one], other=CITIES[other])
        yield one, chosen_letter(PROMPT, reply)


@pytest.mark.parametrize("template", CHOICES)
def test_a_choice_is_read_however_it_is_written(template):
    assert [pair for pair in readings(template) if pair[0] != pair[1]] == []


@pytest.mark.parametrize("template", NO_CHOICES)
def test_a_reply_that_chooses_none_or_several_has_no_choice(template):
    assert {read for _, read in readings(template)} == {None}


@pytest.mark.parametrize(
    ("options", "reply", "letter"),
    [
        (["Iron", "Zinc", "Both A and B"], "Answer: C. Both A and B", "C"),
        (["Vitamin C", "Vitamin A", "Vitamin B"], "The answer is B) Vitamin A", "B"),
        (["Vitamin C", "Vitamin A", "Vitamin B"], "It is Vitamin A.", "B"),
        (["B cells", "T cells", "Neurons"], "The answer is B cells.", "A"),
        (["A wave", "A particle"], "Answer: A particle", "B"),
        (["E. coli", "B. subtilis", "C. elegans"], "Answer: B. subtilis", "B"),
        (["AA", "Aa", "aa"], "Answer: Aa", "B"),
        (["1", "12", "1.5"], "The answer is 1.5.", "C"),
        (["1", "12", "1.5"], "The answer is 120.", None),
        (["1", "-1"], "The answer is -1.", "B"),
        (["1", "-1"], "B. -1", "B"),
        (["1", "-1"], "A. -1", None),
        (["x", "-x"], "The correct answer is B (-x).", "B"),
        (["5", ".5"], "Answer: **(B) .5**", "B"),
        (["1", "2"], "The answer is -1.", None),
        (["1", "2"], "The answer is 1 million.", None),
        (["1", "2"], r"\boxed{2\pi}", None),
        (["1", "2", "3"], "The answer is 1 + 2 = 3, which is option C.", "C"),
        (["1", "2", "3"], "1. Add them.\n2. Check it.\nSo we get (C).", "C"),
        (["10 °C", "20 °C", "30 °C"], "The answer is B (about 20 °C).", "B"),
        (list("qrstuvwxyz"), "Answer: I", "I"),
        (list("qrstuvwxyz"), "Answer: I think that I need more time", None),
    ],
)
def test_the_text_of_an_option_is_not_taken_for_a_letter(options, reply, letter):
    lines = [f"{label}) {text}" for label, text in zip("ABCDEFGHIJ", options, strict=False)]
    assert chosen_letter("Which?\n" + "\n".join(lines), reply) == letter


@pytest.mark.parametrize(
    "prompt",
    [
        "Which?\n(A) London\n(B) Rome\n(C) Paris\n(D) Berlin\nA: Let's think.",
        "Which?\r\na) London\r\nb) Rome\r\nc) Paris\r\nd) Berlin",
        "Which? (A) London, (B) Rome, (C) Paris, (D) Berlin.",
        "Which?\n- **A.** London\n- **B.** Rome\n- **C.** Paris\n- **D.** Berlin",
        f"An example:\nA. yes\nB. no\nAnswer: A\n\n{PROMPT}",
    ],
)
def test_options_are_read_from_the_prompts_last_list(prompt):
    assert listed_options(prompt) == CITIES


@pytest.mark.parametrize("answer", ["C", "c", "(C)", "C. Paris", "Paris", "The answer is C."])
def test_the_rows_answer_is_a_letter_or_an_options_text(answer):
    assert [reward(PROMPT, letter, answer) for letter in "ABCD"] == [0, 0, 1, 0]


@pytest.mark.parametrize("answer", ["2", "E", "", "A or B", "Madrid"])
def test_an_answer_that_names_no_single_option_is_an_error(answer):
    with pytest.raises(ValueError, match="neither one of the letters A, B, C, D"):
        reward(PROMPT, "A", answer)


def test_letters_are_read_when_the_prompt_lists_no_options():
    assert [reward("See <image>.", f"Answer: {letter}", "F") for letter in "EF"] == [0, 1]
