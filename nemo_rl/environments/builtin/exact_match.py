"""The `exact_match` reward compares the answer that a reply states with the row's, as text."""

import re
import unicodedata
from typing import Any

from nemo_rl.data.chat.reasoning import after_reasoning
from nemo_rl.environments.builtin.announcements import (
    HEDGING_WORDS,
    Announcement,
    Reading,
    announced_answer,
    enclosed_answer,
    without_text_commands,
)
from nemo_rl.environments.builtin.patterns import compile_pattern
from nemo_rl.errors import UserError

_STRAIGHT_QUOTES = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")
_WRAPPERS = (
    *(("**", "**"), ("*", "*"), ("```", "```"), ("`", "`")),
    *(('"', '"'), ("'", "'"), ("$", "$"), (r"\(", r"\)")),
)
_MOST_WRAPPERS = 4
_FINAL_STOPS = (".", "\N{IDEOGRAPHIC FULL STOP}")
# An explanation starts with a reason, or is a sentence of three words or more. The full stop of a
# short capitalized word, as in "St. Vincent and the Grenadines", ends no sentence.
_EXPLANATION = re.compile(
    r",? (?:because|since) |, (?:as|which) "
    r"|(?:(?<=\.)(?<!\b[A-Z]\.)(?<!\b[A-Z][a-z]\.)|(?<=\.\*\*)) (?=[A-Z]\S* \S+ \S)"
)
_HEDGE = re.compile(rf"\W*+{HEDGING_WORDS}\b")
# After a phrase such as "Answer:", one or two words alone on the next line are another answer.
_NEXT_IN_A_LIST = re.compile(r" *\n\w[\w'-]*(?: [\w'-]+)? *(?:\n|$)")


class ExactMatch:
    """This gives 1 if the reply's answer is the row's answer, or one in the row's list of them.

    With `pattern`, the reply's answer is what that regular expression's one group captures.
    """

    def __init__(self, pattern: str | None = None, ignore_case: bool = True) -> None:
        self._pattern = None if pattern is None else compile_pattern(pattern)
        self._ignore_case = ignore_case
        if self._pattern and self._pattern.groups != 1:
            raise UserError(
                f"pattern={pattern!r} has {self._pattern.groups} groups; it needs exactly one, "
                "around the answer, as in '<city>(.*?)</city>'. Write any other group as (?:...)"
            )

    def __call__(self, response: str, answer: Any) -> float:
        accepted = {self._normalized(text) for text in _accepted_answers(answer)}
        stated = {self.stated_answer(response)}
        if self._pattern is None:
            # The expected answer may itself hold a box, "Answer:" or the word "because".
            text = after_reasoning(response)
            stated |= {self._normalized(text), announced_answer(text, self._read_whole) or ""}
        return float(not accepted.isdisjoint(stated))

    def stated_answer(self, response: str) -> str:
        """Return the answer that a reply announces, or else the whole reply, normalized.

        The result is "" if the reply hedges, or if `pattern` is set and matches nowhere.
        """
        text = after_reasoning(response)
        if self._pattern:
            return enclosed_answer(text, self._read, self._pattern) or ""
        answer = announced_answer(text, self._read)
        return self._normalized(text) if answer is None else answer

    def _read(self, announcement: Announcement) -> Reading | None:
        """Read an answer up to any explanation that follows it."""
        text, after, is_enclosed = announcement
        if not is_enclosed and (explanation := _EXPLANATION.search(text)):
            end = explanation.start()
            text, after = text[:end], text[end:] + after
        return self._read_whole(Announcement(text, after, is_enclosed))

    def _read_whole(self, announcement: Announcement) -> Reading | None:
        text, after, is_enclosed = announcement
        if not (answer := self._normalized(text)):
            return None
        offers_another = _HEDGE.match(after) or (not is_enclosed and _NEXT_IN_A_LIST.match(after))
        return Reading("" if offers_another else answer, after)

    def _normalized(self, text: str) -> str:
        """Drop what only decorates an answer. Other punctuation counts, as in C++ or -5."""
        text = unicodedata.normalize("NFC", without_text_commands(text))
        text = " ".join(text.translate(_STRAIGHT_QUOTES).split())
        for _ in range(_MOST_WRAPPERS):
            text = _unwrapped(text)
        return text.casefold() if self._ignore_case else text


def _accepted_answers(answer: Any) -> list[str]:
    answers = answer if isinstance(answer, list) else [answer]
    are_plain = all(isinstance(one, str | int | float) and str(one).strip() for one in answers)
    if not (answers and are_plain):
        raise ValueError(
            f"exact_match needs text, or a list of accepted texts, and the answer is {answer!r}; "
            "point output_key at such a column"
        )
    return [str(one) for one in answers]


def _unwrapped(text: str) -> str:
    """Remove a final full stop, and one pair of quotes or of Markdown's marks. Never remove all."""
    if text.endswith(_FINAL_STOPS):
        text = text[:-1].strip() or text
    for opening, closing in _WRAPPERS:
        if text.startswith(opening) and text.endswith(closing):
            return text[len(opening) : -len(closing)].strip() or text
    return text.removesuffix("**") or text  # In "**Answer: Paris**", the bold began earlier.
