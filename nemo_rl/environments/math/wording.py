"""This module reads the words around a number, to tell whether a reply gives it as an answer.

Words may put the number in a list ("5 or 6"), or change its value ("negative 5"). They may also
deny it ("not 5"), hedge it ("5 or more") or calculate with it ("twice 5"), and the number is then
not an answer.
"""

import re
from itertools import pairwise

from nemo_rl.environments.math.formulas import COMMANDS, NEARBY, Span, text_before
from nemo_rl.environments.math.notation import SCALE_WORDS
from nemo_rl.environments.math.units import is_measure, is_word

# These patterns match the words around a number that change what it means.
_QUALIFIER = re.compile(rf"(?i){SCALE_WORDS}|%|\\%|percent|squared|cubed|factorial|thirds?|\w+ths")
_OPERATION = r"times|plus|minus|(?:divided|multiplied) by|to the power of"
_RELATION = r"to|over|(?:out )?of|(?:more|less|fewer) than"
_HEDGE = re.compile(
    r"(?i)[\s,(]*(?:or (?:more|less|fewer|so)\b|and a half|at (?:least|most)\W*$"
    rf"|(?:(?:[a-z]+ )?(?:{_OPERATION})|{_RELATION}) [$\\(]*\d(?! decimal| significant)"
    rf"|(?:{_OPERATION}) (?:one|two|three|four|five|six|seven|eight|nine|ten)\b)"
)
_OPERAND = re.compile(
    rf"(?i)(?:\d[$\\)]* (?:(?:[a-z]+ )?(?:{_OPERATION})|{_RELATION})|\b(?:twice|double|triple|half)"
    r"|(?:%|\b(?:half|thirds?|quarters?|percent|root|square|cube|multiple|factor)) of) $"
)
_CHANGE = re.compile(r"\bfrom \S+ to $")
_DENIAL = re.compile(
    r"(?i)(?:(?:\bnot|n't|\bnever)(?: be)?(?: equal(?: to)?| exactly)?|\banything but"
    r"|(?<!\d )\b(?:more|less|greater|fewer|larger|smaller|other) than(?: or equal to)?"
    # "She needs at least 5" gives an answer, and "the answer is at least 5" does not.
    r"|^\W*(?:at (?:least|most)|up to|over|under|above|below))\s*$"
)
_ALTERNATIVE = re.compile(r"(?i)[\s,.(]*(or|and)(?: maybe| perhaps| possibly)?\s*")
_TIMES = re.compile(r"x ?(?=\$?\d)")


def group_lists(text: str, spans: list[Span]) -> list[list[Span]]:
    """Group the spans that "or", "and" or a comma joins."""
    lists: list[list[Span]] = []
    for span in spans:
        if lists and joint_between(text, lists[-1][-1], span):
            lists[-1].append(span)
        else:
            lists.append([span])
    return lists


def joint_between(text: str, earlier: Span, later: Span) -> str:
    """Return the " or ", " and " or ", " that links two spans, or "" if nothing does."""
    between = text[earlier.end : later.start]
    noun = re.match(r" [a-z]+\b", between)
    if noun and text.startswith(noun[0], later.end):  # As in "5 cats or 6 cats".
        between = between[noun.end() :]
    if alternative := _ALTERNATIVE.fullmatch(between):
        return f" {alternative[1].lower()} "
    return ", " if between.strip() == "," else ""


def join_list(text: str, spans: list[Span]) -> str:
    """Join the values that `text` lists at `spans` into one answer, such as "5 or 6".

    A value that is not given as an answer, as in "not 5", is left out. The word or comma that
    joins it to its neighbor stays, so "not 5 or 6" gives " or 6". The result is therefore empty
    only if the list has a single value, and that value is left out.
    """
    rest = (
        joint_between(text, one, other) + _in_context(text, other) for one, other in pairwise(spans)
    )
    return _in_context(text, spans[0]) + "".join(rest)


def _result(formula: str) -> str:
    """Return the result of a calculation, such as the 15 of `5kg x 3 = 15`.

    An equation with a variable before its last `=`, such as `y = 2x + 1`, is returned whole. So is
    a formula that has no `=`, or only one letter after its last `=`.
    """
    *steps, result = formula.split("=")
    if not steps or re.fullmatch(r" *[a-zA-Z] *", result):
        return formula
    last_step = _TIMES.sub(" ", COMMANDS.sub(" ", steps[-1]))
    words = re.findall("[a-zA-Z]+|[<>]", last_step)
    return result if all(is_word(word) or is_measure(word) for word in words) else formula


def _in_context(text: str, span: Span) -> str:
    """Return the span's result, with any sign and unit words that stand beside it.

    Return "" if the words around the span deny it ("not 5"), hedge it ("5 or more"), or make it
    part of a calculation ("twice 5").
    """
    before, after = text_before(text, span), text[span.end : span.end + NEARBY]
    value = _result(span.text)
    is_operand = value == span.text and _OPERAND.search(before) and not _CHANGE.search(before)
    if is_operand or _DENIAL.search(before) or _HEDGE.match(after):
        return ""
    sign = "-" if value == span.text and re.search(r"(?i)\b(?:negative|minus) $", before) else ""
    words = []
    for word in re.split(r"[^a-zA-Z%\\ ]", after)[0].split():
        if not (_QUALIFIER.fullmatch(word) or is_measure(word)):
            break
        words.append(word)
    return " ".join([sign + value, *words])
