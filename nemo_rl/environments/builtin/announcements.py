r"""This module finds where a reply announces its answer, as in `\boxed{C}` or "The answer is C".

Nothing here knows the expected answer, so a reply gains nothing by offering several. The time is
linear in the reply's length.
"""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

# Each alternative has one group, which holds the answer.
_ENCLOSURE = re.compile(
    r"\\(?:boxed|fbox)\s*\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*+\})*+\})*+)\}"
    r"|<answer>((?:(?!</?answer>).)*+)</answer>"
    r'|"(?:final.?)?answer"\s*:\s*"([^"\n]*)"',
    re.IGNORECASE | re.DOTALL,
)
_PHRASE = re.compile(
    r"(?im)(?:\banswer|\b(?:correct|best|right|final) (?:option|choice)|答案)"
    r"(?:[ *_]{0,4}[:=\N{FULLWIDTH COLON}是]"
    r"|(?: (?:to|for) th[a-z ]{1,30}?| here|, then,|, therefore,)?"
    r" (?:is|(?:would|should|must|will) be)\b:?)"
    r"|^[#* ]{0,8}(?:final )?answer[* ]{0,4}$"
)
_FIRST_LINE = re.compile(r"(?:[\s:]|[*_]++(?=[\s:])|\$\$|\\\[)*+(.*)")
_TEXT_COMMAND = re.compile(r"\\(?:text(?:bf|it|rm)?|math(?:bf|rm)|mbox)\s*\{([^{}]*)\}")

HEDGING_WORDS = (
    r"(?i:or|maybe|perhaps|possibly|alternatively|otherwise"
    r"|(?:(?:but|though|although) )?it (?:could|might|may)(?: also)? be)"
)
"""This pattern matches the words with which a reply goes on to offer another answer."""
_ONLY_A_LINK = re.compile(
    rf"(?i)(?:[\W\d_]|\b(?:{HEDGING_WORDS}|and|also|the|my|final|is|correct)\b)*+"
)


class Announcement(NamedTuple):
    """This is a place where a reply says that it gives its answer."""

    text: str
    """This is what a box or a tag encloses, or else the line that follows a phrase."""
    after: str
    """This is the text from there up to the next announcement."""
    is_enclosed: bool


class Reading(NamedTuple):
    """This is the answer that a reward has read from one announcement."""

    answer: str
    """It is empty if the announcement offers several answers."""
    after: str
    """This is the text from the answer up to the next announcement."""


Reader = Callable[[Announcement], Reading | None]
"""A reader returns None for an announcement that holds no answer, as in "the answer is unclear"."""


def announced_answer(text: str, read: Reader) -> str | None:
    """Return the last answer in a box, an `<answer>` tag or JSON, or else after a phrase.

    The result is None if the text announces no answer, and "" if it hedges.
    """
    answer = enclosed_answer(text, read, _ENCLOSURE)
    return _last_answer(_after_phrases(text), read) if answer is None else answer


def enclosed_answer(text: str, read: Reader, enclosure: re.Pattern[str]) -> str | None:
    """Return the last answer that a group of `enclosure` captures, as `announced_answer` does."""
    announcements = (
        Announcement(" ".join("".join(found.groups("")).split()), after, is_enclosed=True)
        for found, after in _matches_and_what_follows(enclosure, text)
    )
    return _last_answer(announcements, read)


def without_text_commands(text: str) -> str:
    r"""Replace `\text{Paris}`, `\textbf{Paris}` and the like with `Paris`."""
    return _TEXT_COMMAND.sub(r"\1", text)


def _after_phrases(text: str) -> Iterator[Announcement]:
    for _, after in _matches_and_what_follows(_PHRASE, text):
        line = _FIRST_LINE.match(after)
        assert line is not None
        yield Announcement(line[1], after[line.end() :], is_enclosed=False)


def _matches_and_what_follows(
    pattern: re.Pattern[str], text: str
) -> Iterator[tuple[re.Match[str], str]]:
    """Yield each match, with the text between it and the next one."""
    matches = list(pattern.finditer(text))
    ends = [*(found.start() for found in matches), len(text)][1:]
    for found, end in zip(matches, ends, strict=True):
        yield found, text[found.end() : end]


def _last_answer(announcements: Iterator[Announcement], read: Reader) -> str | None:
    """Return the last answer, or "" if it ends a list of answers that are not all the same.

    A reply may change its mind, as in "Answer: A. No, I misread it. Answer: B". But with nothing
    between two answers except punctuation or a word such as "or", it offers both.
    """
    readings = [reading for reading in map(read, announcements) if reading is not None]
    if not readings:
        return None
    *earlier, last = readings
    for reading in reversed(earlier):
        if not _ONLY_A_LINK.fullmatch(reading.after):
            break
        if reading.answer != last.answer:
            return ""
    return last.answer
