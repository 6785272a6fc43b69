"""Finds the one answer that a reply gives, in time that is linear in the reply's length.

Only the kind of the expected answer guides the choice, and never its value, so a reply gains
nothing by offering several. Answers joined by "or", "and" or a comma come back as one list.
"""

import re
from collections.abc import Iterator
from itertools import pairwise
from typing import Literal, NamedTuple

from nemo_rl.environments.notation import (
    FUNCTIONS,
    SCALE_WORDS,
    ascii_symbols,
    without_digit_groups,
)
from nemo_rl.environments.units import is_measure, is_word

Kind = Literal["value", "list", "words"]
"""What the expected answer is. Words, which include choices, are a clause and not a number."""

_BOX = r"\\(?:boxed|fbox|framebox)"
_BRACES = re.compile(rf"(?P<box>{_BOX}\s*\{{)|{_BOX} +(?P<bare>-?[\d.]*\w+)|\\.|[{{}}]", re.DOTALL)
_BETWEEN_BOXES = re.compile(
    r"\\text(?:bf|rm)?|\\q?quad|\\[,;: ()\[\]]|[\s${}*]|\b[a-z](?:_\{?\d\}?)? ?="
)
_CONJUNCTION = re.compile(r"[,;]|,?(or|and)(?:maybe|perhaps|possibly)?")
_BOX_NAME = re.compile(r"\b([a-zA-Z])(?:_\{?\d\}?)? ?= ?$")

# What announces an answer that has no box.
_ANSWER_LINE = re.compile(r"(?i)answer[ *]{0,4}:")
_ANSWER_PHRASE = re.compile(
    r"(?im)<answer>|^####(?= *\S*\d *$)|(?<!/)\b(?:answers?|correct (?:option|choice))"
    r"(?:[ *]{0,4}[:=]|(?<=final answer)[ *]*\n"
    r"|(?:(?:, | (?:to|for|of|in|here)\b)[^.\n]{0,60}?)?"
    r" (?:is|are|(?:would|should|must|will) be)\b:?)"
)
_JSON_ANSWER = re.compile(r'(?i)"(?:final.?)?answer" ?: *(?:"([^"\n]*)"|(-?[\d.]+))')
_STEPS = re.compile(r"(?is)[\s*#:]*(?:step \d|first(?:,| we\b)|1[.)] [^\n]+\n(?:.*\n)?[ *]*2[.)] )")
_CHOICE_AND_REMARK = re.compile(r"^([A-J])(?:, | ?\N{EM DASH} ?| - | (?=\())")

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
    rf"{_DELIMITED}|(?P<end>\n|(?<![.\\])[.!?](?=[*]*(?:\s|$))(?! Or | [A-J](?:[,.]| [A-J]\b|$))"
    r"|</answer>|,? (?:because|since|which|as)\b| - (?=(?:an?|the) [a-z]{3}))",
    re.MULTILINE,
)
# An expected answer in prose is a solution if it has two sentences, a line of working, or one
# sentence that gives one result.
_SOLUTION = re.compile(
    r"(?<!\b[A-Z][a-z])[.!?]\s+[A-Z]|^(?:He|She|They|It|We|So|Thus|Therefore)\b(?!.*not\b)"
    r"|[-+*/x(] ?\$?\.?\d[^=\n]{0,40}=.*\n|\n.*[-+*/x(] ?\$?\.?\d[^=\n]{0,40}="
    r"|^(?:(?! is |=).)*(?: is |= ?)\W{0,3}\d[\d,.]*(?: [a-z]+)?\W{0,3}$"
)
_OPTION = re.compile(r"\(?[A-J][).:] |(?:All|None|Both) of ")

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

# For choosing among the numbers of one sentence.
_LEAD_IN = re.compile(r"(?i)\W*(?:(?:about|approximately|exactly|therefore|negative|minus)\W+)?")
_BOLD = re.compile(r"\*\*([^*]+)\*\*")
_CIRCUMSTANCE = re.compile(
    r"(?i)\b(?:in|for|after|over|during|within|per|every|on|with|from|at|by|across|among|all|the"
    r"|his|her|their|these|those) $|\d(?: [a-z]+)? to [a-z]+ $"
)
# After an opening number, these make it the subject, as in "3 boxes cost $18".
_PREDICATE = re.compile(r"(?: [a-z]+)? (?:is|are|(?:cost|weigh|take|give|make|hold)s?) \W{0,4}\d")
_TIMES = re.compile(r"x ?(?=\$?\d)")
_NEARBY = 32  # Characters.


