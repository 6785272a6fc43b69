"""These are the math rewards. They set no time limit: the scorer kills a process that is slow."""

import re
from collections.abc import Callable
from fractions import Fraction
from itertools import product

from nemo_rl.data.chat.reasoning import after_reasoning
from nemo_rl.environments.math.echoes import repeats_the_question
from nemo_rl.environments.math.equivalence import are_equivalent
from nemo_rl.environments.math.extraction import answer_line, expected_answer, final_answer
from nemo_rl.environments.math.formulas import Kind
from nemo_rl.environments.math.notation import SCALE_WORDS, WORD_MARK, normalized
from nemo_rl.environments.math.parsing import parse
from nemo_rl.environments.math.units import Reading, have_compatible_units, is_word, readings

# A longer answer is wrong, unless the expected one is long too. Parsing it could take minutes.
_LONGEST_ANSWER = 500

_CHOICE = re.compile(
    r"(?:(?i:option|choice) )?(?:\( ?([A-Ja-j]) ?\)|([A-J])(?:[).:]|$))(?:[.:]? (?![-+*/=] )(.+))?"
)
_ANOTHER_CHOICE = re.compile(
    r"\([A-Ja-j]\)|\b[A-J][).:]|\b(?i:or|and|not)\b.*\b[A-J]\b|^\W*[A-J]\W*$|\b[A-J][ ,;/]+[A-J]\b"
    r"|^(?:or |and |[a-j], ?)+[a-j]$|^is (?:not|wrong|incorrect)\b"
)
_WORDS = re.compile(r"[^\W\d_](?:[^\W\d_]|[ ,.'-])+")
_PRODUCT = re.compile(r"[^aeiouAEIOU]+|a?b?c?d?x?y?z?|uv|[a-z](?:[,-]+[a-z])+|[A-Z](?:[,-]+[A-Z])+")
_RATIONAL = re.compile(r"(-?)(?:\\frac\{(\d+)\}\{([1-9]\d*)\}|(\d+(?:\.\d+)?)(?:/([1-9]\d*))?)")
_CLOCK = re.compile(r"0?(\d{1,2}:[0-5]\d)")
_ASKED_SCALE = re.compile(rf"(?i)\b(?:in|many) ({SCALE_WORDS})s?\b")
_SEVERAL = re.compile(r"[,;]|\\pm|\\begin|\b(?:and|or)\b")
_EQUALS = re.compile(r"=(?![^{}]*\})")  # This skips an = in braces, as in \sum_{k=1}.
# Beside a formula in the prompt, these show that it is part of a longer formula or of an equation.
# `m + n = ?` does not count as an equation.
_CONTINUES_LEFT = re.compile(r"(?:[-+*/^=<>]|(?:root|zero)e?s? of) ?$")
_CONTINUES_RIGHT = re.compile(r" ?(?:[-+*/^<>]|\\[lgn]eq?\b|= ?(?:[-(a-zA-Z\d]|\\(?!under)[a-z]))")


def math_reward(prompt: str, response: str, answer: str) -> float:
    r"""Return 1 if the last box after the reasoning has the value of `answer`, and otherwise 0.

    Boxes that are linked, as in `\boxed{2} or \boxed{3}`, are graded together as one list. Without
    a box, it grades what follows the last phrase such as "the answer is". Without such a phrase
    either, it grades the last number or formula, or, if `answer` is words, a part of the last line.
    An `answer` that is empty once it is normalized raises ValueError.
    """
    return _reward(final_answer, prompt, response, answer)


def answer_line_reward(prompt: str, response: str, answer: str) -> float:
    """Return 1 if the last `Answer: X` after the reasoning equals `answer`, and otherwise 0.

    An `answer` that is empty once it is normalized raises ValueError.
    """
    return _reward(answer_line, prompt, response, answer)


def stated_answer(extract: Callable[[str, Kind], str], response: str, answer: str) -> str | None:
    r"""Return the answer that `extract` finds in a reply, in a form in which it can be voted on.

    Spellings of one rational number, such as `0.5` and `\frac{1}{2}`, give the same text. Nothing
    is parsed further, so this is always quick. The result is None if there is no answer.
    """
    gold = normalized(expected_answer(after_reasoning(str(answer))))
    extracted = extract(after_reasoning(response), _kind(gold))
    if len(extracted) > _LONGEST_ANSWER:
        return None
    guess = normalized(extracted)
    if choice := _choice(guess):
        return choice[0]
    value = _without_spaces(next(readings(guess)).value)
    if number := _RATIONAL.fullmatch(value):
        sign, *parts = number.groups()
        numerator, denominator = [*filter(None, parts), "1"][:2]
        return str(Fraction(sign + numerator) / int(denominator))
    return value or None


def _reward(extract: Callable[[str, Kind], str], prompt: str, response: str, answer: str) -> float:
    gold = normalized(expected_answer(after_reasoning(str(answer))))
    if not gold:
        raise ValueError(f"cannot read the expected answer {answer!r} as math")
    reply = after_reasoning(response)
    extracted = extract(reply, _kind(gold))
    if len(extracted) > max(_LONGEST_ANSWER, 4 * len(gold)):
        return 0.0
    guesses = {extracted}
    if scale := _ASKED_SCALE.search(prompt):  # Asked "how many million?", 5 million may mean 5.
        guesses.add(re.sub(f"(?i){scale[1]}s?", "", extracted))
    name, *values = _EQUALS.split(extracted, maxsplit=1)
    if values and "=" not in gold and not _SEVERAL.search(gold) and _is_asked_for(name, prompt):
        guesses.add(values[0])
    right = (guess for guess in map(normalized, guesses) if _is_right(gold, guess))
    return float(any(not repeats_the_question(prompt, reply, guess, gold) for guess in right))


