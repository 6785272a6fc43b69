"""Finds the one answer that a reply gives, in time that is linear in the reply's length.

Only the kind of the expected answer guides the choice, and never its value, so a reply gains
nothing by offering several. Answers joined by "or", "and" or a comma come back as one list.
"""

import re
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from nemo_rl.environments.notation import (
    FUNCTIONS,
    SCALE_WORDS,
    ascii_symbols,
    without_digit_groups,
)
from nemo_rl.environments.units import is_measure, is_word

_BOX = r"\\(?:boxed|fbox|framebox)"
_BRACES = re.compile(rf"(?P<box>{_BOX}\s*\{{)|{_BOX} +(?P<bare>-?[\d.]*\w+)|\\.|[{{}}]", re.DOTALL)
_BETWEEN_BOXES = re.compile(
    r"\\text(?:bf|rm)?|\\q?quad|\\[,;: ()\[\]]|[\s${}*]|\b[a-z](?:_\{?\d\}?)? ?="
)
_CONJUNCTION = re.compile(r"[,;]|,?(?:or|and)")

# What announces an answer that has no box.
_ANSWER_LINE = re.compile(r"(?i)answer[ *]{0,4}:")
_ANSWER_PHRASE = re.compile(
    r"(?im)<answer>|^####(?= *\S*\d *$)|(?<!/)\b(?:answers?|correct (?:option|choice))"
    r"(?:[ *]{0,4}[:=]|(?<=final answer)[ *]*\n"
    r"|(?:(?:, | (?:to|for|of|in|here)\b)[^.\n]{0,60}?)?"
    r" (?:is|are|(?:would|should|must|will) be)\b:?)"
)

# Maths between $$, \[, \( or $. A sentence does not end inside it.
_DELIMITED = (
    r"\$\$(?P<display>[^$]+)\$\$|(?<!\\)\\\[(?P<bracket>(?:[^\\]|\\[^\[\]])+)\\\]"
    r"|(?<!\\)\\\((?P<paren>(?:[^\\]|\\[^()])+)\\\)"
    r"|(?<![\\\d])\$(?P<inline>(?:\\.|[^$\\\n])+)\$(?!\d)"
)
_MATH = re.compile(_DELIMITED)
_SET_APART = re.compile(rf"{_DELIMITED}|\([A-J]\)")
_ALIGNMENT = re.compile(r"\\(?:begin|end)\{align(?:ed|\*)?\}")
_SENTENCE_END = re.compile(
    rf"{_DELIMITED}|(?P<end>\n|(?<![.\\])[.!?](?=[*]*(?:\s|$))|</answer>"
    r"|,? (?:because|since|which|as)\b)"
)

# For telling prose from maths. GSM8K writes its calculations between << and >>.
_EMOJI = "[\u2600-\u27bf\ufe0f\U0001f300-\U0001faff]"
_MARKUP = re.compile(_EMOJI + r"|<<[^<>]*>>|(?<![\w)])\*{2,3}|\*{2,3}(?![\d(])|`|</?[a-z]{2,}>")
_COMMANDS = re.compile(r"\\(?:text\w*|mathrm|mbox|begin|end)\s*\{[^{}]*\}|\\[a-zA-Z]+")
_LETTERS = re.compile(r"(?<![a-zA-Z\d])[a-zA-Z]{2,}")
_MATH_WORDS = re.compile(rf"{FUNCTIONS}|pi|or|and")
_SHORT_WORDS = re.compile(r"(?i)is|in|of|to|so|it|he|we|at|on|be|no|not|for|if|as|my")

# For formulas that stand in prose without delimiters.
_WORD = re.compile(r"\S+")
_LABEL_OR_QUOTE = re.compile(r"^[a-zA-Z]{2,}[:=]|^[\"'*_]+(?=[\d$-])")
_SYMBOL = re.compile(r"[\d\\]|^[-+*/=^<>]+$|^[a-zA-Z]\W?$|^[a-z][-+*/=^]")
_NAME_WITH_DIGITS = re.compile(r"(?!sqrt)[a-zA-Z]+\d+[a-zA-Z]*\W*")  # As in CO2.
_OPERATOR = r"(?:[-+*/=^<>]|\\(?:times|cdot|div|pm|approx|[lg]eq?|cup))"
_ENDS_OPEN = re.compile(rf"{_OPERATOR}$")
_STARTS_OPEN = re.compile(rf"{_OPERATOR}(?![a-z])")

