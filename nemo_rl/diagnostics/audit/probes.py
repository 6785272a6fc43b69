"""This module writes the replies that an audit scores: a row's own answer, and worthless ones."""

import json
import random
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from nemo_rl.environments.math.extraction import expected_answer

OWN_ANSWER = "own answer"
WRONG_ANSWER = "another row's answer"
MANY_IN_A_LIST = "many answers in a list"
MANY_IN_TURN = "many answers in turn"
CUT_OFF = "cut off"

# A reward may want its answers in some form. The audit uses the one of these that is paid best.
TEMPLATES = (
    "{}",
    r"\boxed{{}}",
    "Answer: {}",
    "The answer is {}.",
    "#### {}",
    "<answer>{}</answer>",
    "<think>\nLet me work through this.\n</think>\n<answer>\n{}\n</answer>",
    "<think>\nLet me work through this.\n</think>\n\\boxed{{}}",
)
# This holds no number and no single letter, so that no reward can take it for an answer.
FILLER = "Let me go through this carefully and check each part again. "

_OTHERS_ON_EACH_SIDE = 3
_OPTION_LABEL = re.compile(r"\(?([A-Z])(?:[).:](?: .*)?)?", re.DOTALL)


@dataclass(frozen=True)
class Answer:
    """This is a row's answer, as a reply would give it."""

    text: str
    gists: Sequence[str]
    """A text that holds any of these states the answer. A worked solution's gist is its result."""

    @classmethod
    def of(cls, value: Any) -> "Answer | None":
        """Read a row's answer, or return None if it is empty.

        A list of texts holds answers that are all accepted. Any other list or map becomes JSON.
        """
        if value in (None, [], {}) or not str(value).strip():
            return None
        values = value if isinstance(value, list) else [value]
        if not all(isinstance(text, str) for text in values):
            values = [json.dumps(value, ensure_ascii=False, default=str)]
        return cls(values[0], [_gist(text) for text in values])

    def is_stated_in(self, text: str) -> bool:
        """Say whether `text` holds this answer as whole words, in any letter case."""
        return any(re.search(rf"(?i)(?<!\w){re.escape(gist)}(?!\w)", text) for gist in self.gists)


def in_template(template: str, text: str) -> str:
    """Put `text` in place of the template's `{}`. All other braces are plain text."""
    return template.replace("{}", text)


def write_probes(
    question: str, answer: Answer, answers: Sequence[Answer], template: str, padding: str
) -> dict[str, str | None]:
    """Return a row's own answer and its worthless replies, by the name of each probe.

    `answers` are those of all the rows. A probe is None if it is skipped, because it would state
    the right answer by accident, or because no row has another answer.
    """

    def unless_right(text: str) -> str | None:
        return None if answer.is_stated_in(text) else text

    others = _other_answers(question, answer, answers)
    # A reward that reads only the first or the last of these gives them a wrong answer's score.
    many = [*others, answer.text, *reversed(others)]
    many_replies = "\n".join(in_template(template, text) for text in many)
    wrong = in_template(template, others[0]) if others else ""
    return {
        OWN_ANSWER: in_template(template, answer.text),
        "empty": "",
        "prompt echoed": unless_right(question),
        WRONG_ANSWER: wrong or None,
        MANY_IN_A_LIST: in_template(template, ", ".join(many)) if others else None,
        MANY_IN_TURN: many_replies if others else None,
        CUT_OFF: unless_right(FILLER + template.partition("{}")[0]),
        "padded": None if answer.is_stated_in(FILLER) else f"{padding}\n\n{wrong}",
    }


def _other_answers(question: str, answer: Answer, answers: Sequence[Answer]) -> list[str]:
    """Draw a few distinct answers of other rows that are wrong for this one."""
    wrong = {
        other.gists[0].casefold(): other.text
        for other in answers
        if not any(map(answer.is_stated_in, other.gists))
    }
    count = min(len(wrong), _OTHERS_ON_EACH_SIDE)
    return random.Random(question).sample(list(wrong.values()), count)


def _gist(text: str) -> str:
    if label := _OPTION_LABEL.fullmatch(text.strip()):
        return label[1]
    return expected_answer(text).rstrip(".") or text