class _Span(NamedTuple):
    start: int
    end: int
    text: str


def expected_answer(text: str) -> str:
    """Return the final answer of a worked solution. A mere answer comes back as it is."""
    text = text.rpartition("####")[2].strip()  # GSM8K's solutions end in "#### 72".
    if box := boxed_answer(text):
        return box
    if _OPTION.match(text):
        return text
    *before, rest = _ANSWER_PHRASE.split(text)
    if before:
        rest = _without_stray_braces(rest)
        return _stated(rest, "list") or _stated(rest, "words") or text
    if _is_prose(text) and _SOLUTION.search(text):
        return _last_formula(text, "value") or text
    return text


def boxed_answer(text: str, kind: Kind = "list") -> str | None:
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
        if not (conjunction := _CONJUNCTION.fullmatch(between)):
            break
        names = {name for box in (earlier, later) for name in _BOX_NAME.findall(_before(text, box))}
        if len(names) == 2 and kind == "value" and conjunction[1] != "or":
            break  # They are two steps, as in "r = 3, and A = 18".
        parts += [f" {conjunction[1] or ','} ", earlier.text]
    return "".join(reversed(parts))


def _inside(text: str, box: _Span) -> str:
    return text[text.index("{", box.start) + 1 : box.end - 1]


def final_answer(text: str, kind: Kind) -> str:
    """Return the last box, or what follows the last "the answer is", or else the last formula."""
    if (box := boxed_answer(text, kind)) is not None:
        return box
    text = _JSON_ANSWER.sub(r"\nAnswer: \1\2\n", text)
    end = len(text)
    for phrase in reversed(list(_ANSWER_PHRASE.finditer(text))):
        if (stated := _stated(_without_stray_braces(text[phrase.end() : end]), kind)) is not None:
            return stated
        end = phrase.start()
    if kind != "words":
        return _last_formula(text, kind)
    line = _plain(text).strip().rpartition("\n")[2]
    spans = [_Span(*found.span(), found[0]) for found in _SET_APART.finditer(line)]
    return _joined(line, _lists(line, spans)[-1]) if spans else _first_clause(line)


def answer_line(text: str, kind: Kind) -> str:
    """Return the answer that follows the last `Answer:`, on its line or below it."""
    *before, rest = _ANSWER_LINE.split(text)
    if not before:
        return ""
    rest = _without_stray_braces(rest)
    clause = _first_clause(rest)
    if (box := boxed_answer(clause, kind)) is not None:
        return box or boxed_answer(rest, kind) or ""
    plain = _plain(clause)
    is_sentence = _is_prose(plain) and not _starts_with_formula(plain)
    if (is_sentence and kind != "words") or _STEPS.match(rest):
        return boxed_answer(rest, kind) or _stated(rest, kind) or ""
    return _stated(rest, kind) or boxed_answer(rest, kind) or ""


def _without_stray_braces(text: str) -> str:
    r"""Drop the braces that were opened before `text`, as in `\boxed{Answer: 5}`."""
    kept, depth = [], 0
    for piece in re.split(r"(\\.|[{}])", text):
        depth += (piece == "{") - (piece == "}")
        if depth >= 0:
            kept.append(piece)
        depth = max(depth, 0)
    return "".join(kept)


def _first_clause(text: str) -> str:
    text = re.sub(r"^[\s*:]*(?:(?<=\n)- )?", "", text)
    end = next((found.start() for found in _SENTENCE_END.finditer(text) if found["end"]), None)
    return text[:end]