# For the words around a number that change what it means.
_QUALIFIER = re.compile(rf"(?i){SCALE_WORDS}|%|\\%|percent|squared|cubed|factorial|thirds?|\w+ths")
_HEDGE = re.compile(
    r"(?i)[\s,(]*(?:or (?:more|less|fewer|so)|and a half|(?:to|times|plus|minus|over) \d+)\b"
)
_ALTERNATIVE = re.compile(r"(?i)[\s,(]*(or|and)(?: maybe| perhaps| possibly)?\s*")
_DENIAL = re.compile(
    r"(?i)(?:\bnot|n't|\bnever|(?<!\d )\b(?:more|less|greater|fewer) than)(?: be)?\s*$"
)
_TIMES = re.compile(r"x ?(?=\$?\d)")
_NEARBY = 24  # Characters.


class _Span(NamedTuple):
    start: int
    end: int
    text: str


def boxed_answer(text: str) -> str | None:
    """Return the last closed box, or "" if a box was opened and none closed, or else None."""
    if not re.search(_BOX, text):
        return None
    boxes: list[_Span] = []
    opened: list[re.Match[str]] = []
    for token in _BRACES.finditer(text):
        if token["bare"]:
            boxes.append(_Span(*token.span(), token["bare"]))
        elif token[0].endswith("{") and token[0] != r"\{":
            opened.append(token)
        elif token[0] == "}" and opened and (opening := opened.pop())["box"]:
            while boxes and boxes[-1].start > opening.start():
                boxes.pop()  # That one is inside this one.
            boxes.append(_Span(opening.start(), token.end(), ""))
    contents = [box._replace(text=box.text or _inside(text, box)) for box in boxes]
    filled = [box for box in contents if box.text.strip()]
    if not filled:
        return "" if any(opening["box"] for opening in opened) else None
    parts = [filled[-1].text]
    for later, earlier in pairwise(reversed(filled)):
        between = _BETWEEN_BOXES.sub("", text[earlier.end : later.start])
        if not _CONJUNCTION.fullmatch(between):
            break
        parts += [f" {between.lstrip(',') or ','} ", earlier.text]
    return "".join(reversed(parts))


def _inside(text: str, box: _Span) -> str:
    return text[text.index("{", box.start) + 1 : box.end - 1]


def final_answer(text: str, in_words: bool) -> str:
    """Return the last box, or what follows the last "the answer is", or the last number or formula.

    `in_words` says that the answer is a word or a choice, which is a whole clause and not a number.
    """
    if (box := boxed_answer(text)) is not None:
        return box
    end = len(text)
    for phrase in reversed(list(_ANSWER_PHRASE.finditer(text))):
        if (stated := _stated(text[phrase.end() : end], in_words)) is not None:
            return stated
        end = phrase.start()
    text = _plain(text)
    if in_words:
        line = text.strip().rpartition("\n")[2]
        spans = [_Span(*found.span(), found[0]) for found in _SET_APART.finditer(line)]
        if not spans:
            return _first_clause(line)
        return _with_alternatives(line, spans[::-1], is_stated=False)
    spans = [span for span in _spans(text) if not re.fullmatch(r" *[a-zA-Z] *", span.text)]
    return _with_alternatives(text, spans[::-1], is_stated=False) if spans else ""


def answer_line(text: str, in_words: bool) -> str:
    """Return the answer that follows the last `Answer:`, on its line or on the next."""
    *before, rest = _ANSWER_LINE.split(text)
    if not before:
        return ""
    stated = boxed_answer(_first_clause(rest))
    if stated is None and (stated := _stated(rest, in_words)) is not None:
        return stated
    return stated or boxed_answer(rest) or ""


def _first_clause(text: str) -> str:
    text = re.sub(r"^[\s*:]*(?:(?<=\n)- )?", "", text)
    end = next((found.start() for found in _SENTENCE_END.finditer(text) if found["end"]), None)
    return text[:end]


def _stated(text: str, in_words: bool) -> str | None:
    """Return the answer at the start of `text`, or None if its first clause has none."""
    clause = _plain(_first_clause(text)).strip()
    if in_words:
        return clause or None
    clause = re.sub(r"(?<=\d) \((?!or\b)(?:[^()a-zA-Z]|[a-zA-Z]{2,}+)*\)$", "", clause)
    if clause and not _is_prose(clause):
        return clause
    spans = list(_spans(clause))
    return _with_alternatives(clause, spans, is_stated=True) if spans else None


def _plain(text: str) -> str:
    return _MARKUP.sub("", ascii_symbols(text))


def _is_prose(text: str) -> bool:
    words = _LETTERS.findall(_COMMANDS.sub(" ", text))
    return any(
        (is_word(word) or _SHORT_WORDS.fullmatch(word)) and not _MATH_WORDS.fullmatch(word)
        for word in words
    )


