"""This module finds the one answer that a reply gives, in time linear in the reply's length.

Only the kind of the expected answer guides the choice, and never its value, so a reply gains
nothing by offering several. Answers such as "5 or 6" and "5, 6" come back as one list.
"""

import re
from itertools import pairwise

from nemo_rl.environments.math.boxes import boxed_answer
from nemo_rl.environments.math.formulas import (
    DELIMITED,
    Kind,
    Span,
    formulas_in,
    is_prose,
    text_before,
    without_markup,
)
from nemo_rl.environments.math.wording import group_lists, join_list, joint_between

# These phrases announce an answer that has no box.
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
_SET_APART = re.compile(rf"{DELIMITED}|\([A-J]\)")
_SENTENCE_END = re.compile(
    rf"{DELIMITED}|(?P<end>\n|(?<![.\\])[.!?](?=[*]*(?:\s|$))(?! Or | [A-J](?:[,.]| [A-J]\b|$))"
    r"|</answer>|,? (?:because|since|which|as)\b| - (?=(?:an?|the) [a-z]{3}))",
    re.MULTILINE,
)
# An expected answer in prose counts as a worked solution if it has two sentences, a line with a
# calculation, or one sentence that gives one result.
_SOLUTION = re.compile(
    r"(?<!\b[A-Z][a-z])[.!?]\s+[A-Z]|^(?:He|She|They|It|We|So|Thus|Therefore)\b(?!.*not\b)"
    r"|[-+*/x(] ?\$?\.?\d[^=\n]{0,40}=.*\n|\n.*[-+*/x(] ?\$?\.?\d[^=\n]{0,40}="
    r"|^(?:(?! is |=).)*(?: is |= ?)\W{0,3}\d[\d,.]*(?: [a-z]+)?\W{0,3}$"
)
_OPTION = re.compile(r"\(?[A-J][).:] |(?:All|None|Both) of ")

# These patterns choose among the numbers of one sentence.
_LEAD_IN = re.compile(r"(?i)\W*(?:(?:about|approximately|exactly|therefore|negative|minus)\W+)?")
_BOLD = re.compile(r"\*\*([^*]+)\*\*")
_CIRCUMSTANCE = re.compile(
    r"(?i)\b(?:in|for|after|over|during|within|per|every|on|with|from|at|by|across|among|all|the"
    r"|his|her|their|these|those) $|\d(?: [a-z]+)? to [a-z]+ $"
)
# These words show that an opening number is the subject, not the answer: "3 boxes cost $18".
_PREDICATE = re.compile(r"(?: [a-z]+)? (?:is|are|(?:cost|weigh|take|give|make|hold)s?) \W{0,4}\d")


def expected_answer(text: str) -> str:
    """Return the final answer of a worked solution. A bare answer is returned as it is."""
    text = text.rpartition("####")[2].strip()  # GSM8K's solutions end in "#### 72".
    if box := boxed_answer(text):
        return box
    if _OPTION.match(text):
        return text
    *before, rest = _ANSWER_PHRASE.split(text)
    if before:
        rest = _without_stray_braces(rest)
        return _announced_answer(rest, "list") or _announced_answer(rest, "words") or text
    if is_prose(text) and _SOLUTION.search(text):
        return _last_formula(text, "value") or text
    return text


def final_answer(text: str, kind: Kind) -> str:
    """Return the last box, or else the answer after the last phrase such as "the answer is".

    A phrase that no answer follows is skipped. With neither a box nor such an answer, the result is
    the last formula in the text. If `kind` is "words", only the last line is searched instead. The
    result is then that line's last choice, such as `(C)`, or formula between math delimiters. If
    the line has neither, the result is its first clause.

    The result is "" if no answer is found, or if a box was left open and no closed one has content.
    """
    if (box := boxed_answer(text, kind)) is not None:
        return box
    text = _JSON_ANSWER.sub(r"\nAnswer: \1\2\n", text)
    end = len(text)
    for phrase in reversed(list(_ANSWER_PHRASE.finditer(text))):
        answer = _announced_answer(_without_stray_braces(text[phrase.end() : end]), kind)
        if answer is not None:
            return answer
        end = phrase.start()
    if kind != "words":
        return _last_formula(text, kind)
    line = without_markup(text).strip().rpartition("\n")[2]
    spans = [Span(*found.span(), found[0]) for found in _SET_APART.finditer(line)]
    return join_list(line, group_lists(line, spans)[-1]) if spans else _first_clause(line)


def answer_line(text: str, kind: Kind) -> str:
    """Return the answer that follows the last `Answer:`, on its line or below it.

    The result is "" if there is no `Answer:`, even if the text has a box, or if no answer follows
    it.
    """
    *before, rest = _ANSWER_LINE.split(text)
    if not before:
        return ""
    rest = _without_stray_braces(rest)
    clause = _first_clause(rest)
    if (box := boxed_answer(clause, kind)) is not None:
        return box or boxed_answer(rest, kind) or ""
    plain = without_markup(clause)
    is_sentence = is_prose(plain) and not _starts_with_formula(plain)
    if (is_sentence and kind != "words") or _STEPS.match(rest):
        return boxed_answer(rest, kind) or _announced_answer(rest, kind) or ""
    return _announced_answer(rest, kind) or boxed_answer(rest, kind) or ""