def _kind(gold: str) -> Kind:
    """Return the expected answer's kind. `(C)` and `May 3` are "words", and `3 cm` is a "value"."""
    words = re.findall(r"(?<![\\{a-zA-Z])(?!and\b)[a-zA-Z]+", next(readings(gold)).value)
    if _choice(gold) is not None or _is_text(gold) or any(map(is_word, words)):
        return "words"
    return "list" if _SEVERAL.search(gold) else "value"


def _is_asked_for(formula: str, prompt: str) -> bool:
    """Say whether the prompt has `formula` alone, as in "Find m + n", and not in an equation."""
    symbols = re.sub(r"[ {}]", "", normalized(formula))
    if not re.search("[a-zA-Z]", symbols):
        return False
    whole = r"(?<![\w\\])" + " ?".join(map(re.escape, symbols)) + r"(?![\w(])"
    text = re.sub("[{}]", "", normalized(prompt))
    return any(
        not _CONTINUES_LEFT.search(text, max(found.start() - 12, 0), found.start())
        and not _CONTINUES_RIGHT.match(text, found.end())
        for found in re.finditer(whole, text)
    )


def _is_right(gold: str, guess: str) -> bool:
    """Compare two normalized answers, either of which may name a choice such as `(C) 12`."""
    gold_choice, guess_choice = _choice(gold), _choice(guess)
    if gold_choice and re.fullmatch(rf"{WORD_MARK}?[a-j]", guess):
        guess_choice = guess[-1].upper(), ""
    if gold_choice and guess_choice:
        values = gold_choice[1], guess_choice[1]
        return gold_choice[0] == guess_choice[0] and (not all(values) or _same_answers(*values))
    if guess_choice and re.fullmatch("[a-j]", gold):
        return guess_choice[0] == gold.upper()
    # Where only one names a choice, the value beside it counts.
    gold = (gold_choice and gold_choice[1]) or gold
    return _same_answers(gold, (guess_choice and guess_choice[1]) or guess)


def _choice(answer: str) -> tuple[str, str] | None:
    """Split `(C) 12` into its letter and its value, which may be empty.

    Return None unless the answer names exactly one choice.
    """
    choice = _CHOICE.fullmatch(re.sub(" +", " ", answer.replace(WORD_MARK, "")))
    if not choice or _ANOTHER_CHOICE.search(choice[3] or ""):
        return None
    return (choice[1] or choice[2]).upper(), choice[3] or ""


def _is_text(answer: str) -> bool:
    """Say whether an answer is words, whose letters have an order, and not a product like `xy`."""
    letters = answer.replace(WORD_MARK, "")
    if not _WORDS.fullmatch(letters):
        return False
    has_marked_word = re.search(rf"{WORD_MARK}\w\w", answer) is not None
    is_spaced_product = all(len(part) == 1 for part in letters.split())
    return has_marked_word or not (
        is_spaced_product or _PRODUCT.fullmatch(letters.replace(" ", ""))
    )


def _same_answers(gold: str, guess: str) -> bool:
    """Compare the answers as text if `gold` is words, and otherwise as values with units.

    An answer such as `5 m` has two readings, since m may be a unit or a variable. It is enough that
    one reading of `gold` matches one reading of `guess`.
    """
    if _is_text(gold):
        return _as_text(gold) == _as_text(guess)
    return any(
        _same_readings(one, other, gold, guess)
        for one, other in product(readings(gold), readings(guess))
    )


def _as_text(answer: str) -> str:
    return re.sub(rf"[ {WORD_MARK}\"'.]", "", answer).strip("()").casefold()


def _same_readings(gold: Reading, guess: Reading, expected: str, written: str) -> bool:
    # A letter that may be a unit or a variable can be omitted only if a space precedes it. So `2 m`
    # matches 2, and `2m` does not, whichever side is the expected answer.
    if gold.is_ambiguous and not guess.units and not re.match(r"-?[\d.]+ [a-zA-Z]", expected):
        return False
    if guess.is_ambiguous and not gold.units and not written.startswith(f"{guess.value} "):
        return False
    return have_compatible_units(gold, guess) and _same_values(gold.value, guess.value)


def _same_values(gold: str, guess: str) -> bool:
    gold, guess = gold.strip(), guess.strip()
    if (gold_time := _CLOCK.fullmatch(gold)) and (guess_time := _CLOCK.fullmatch(guess)):
        return gold_time[1] == guess_time[1]  # As ratios, 4:30 and 2:15 would be equal.
    first, second = parse(gold), parse(guess)
    if first and second:
        return gold == guess or are_equivalent(first, second)
    return bool(guess) and _without_spaces(gold) == _without_spaces(guess)


def _without_spaces(latex: str) -> str:
    return re.sub(rf"{WORD_MARK}|(?<!\d) | (?!\d)", "", latex)