def _spans(text: str) -> Iterator[_Span]:
    """Yield the formulas of `text`, whether or not they are between delimiters."""
    start = 0
    for math in _MATH.finditer(text):
        if math["inline"] and _is_prose(math["inline"]):
            continue  # These are dollar signs.
        yield from _bare_spans(text, start, math.start())
        formula, is_aligned = _ALIGNMENT.subn("", math[math.lastgroup or 0])
        if is_aligned:  # The last row has the result.
            formula = formula.rstrip("\\ \n").rpartition(r"\\")[2].replace("&", "")
        yield _Span(*math.span(), formula.strip().rstrip(".,"))
        start = math.end()
    yield from _bare_spans(text, start, len(text))


def _bare_spans(text: str, start: int, end: int) -> Iterator[_Span]:
    """Yield each run of numbers and symbols that operators hold together."""
    run: list[_Span] = []
    for found in _WORD.finditer(text, start, end):
        word = _Span(*found.span(), _LABEL_OR_QUOTE.sub("", found[0]))
        is_symbol = _SYMBOL.search(word.text) and not _NAME_WITH_DIGITS.fullmatch(word.text)
        if run and not (is_symbol and _continues(text, run, word)):
            yield from _trimmed(run)
            run = []
        if is_symbol:
            run.append(word)
    yield from _trimmed(run)


def _continues(text: str, run: list[_Span], word: _Span) -> bool:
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
    pair = f"{last.text[-_NEARBY:]} {word.text[:_NEARBY]}"
    is_group = len(last.text) <= _NEARBY and " " not in without_digit_groups(pair)
    return is_group or (last.text.isdigit() and re.match(r"\d+/\d", word.text) is not None)


def _trimmed(run: list[_Span]) -> Iterator[_Span]:
    """Yield `run` as one span without its punctuation, if it has a number or a command."""
    text = " ".join(word.text for word in run).rstrip(".,:;!?\"'*_ -=")
    text = re.sub(r"(?<=\d)-[a-z]{2}[a-z-]*$", "", text)  # As in 5-year-old.
    opening, closing = text.count("(") + text.count("["), text.count(")") + text.count("]")
    if opening != closing:
        text = text.removeprefix("(") if opening > closing else text.removesuffix(")")
    if re.search(r"[\d\\]", text):
        punctuation = len(run[-1].text) - len(run[-1].text.rstrip(".,:;!?"))
        yield _Span(run[0].start, run[-1].end - punctuation, text)


def _with_alternatives(text: str, spans: list[_Span], is_stated: bool) -> str:
    """Return the first of `spans`, which may run backward, and those that are listed with it."""
    chosen, joints = [spans[0]], []
    for span in spans[1:]:
        earlier, later = sorted([chosen[-1], span])
        between = text[earlier.end : later.start]
        noun = re.match(r" [a-z]+\b", between)
        if noun and text.startswith(noun[0], later.end):  # As in "5 cats or 6 cats".
            between = between[noun.end() :]
        if alternative := _ALTERNATIVE.fullmatch(between):
            joints.append(f" {alternative[1].lower()} ")
        elif between.strip() == ",":
            joints.append(", ")
        else:
            break
        chosen.append(span)
    if joints == [", "] and not is_stated and text[spans[0].end :].startswith(" "):
        # That comma ends a phrase, as in "Out of 100, 72 are red".
        chosen, joints = chosen[:1], []
    parts = [_in_context(text, span) for span in chosen]
    joined = [part for pair in zip(parts, [*joints, ""], strict=True) for part in pair]
    return "".join(joined if is_stated else reversed(joined))


def _result(formula: str) -> str:
    """Return the end of a calculation such as `5kg x 3 = 15`, but an equation as a whole."""
    *steps, result = formula.split("=")
    if not steps or re.fullmatch(r" *[a-zA-Z] *", result):
        return formula
    last_step = _TIMES.sub(" ", _COMMANDS.sub(" ", steps[-1]))
    words = re.findall("[a-zA-Z]+|[<>]", last_step)
    return result if all(is_word(word) or is_measure(word) for word in words) else formula


def _in_context(text: str, span: _Span) -> str:
    """Return the span's result, with the words around it that change what it means."""
    before = text[max(span.start - _NEARBY, 0) : span.start]
    after = text[span.end : span.end + _NEARBY]
    if _DENIAL.search(before) or _HEDGE.match(after):
        return ""
    value = _result(span.text)
    sign = "-" if re.search(r"(?i)\bnegative $", before) else ""
    words = []
    for word in re.split(r"[^a-zA-Z%\\ ]", after)[0].split():
        if not (_QUALIFIER.fullmatch(word) or is_measure(word)):
            break
        words.append(word)
    return " ".join([sign + value, *words])
