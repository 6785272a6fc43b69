"""This module finds the formulas and numbers that stand in a reply's prose."""

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from nemo_rl.environments.math.notation import (
    FUNCTIONS,
    ascii_symbols,
    without_digit_groups,
)
from nemo_rl.environments.math.units import is_word

Kind = Literal["value", "list", "words"]
"""This says whether the expected answer is one value, a list of values, or words.

A multiple-choice letter counts as words. For words, the extracted answer may be a whole clause.
"""

# This matches math between $$, \[, \( or $. A sentence does not end inside it.
DELIMITED = (
    r"\$\$(?P<display>[^$]+)\$\$|(?<!\\)\\\[(?P<bracket>(?:[^\\]|\\[^\[\]])+)\\\]"
    r"|(?<!\\)\\\((?P<paren>(?:[^\\]|\\[^()])+)\\\)"
    r"|(?<![\\\d])\$(?P<inline>(?:\\.|[^$\\\n])+)\$(?!\d)"
)
_MATH = re.compile(DELIMITED)
_ALIGNMENT = re.compile(r"\\(?:begin|end)\{align(?:ed|\*)?\}")

# These patterns tell prose from math. GSM8K writes its calculations between << and >>.
_EMOJI = "[\u2600-\u27bf\ufe0f\U0001f300-\U0001faff]"
_MARKUP = re.compile(_EMOJI + r"|<<[^<>]*>>|(?<![\w)])\*{2,3}|\*{2,3}(?![\d(])|`|</?[a-z]{2,}>")
COMMANDS = re.compile(r"\\(?:text\w*|mathrm|mbox|begin|end)\s*\{[^{}]*\}|\\[a-zA-Z]+")
_LETTERS = re.compile(r"(?<![a-zA-Z\d])[a-zA-Z]{2,}")
_MATH_WORDS = re.compile(rf"{FUNCTIONS}|pi|or|and")
_SHORT_WORDS = re.compile(r"(?i)is|in|of|to|so|it|he|we|at|on|be|no|not|for|if|as|my")

# These patterns find formulas that stand in prose without delimiters.
_WORD = re.compile(r"\S+")
_LABEL_OR_QUOTE = re.compile(r"^[a-zA-Z]{2,}[:=]|^[\"'*_]+(?=[\d$-])")
_SYMBOL = re.compile(r"[\d\\]|^[-+*/=^<>]+$|^[a-zA-Z]\W?$|^[a-z][-+*/=^]")
_NAME_WITH_DIGITS = re.compile(r"(?!sqrt)[a-zA-Z]+\d+[a-zA-Z]*\W*")  # As in CO2.
_OPERATOR = r"(?:[-+*/=^<>]|\\(?:times|cdot|div|pm|approx|[lg]eq?|cup))"
_ENDS_OPEN = re.compile(rf"{_OPERATOR}$")
_STARTS_OPEN = re.compile(rf"{_OPERATOR}(?![a-z])")
NEARBY = 32  # This many characters on each side of a formula are searched for words that change it.


class Span(NamedTuple):
    """A span is a formula's range in a reply, with its text, which may have been cleaned up."""

    start: int
    end: int
    text: str


def without_markup(text: str) -> str:
    """Strip the markup from `text`, and respell its Unicode math signs in ASCII or LaTeX.

    Markup means emoji, Markdown's bold marks, backticks, tags such as `<answer>`, and the
    calculations that GSM8K writes between `<<` and `>>`. The `**` of a power such as `2**3` stays.
    Other characters outside ASCII, such as Chinese ones, stay too.
    """
    return _MARKUP.sub("", ascii_symbols(text))


def is_prose(text: str) -> bool:
    r"""Say whether `text` has an ordinary word outside its LaTeX commands and their `\text{}`.

    "and", "or" and the names of functions do not count, since math has them too.
    """
    words = _LETTERS.findall(COMMANDS.sub(" ", text))
    return any(
        (is_word(word) or _SHORT_WORDS.fullmatch(word)) and not _MATH_WORDS.fullmatch(word)
        for word in words
    )


def formulas_in(text: str) -> Iterator[Span]:
    """Yield the formulas of `text`, whether or not they are between delimiters."""
    start = 0
    for math in _MATH.finditer(text):
        if math["inline"] and is_prose(math["inline"]):
            continue  # These dollar signs are currency, and not math delimiters.
        yield from _bare_spans(text, start, math.start())
        formula, is_aligned = _ALIGNMENT.subn("", math[math.lastgroup or 0])
        if is_aligned:  # The last line of an `align` environment has the result.
            formula = formula.rstrip("\\ \n").rpartition(r"\\")[2].replace("&", "")
        yield Span(*math.span(), formula.strip().rstrip(".,"))
        start = math.end()
    yield from _bare_spans(text, start, len(text))


def _bare_spans(text: str, start: int, end: int) -> Iterator[Span]:
    """Yield each run of numbers and symbols that operators hold together."""
    run: list[Span] = []
    for found in _WORD.finditer(text, start, end):
        word = Span(*found.span(), _LABEL_OR_QUOTE.sub("", found[0]))
        is_symbol = _SYMBOL.search(word.text) and not _NAME_WITH_DIGITS.fullmatch(word.text)
        if run and not (is_symbol and _continues(text, run, word)):
            yield from _trimmed(run)
            run = []
        if is_symbol:
            run.append(word)
    yield from _trimmed(run)


def _continues(text: str, run: list[Span], word: Span) -> bool:
    """Say whether `word` belongs to the same formula as the words of `run` before it."""
    last = run[-1]
    if "\n" in text[last.end : word.start] or last.text.endswith((".", ":", ";", "!", "?")):
        return False
    if last.text.endswith(","):  # It is inside a tuple.
        return run[0].text.startswith(("(", "[", r"\{")) and last.text[-2:-1] not in ")]}"
    if last.text == "-" and len(run) == 1:
        return False  # It is a bullet or a dash.
    if _ENDS_OPEN.search(last.text[-8:]) or _STARTS_OPEN.match(word.text):
        return True
    if "x" in (last.text, word.text) or word.text.startswith("\\") or last.text.startswith("\\"):
        return True
    pair = f"{last.text[-NEARBY:]} {word.text[:NEARBY]}"
    is_group = len(last.text) <= NEARBY and " " not in without_digit_groups(pair)
    return is_group or (last.text.isdigit() and re.match(r"\d+/\d", word.text) is not None)


def _trimmed(run: list[Span]) -> Iterator[Span]:
    """Yield `run` as one span without its punctuation, if it has a number or a command."""
    text = " ".join(word.text for word in run).rstrip(".,:;!?\"'*_ -=")
    text = re.sub(r"(?<=\d)-[a-z]{2}[a-z-]*$", "", text)  # As in 5-year-old.
    text = re.sub(r"(?:^|(?<== ))([\d.,]+)([mgshL])$", r"\1 \2", text)  # In prose, 18m has a unit.
    opening, closing = text.count("(") + text.count("["), text.count(")") + text.count("]")
    if opening != closing:
        text = text.removeprefix("(") if opening > closing else text.removesuffix(")")
    if re.search(r"[\d\\]", text):
        punctuation = len(run[-1].text) - len(run[-1].text.rstrip(".,:;!?"))
        yield Span(run[0].start, run[-1].end - punctuation, text)


def text_before(text: str, span: Span) -> str:
    """Return the `NEARBY` characters before a span."""
    return text[max(span.start - NEARBY, 0) : span.start]
