"""The `multiple_choice` reward finds the one option that a reply chooses."""

import re
from functools import partial
from typing import Any

from nemo_rl.data.chat.reasoning import after_reasoning
from nemo_rl.environments.builtin.announcements import (
    HEDGING_WORDS,
    Announcement,
    Reading,
    announced_answer,
)
from nemo_rl.environments.builtin.options import listed_options, plain

Options = dict[str, str]
"""This holds the text of each option by its capital letter."""

# These are the options of a prompt that lists none, as when they are in an image.
_UNLISTED = dict.fromkeys("ABCDEFGHIJ", "")

# "A" and "I" are also words. Before a lower-case word, they are letters only if it is one of these.
_AFTER_A_LETTER = (
    r"(?:or|and|is|because|since|as|but|which|seems|if|given|due|based|with|for|rather|instead"
    r"|not|here|then|too)\b"
)
_CAPITAL = rf"(?<![\w'°-])(?![AI] (?!{_AFTER_A_LETTER})[a-z])([A-Z])(?![\w'+#]|[-.]\w)"
_ANY_LETTER = re.compile(rf"{_CAPITAL}|(?:^|\(|\b(?:or|and) |[,/] ?)([a-z])(?=[).,/]|\s*$| or )")
_LABEL = re.compile(rf"[(\[\"'*]?(?:{_CAPITAL}|([a-z])(?=[)\]]|\.?\s*$|\. ))[)\]\"'*]?")
_LEAD_IN = re.compile(
    r"(?i)(?:[\s,:>#]|\* |-(?![\d.\\])|(?:therefore|thus|then|clearly|indeed|definitely"
    r"|probably|most|likely|actually|the|option|choice|letter)\b)*+"
)
# A dash or a point with no space after it belongs to the option, as in "B. -1" or "B. .5".
_BEFORE_OPTION_TEXT = re.compile(r"(?:[ :,(\N{EM DASH}]|[.\N{EN DASH}-] )*+")
_WORD_GOES_ON = re.compile(
    r"\w|[.,]\d| ?[-+*/^=] ?\d| ?\\(?:pi|sqrt|frac|times|cdot)| (?:hundred|thousand|[mb]illion)\b"
)

# These patterns say how far the words after a choice can still offer another.
_REASON = re.compile(
    r"\b(?:because|since|as|not|unlike|whereas|while|rather|instead|which|where|given|so)\b"
)
_SENTENCE_END = re.compile(r"[.!?](?:\s|$)|\n")
_HEDGE = re.compile(rf"\W*+{HEDGING_WORDS}\b")
_DENIED = re.compile(r"\W*+(?:is|are|would be) (?:not|incorrect|wrong|false)\b|\W*+isn't")
_NEGATION = re.compile(r"(?i)\b(?:not|no|never|neither|nor|incorrect|wrong|false|except)\b|n't")
_REJECTION = re.compile(r"\bis (?:incorrect|wrong|false)\b")
_LOOK_AHEAD = 500

# These patterns find a choice that no phrase such as "the answer is" announces.
_CHOOSING = re.compile(
    r"\bI(?:'d|'ll| would| will)? (?:choose|chose|pick|select|go with|say)\b"
    r"|\b(?:corresponds? to|matches|which is)(?= (?:option|choice) | \([A-Z]\))"
    r"|(?:^|(?<=[.,:] )|(?<=\b[Ss]o )|(?<=think )|(?<=believe ))"
    r"(?=(?:[Oo]ption |[Cc]hoice )?\(?[A-Z]\)? is (?:the )?(?:correct|right|best|answer)\b)",
    re.MULTILINE,
)
_STEP_NUMBER = re.compile(r"(?m)^\d+[.)] (?=\w)")
_PUNCTUATED_LABEL = re.compile(r"\W*[A-Za-z][.):]")
_SENTENCE_BREAK = re.compile(r"(?<=[.!?])(?<!\b[A-Z]\.) |\n")