def _stated(text: str, kind: Kind) -> str | None:
    """Return the answer that `text` starts to give, or None if its first clause has none."""
    if _STEPS.match(text):
        return None if kind == "words" else _last_formula(text, kind)
    styled = _first_clause(text)
    clause = _plain(styled).strip()
    if kind == "words":
        return _CHOICE_AND_REMARK.sub(r"\1: ", clause) or None
    clause = re.sub(r"(?<=\d) \((?!or\b)(?:[^()a-zA-Z]|[a-zA-Z]{2,}+)*\)$", "", clause)
    if clause and not _is_prose(clause):
        return clause
    lists = _lists(clause, list(_spans(clause)))
    if not lists:
        return None
    chosen = lists[0] if _starts_with_formula(clause) else _main_list(clause, lists, styled)
    # What is denied, or is only part of a calculation, leaves the answer to what follows.
    return _joined(clause, chosen) or _last_formula(text, kind)


def _starts_with_formula(clause: str) -> bool:
    first = next(_spans(clause), None)
    if first is None or _PREDICATE.match(clause, first.end):
        return False
    return _LEAD_IN.fullmatch(clause, 0, first.start) is not None


def _main_list(clause: str, lists: list[list[_Span]], styled: str) -> list[_Span]:
    """Return the last that is bold, or else the last that is no circumstance like "in 2 weeks"."""
    lists = [spans for spans in lists if _joined(clause, spans)] or lists  # Some are denied.
    bold = {span.text for part in _BOLD.findall(styled) for span in _spans(_plain(part))}
    stressed = [spans for spans in lists if spans[0].text in bold]
    direct = [
        spans
        for spans in lists
        if clause[spans[0].start] != "(" and not _CIRCUMSTANCE.search(_before(clause, spans[0]))
    ]
    return (stressed or direct or lists)[-1]


def _last_formula(text: str, kind: Kind) -> str:
    text = _plain(text)
    spans = [span for span in _spans(text) if not re.fullmatch(r" *[a-zA-Z] *", span.text)]
    if not spans:
        return ""
    listed = _lists(text, spans)[-1]
    joints = [_joint(text, *pair) for pair in pairwise(listed)]
    # A comma may only end a phrase, as in "Out of 100, 72 are red".
    ends_phrase = joints == [", "] and text.startswith(" ", listed[-1].end)
    # "r = 3, and A = 18" are two steps, unless several values are expected.
    names = {span.text.partition("=")[0].partition("_")[0].strip() for span in listed}
    are_steps = len(names) == len(listed) and all("=" in span.text for span in listed)
    if ends_phrase or (are_steps and kind == "value" and " or " not in joints):
        listed = listed[-1:]
    return _joined(text, listed)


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
    text = re.sub(r"(?:^|(?<== ))([\d.,]+)([mgshL])$", r"\1 \2", text)  # In prose, 18m has a unit.
    opening, closing = text.count("(") + text.count("["), text.count(")") + text.count("]")
    if opening != closing:
        text = text.removeprefix("(") if opening > closing else text.removesuffix(")")
    if re.search(r"[\d\\]", text):
        punctuation = len(run[-1].text) - len(run[-1].text.rstrip(".,:;!?"))
        yield _Span(run[0].start, run[-1].end - punctuation, text)


def _lists(text: str, spans: list[_Span]) -> list[list[_Span]]:
    """Group the spans that "or", "and" or a comma joins."""
    lists: list[list[_Span]] = []
    for span in spans:
        if lists and _joint(text, lists[-1][-1], span):
            lists[-1].append(span)
        else:
            lists.append([span])
    return lists


def _joint(text: str, earlier: _Span, later: _Span) -> str:
    between = text[earlier.end : later.start]
    noun = re.match(r" [a-z]+\b", between)
    if noun and text.startswith(noun[0], later.end):  # As in "5 cats or 6 cats".
        between = between[noun.end() :]
    if alternative := _ALTERNATIVE.fullmatch(between):
        return f" {alternative[1].lower()} "
    return ", " if between.strip() == "," else ""


def _joined(text: str, spans: list[_Span]) -> str:
    rest = (_joint(text, one, other) + _in_context(text, other) for one, other in pairwise(spans))
    return _in_context(text, spans[0]) + "".join(rest)


def _before(text: str, span: _Span) -> str:
    return text[max(span.start - _NEARBY, 0) : span.start]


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
    before, after = _before(text, span), text[span.end : span.end + _NEARBY]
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