def _without_stray_braces(text: str) -> str:
    r"""Drop closing braces that match no opening one in `text`.

    The text after `Answer:` in `\boxed{Answer: 5}` has such a brace.
    """
    kept = []
    depth = 0
    for part in re.split(r"(\\.|[{}])", text):
        if part == "{":
            depth += 1
        elif part == "}":
            if depth == 0:
                continue
            depth -= 1
        kept.append(part)
    return "".join(kept)


def _first_clause(text: str) -> str:
    """Return `text` up to the end of its first sentence or line, or a word such as "because"."""
    text = re.sub(r"^[\s*:]*(?:(?<=\n)- )?", "", text)
    end = next((found.start() for found in _SENTENCE_END.finditer(text) if found["end"]), None)
    return text[:end]


def _announced_answer(text: str, kind: Kind) -> str | None:
    """Return the answer in `text`, which follows a phrase such as "the answer is".

    The result is None if the first clause holds no answer. If `text` opens with a list of steps,
    such as "Step 1: ...", the result is the last formula in `text`, or None if `kind` is "words".
    """
    if _STEPS.match(text):
        return None if kind == "words" else _last_formula(text, kind)
    styled = _first_clause(text)
    clause = without_markup(styled).strip()
    if kind == "words":
        return _CHOICE_AND_REMARK.sub(r"\1: ", clause) or None
    clause = re.sub(r"(?<=\d) \((?!or\b)(?:[^()a-zA-Z]|[a-zA-Z]{2,}+)*\)$", "", clause)
    if clause and not is_prose(clause):
        return clause
    lists = group_lists(clause, list(formulas_in(clause)))
    if not lists:
        return None
    chosen = lists[0] if _starts_with_formula(clause) else _main_list(clause, lists, styled)
    # If the chosen formula is denied or is part of a calculation, use the last one in the text.
    return join_list(clause, chosen) or _last_formula(text, kind)


def _starts_with_formula(clause: str) -> bool:
    """Say whether a clause opens with its answer, perhaps after a word such as "about"."""
    first = next(formulas_in(clause), None)
    if first is None or _PREDICATE.match(clause, first.end):
        return False
    return _LEAD_IN.fullmatch(clause, 0, first.start) is not None


def _main_list(clause: str, lists: list[list[Span]], styled: str) -> list[Span]:
    """Choose which of `lists` is the answer of `clause`. Each has one formula or several.

    A lone formula that the words around it deny ("not 5"), hedge ("5 or more") or calculate with
    ("twice 5") is passed over, unless nothing else is left. Of the remaining lists, the last one in
    bold is chosen. With none in bold, the choice is the last list that is neither in parentheses
    nor in a phrase like "in 2 weeks". If there is no such list either, it is the last list.
    `styled` is the clause with its markup.
    """
    lists = [spans for spans in lists if join_list(clause, spans)] or lists  # Some are denied.
    bold: set[str] = set()
    for part in _BOLD.findall(styled):
        bold.update(span.text for span in formulas_in(without_markup(part)))
    stressed = [spans for spans in lists if spans[0].text in bold]
    direct = [
        spans
        for spans in lists
        if clause[spans[0].start] != "(" and not _CIRCUMSTANCE.search(text_before(clause, spans[0]))
    ]
    return (stressed or direct or lists)[-1]


def _last_formula(text: str, kind: Kind) -> str:
    """Return the last formula or list of formulas in `text`, ignoring lone letters.

    Return "" if there is none, or if the words around it deny it ("not 5"), hedge it ("5 or more")
    or calculate with it ("twice 5"). If `kind` is "value", assignments to different variables, such
    as `r = 3, A = 18`, give only the last one, unless "or" links them.
    """
    text = without_markup(text)
    spans = [span for span in formulas_in(text) if not re.fullmatch(r" *[a-zA-Z] *", span.text)]
    if not spans:
        return ""
    listed = group_lists(text, spans)[-1]
    joints = [joint_between(text, *pair) for pair in pairwise(listed)]
    # A comma may only end a phrase, as in "Out of 100, 72 are red".
    ends_phrase = joints == [", "] and text.startswith(" ", listed[-1].end)
    # "r = 3, and A = 18" are two steps, unless several values are expected.
    names = {span.text.partition("=")[0].partition("_")[0].strip() for span in listed}
    are_steps = len(names) == len(listed) and all("=" in span.text for span in listed)
    if ends_phrase or (are_steps and kind == "value" and " or " not in joints):
        listed = listed[-1:]
    return join_list(text, listed)
