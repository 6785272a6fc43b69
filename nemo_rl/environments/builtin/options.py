"""This module reads the options that a multiple-choice question lists."""

import re
from string import ascii_uppercase

from nemo_rl.environments.builtin.announcements import without_text_commands

_MARKUP = re.compile(r"\*\*|__|[`$]|\\[()\[\] ,;]")
_ASCII_PUNCTUATION = str.maketrans("\uff08\uff09\uff0c\uff1a\u3001\u3002\u2019\u00a0", "(),:,.' ")
_LABEL_OPENING_A_LINE = re.compile(r"(?m)^[ \t*-]*+[(\[]?([A-Za-z])[.):\],][ \t]*")
_LABEL_ANYWHERE = re.compile(r"(?<!\S)\(?([A-Z])[.):][ \t]*")


def plain(text: str) -> str:
    """Remove Markdown's and LaTeX's decoration, so that `**(C)**` and `$\\text{(C)}$` are `(C)`."""
    text = _MARKUP.sub("", without_text_commands(text).translate(_ASCII_PUNCTUATION))
    return re.sub(r"[^\S\n]+", " ", text)


def listed_options(prompt: str) -> dict[str, str]:
    """Return the text of each option by its capital letter, or {} if the prompt lists none.

    Options stand one on a line, or else side by side. If there are several lists, as after worked
    examples, the last one counts.
    """
    text = plain(prompt)
    return _last_list(text, _LABEL_OPENING_A_LINE) or _last_list(text, _LABEL_ANYWHERE)


def _last_list(text: str, label: re.Pattern[str]) -> dict[str, str]:
    """Return the last options that are labeled A, B, C and so on, in that order."""
    complete: list[re.Match[str]] = []
    labels: list[re.Match[str]] = []
    for found in label.finditer(text):
        position = ascii_uppercase.index(found[1].upper())
        if position == 0:
            labels = [found]
        elif position == len(labels):
            labels.append(found)
            complete = labels
    ends = [*(found.start() for found in complete), len(text)][1:]
    return {
        found[1].upper(): text[found.end() : end].strip().partition("\n")[0].rstrip(" .,;")
        for found, end in zip(complete, ends, strict=True)
    }