class MultipleChoice:
    """This gives 1 if the reply chooses the row's option and no other.

    The row's answer is the option's letter, or its text as the prompt lists it.
    """

    def __call__(self, prompt: str, response: str, answer: Any) -> float:
        return float(expected_letter(prompt, answer) == chosen_letter(prompt, response))


def expected_letter(prompt: str, answer: Any) -> str:
    """Return the letter of the option that a row's answer names, or raise ValueError."""
    options = listed_options(prompt) or _UNLISTED
    text = plain(str(answer)).strip()
    letter = text if text in options else _option_with_text(text, options)
    if letter := letter or chosen_letter(prompt, text):
        return letter
    raise ValueError(
        f"the answer {answer!r} is neither one of the letters {', '.join(options)} nor the text of "
        "one option in the prompt. Write it as a letter: an index may count from 0 or from 1"
    )


def chosen_letter(prompt: str, response: str) -> str | None:
    """Return the capital letter that a reply chooses, or None if it chooses none or several."""
    options = listed_options(prompt) or _UNLISTED
    text = plain(after_reasoning(response)).strip()
    read = partial(_read, options)
    letter = announced_answer(text, read)
    if letter is None:
        letter = announced_answer(_CHOOSING.sub("Answer: ", text), read)
    if letter is None:
        letter = _unannounced_letter(text, options)
    return letter or None


def _read(options: Options, announcement: Announcement) -> Reading | None:
    line, after, is_enclosed = announcement
    choice = _opening_choice(line, options)
    if choice is None:
        # A box holds the reply's answer, even if that is no option.
        return Reading("", after) if is_enclosed and line else None
    letter, rest = choice
    if _DENIED.match(rest):
        return None
    is_hedged = _offers_another(letter, (rest + after)[:_LOOK_AHEAD], options)
    return Reading("" if is_hedged else letter, rest + after)


def _opening_choice(line: str, options: Options) -> Reading | None:
    """Read the option that opens `line`, as its letter, its text or both.

    The reading's answer is "" if the letter is followed by the text of another option.
    """
    start = _skip(_LEAD_IN, line)
    label = _LABEL.match(line, start)
    letter = (label[1] or label[2]).upper() if label else ""
    # The text of an option such as "B cells" begins with what could be a letter.
    by_text = _opening_text(line.lstrip(), options) or _opening_text(line[start:], options)
    if label is None or letter not in options:
        return by_text
    rest = line[label.end() :]
    if by_text and len(by_text.after) < len(rest.lstrip(".")):
        return by_text
    rest_of_text = rest[_skip(_BEFORE_OPTION_TEXT, rest) :]
    if own_text := _opening_text(rest_of_text, {letter: options[letter]}):
        return own_text
    other_text = _opening_text(rest_of_text, options)
    is_contradicted = other_text is not None and not other_text.after.strip(" .)")
    return Reading("" if is_contradicted else letter, rest)


def _opening_text(text: str, options: Options) -> Reading | None:
    """Read the longest text of an option that opens `text` as whole words."""
    for length in sorted({len(option) for option in options.values() if option}, reverse=True):
        letter = _option_with_text(text[:length], options)
        if letter and len(options[letter]) == length and not _WORD_GOES_ON.match(text, length):
            return Reading(letter, text[length:])
    return None


def _option_with_text(text: str, options: Options) -> str | None:
    """Return the one option with this text. Case counts only if it must, as for `Aa` and `AA`."""
    text = text.rstrip(".")
    same = [letter for letter, option in options.items() if option == text]
    alike = [letter for letter, option in options.items() if option.lower() == text.lower()]
    letters = same or alike
    return letters[0] if text and len(letters) == 1 else None


def _offers_another(letter: str, after: str, options: Options) -> bool:
    """Say whether the text after a choice offers another option, and does not merely discuss it.

    It does so in the same clause ("A or B"), in a sentence that hedges ("A. Or maybe B."), or as
    the next entry of a list.
    """
    sentence, *later = _SENTENCE_END.split(after)
    later = [part for part in later if _has_words(part)]
    hedges = filter(_HEDGE.match, [sentence, *later[:1]])
    if any(_options_in(hedge, options) - {letter} for hedge in hedges):
        return True
    clause = _REASON.split(sentence)[0]
    if _options_in(clause, options) - {letter} and not _NEGATION.search(clause):
        return True
    if _has_words(sentence):
        return False
    next_line = after[len(sentence) :].lstrip(" .\n").partition("\n")[0]
    listed = _opening_choice(next_line, options)
    return listed is not None and listed.answer != letter and _is_bare(listed.after, options)


def _is_bare(after: str, options: Options) -> bool:
    """Say whether the text after a choice has no words, or goes straight on to another choice."""
    return not _has_words(after) or _opening_choice(after.lstrip(" .;"), options) is not None


def _unannounced_letter(text: str, options: Options) -> str | None:
    """Return the choice that is the reply's last line, opens its first, or stands in its prose.

    A line does not count if it is one of a list, or of a walk through the options.
    """
    lines = list(filter(_has_words, _STEP_NUMBER.sub("", text).splitlines()))
    if not lines:
        return None
    choices = [_choice_of_line(line, options) for line in lines]
    first, last = choices[0], choices[-1]
    has_several = len({choice.answer for choice in choices if choice}) > 1
    if last and not _has_words(last.after):
        is_lone_letter = len(lines[-1].strip(" ().")) == 1
        if not has_several or (is_lone_letter and choices[-2] is None):
            return last.answer
    if has_several:
        return None
    if first:
        opening = Announcement(lines[0], "\n".join(["", *lines[1:]]), is_enclosed=False)
        reading = _read(options, opening)
        return reading.answer if reading else None
    return _letter_in_prose("\n".join(lines), options)


def _choice_of_line(line: str, options: Options) -> Reading | None:
    """Read the option that opens a line, unless it is only the subject of a sentence.

    "London is in England, so it is Paris" does not choose London.
    """
    choice = _opening_choice(line, options)
    is_subject = choice and re.match(" [a-z]", choice.after) and not _PUNCTUATED_LABEL.match(line)
    return None if is_subject else choice


def _letter_in_prose(text: str, options: Options) -> str | None:
    """Return the one option that the last sentence affirms.

    The first sentence counts instead if no later one names an option.
    """
    first, *later = _SENTENCE_BREAK.split(text)
    sentence = later[-1] if _options_in("\n".join(later), options) else first
    named = _options_in(sentence, options)
    if len(named) != 1 or _NEGATION.search(sentence) or sentence.endswith("?"):
        return None
    rejections = filter(_REJECTION.search, [first, *later])
    is_rejected = any(_options_in(rejection, options) == named for rejection in rejections)
    return None if is_rejected else named.pop()


def _options_in(text: str, options: Options) -> set[str]:
    """Return the options that `text` names, by their letters or by their texts as whole words."""
    named = set()
    # A text is removed once it is found, so that "Vitamin A" does not also name option A.
    for letter, option in sorted(options.items(), key=lambda item: -len(item[1])):
        if option:
            whole = rf"(?i)(?<![\w.-]){re.escape(option)}(?!{_WORD_GOES_ON.pattern})"
            text, count = re.subn(whole, "", text)
            if count:
                named.add(letter)
    letters = {(capital or small).upper() for capital, small in _ANY_LETTER.findall(text)}
    return named | (letters & options.keys())


def _has_words(text: str) -> bool:
    return re.search(r"\w", text) is not None


def _skip(pattern: re.Pattern[str], text: str) -> int:
    """Return the length of what `pattern` matches at the start of `text`, which may be nothing."""
    found = pattern.match(text)
    return found.end() if found else 0
