"""This module rewrites the many ways to type an answer into one form of LaTeX.

It changes only the notation, and does not evaluate the answer.
"""

import re
import unicodedata

WORD_MARK = "\ue000"
r"""This precedes each word that was inside `\text{}`, and so is not a product of variables."""
FUNCTIONS = "arcsin|arccos|arctan|sinh|cosh|tanh|sin|cos|tan|cot|sec|csc|log|ln|exp|sqrt"

_SYMBOLS = str.maketrans(
    dict.fromkeys("\N{MINUS SIGN}\N{EN DASH}\N{HYPHEN}\N{NON-BREAKING HYPHEN}\N{FIGURE DASH}", "-")
    | dict.fromkeys("\N{MULTIPLICATION SIGN}\N{MIDDLE DOT}\N{DOT OPERATOR}", r"\cdot ")
    | dict.fromkeys(f"\N{ZERO WIDTH SPACE}{WORD_MARK}", "")
    | {"÷": "/", "±": r"\pm ", "√": "sqrt", "π": r"\pi ", "∞": r"\infty ", "∅": r"\emptyset "}
    | {"≤": r"\le ", "≥": r"\ge ", "≠": r"\ne ", "≈": r"\approx ", "∈": r"\in "}
    | {"\N{UNION}": r"\cup ", "∩": r"\cap ", "\N{RIGHT SINGLE QUOTATION MARK}": "'", "º": "°"}
)
_SUPERSCRIPTS = re.compile("[⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻]+")
_SUBSCRIPTS = re.compile("[₀-₉]+")
_FRACTIONS = re.compile("[¼-¾⅐-⅞]")

_GAP = r"(?:[^\S\n]|~|\\[,:; ]|\\thinspace ?)"
_COMMA = r"(?:\{,\}|,\\! ?)"
_NUMBER_START = r"(?<![\w.^])(?<!\\frac)(?<!\\frac )"
_GROUPED = re.compile(rf"{_NUMBER_START}[1-9]\d{{0,2}}(?:(?:{_GAP}|{_COMMA})\d{{3}})+(?!\d)")
_GROUPED_DECIMALS = re.compile(rf"(?<=\d\.)(?:\d{{3}}{_GAP})+\d{{1,3}}(?!\d)")
_WITH_COMMAS = re.compile(r"(?<![\d.])\d+(?:,\d+)+")
_THOUSANDS = re.compile(r"[1-9]\d{0,2}(?:,\d{3})+")

_DECORATION = re.compile(
    r"(?<!\\)(?:\$|\\[()\[\]!])|\\(?:left|right|[bB]igg?[lr]?|displaystyle|textstyle|rm|bf)\b\.?"
    r"|\\(?:text)?color\{\w+\}|^[\s*`]+|(?<![\s*`])[\s*`]+$"
)
_SPACE = re.compile(r"(?<!\\)\\(?:[,:; ]|q?quad\b|thinspace\b)|[~\s]")
_ARGUMENT = r"\s*\{((?:[^{}]|\{[^{}]*\})*)\}"
_TEXT = re.compile(rf"\\(?:text(?:bf|it|rm|normal|sf|tt)?|mbox|mathrm|operatorname){_ARGUMENT}")
_STYLE = re.compile(rf"\\(?:math(?:bf|it|sf)|boldsymbol|bm|underline|boxed|fbox){_ARGUMENT}")
_DEGREES = r" ?(?:\^ ?\\circ|\^\{ ?\\circ ?\}|\\degree|°) ?"
_SCALES = {"dozen": 12, "hundred": 100, "thousand": 1000, "lakh": 10**5, "million": 10**6}
_SCALES |= {"crore": 10**7, "billion": 10**9, "trillion": 10**12}
SCALE_WORDS = "|".join(_SCALES)


def ascii_symbols(text: str) -> str:
    """Replace common Unicode math signs, digits and spaces by their ASCII or LaTeX spelling."""
    if text.isascii():
        return text
    text = _SUPERSCRIPTS.sub(lambda found: f"^{{{_nfkc(found[0])}}}", text)
    text = _SUBSCRIPTS.sub(lambda found: f"_{{{_nfkc(found[0])}}}", text)
    text = _FRACTIONS.sub(
        lambda found: r"\frac{{{0}}}{{{2}}}".format(*_fraction_parts(found[0])), text
    )
    return _nfkc(text.translate(_SYMBOLS)).translate(_SYMBOLS)


def _nfkc(text: str) -> str:
    return unicodedata.normalize("NFKC", text)


def _fraction_parts(fraction: str) -> tuple[str, str, str]:
    return _nfkc(fraction).partition("\N{FRACTION SLASH}")


def without_digit_groups(text: str) -> str:
    r"""Remove the separators from numbers such as `1,000`, `1 000`, `1{,}000` and `1\,000`.

    The pair `(1,100)` is left as it is.
    """

    def joined(found: re.Match[str]) -> str:
        return re.sub(r"\D", "", found[0])

    def joined_at_commas(found: re.Match[str]) -> str:
        before = found.string[max(found.start() - 4, 0) : found.start()].rstrip("- ")
        after = found.string[found.end() : found.end() + 3].lstrip()
        is_pair = before.endswith(("(", "[", r"\{")) and after.startswith((")", "]", r"\}"))
        return joined(found) if _THOUSANDS.fullmatch(found[0]) and not is_pair else found[0]

    text = _GROUPED_DECIMALS.sub(joined, _GROUPED.sub(joined, text))
    return _WITH_COMMAS.sub(joined_at_commas, text)


def normalized(answer: str) -> str:
    r"""Return `answer` without styling, and with each notation spelled one way.

    Each word that was inside `\text{}` gets `WORD_MARK` before it. If the answer has `\sin`,
    `\cos`, `\tan` or `\cot`, its angles in degrees are rewritten in radians.
    """
    text = _DECORATION.sub("", ascii_symbols(answer))
    for _ in range(2):  # Styles nest.
        text = _STYLE.sub(r" \1 ", _TEXT.sub(_mark_words, text))
    text = re.sub(" +", " ", _SPACE.sub(" ", text.replace(r"\\", r"\\ "))).strip()
    text = without_digit_groups(re.sub(r"(?<!\.) ?\.$", "", text))
    if re.search(r"\\(?:sin|cos|tan|cot)", text):  # In trigonometry, degrees become radians.
        text = re.sub(rf"(\d+(?:\.\d+)?){_DEGREES}", r"\\frac{\1\\pi}{180}", text)
    for pattern, replacement in _SPELLINGS:
        text = pattern.sub(replacement, text)
    return text.strip()


def _mark_words(text: re.Match[str]) -> str:
    words = re.sub(r"(?<![\\a-zA-Z\ue000])(?=[a-zA-Z])", WORD_MARK, text[1])
    return f" {words} "


def _word_pattern(names: str) -> str:
    """Return a regex that captures one of the `|`-separated `names` as a whole word."""
    return rf"{WORD_MARK}?(?<![\\a-zA-Z])({names})(?![a-zA-Z])"


def _repeating_as_fraction(found: re.Match[str]) -> str:
    r"""Write a repeating decimal, such as `0.1\overline{6}`, as a fraction."""
    whole, fixed, cycle = found.groups()
    numerator = int(whole + fixed + cycle) - int(whole + fixed or "0")
    return rf"\frac{{{numerator}}}{{{'9' * len(cycle)}{'0' * len(fixed)}}}"


_SPELLINGS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"\\[dtc]frac", r"\\frac"),
        (r"\*\*", "^"),
        (r"\^(-\d+)", r"^{\1}"),
        (r"(?<=\d)\{,\}(?=\d)|(?<=^0),(?=\d+$)", "."),  # A decimal comma.
        (r"(?<![\d.])(\d*)\.(\d*) ?\\(?:overline|bar)\{(\d+)\}", _repeating_as_fraction),
        (r"(?<![\d.])\.(?=\d)", "0."),
        (r"(?<![\w.^/])(\d+) (\d+)/(\d+)\b", r"\1\\frac{\2}{\3}"),
        (r"(?<=\d) x (?=\d)", r" \\cdot "),
        (rf" ?(?:\\?%|{_word_pattern(f'per ?{WORD_MARK}?cent|pct')})", "%"),
        (_DEGREES, f" {WORD_MARK}degrees "),
        (rf"(?<=\d) ?(?:\^\{{ ?{WORD_MARK}?|{WORD_MARK})(?:st|nd|rd|th)\b ?\}}?", ""),
        (r"(?<=1)st\b|(?<=2)nd\b|(?<=3)rd\b|(?<=[04-9])th\b|(?<=1\d)th\b", ""),
        (rf"{_word_pattern(FUNCTIONS)}(?= ?[\w({{^\\])", r" \\\1 "),
        (r"\\sqrt ?\(([^()]*)\)", r"\\sqrt{\1}"),
        (r"\\sqrt (\d+(?:\.\d+)?)", r"\\sqrt{\1}"),
        (rf"(?i)(?<=\d) ?{WORD_MARK}?([ap])\. ?{WORD_MARK}?m\b\.?", rf" {WORD_MARK}\1m"),
        (_word_pattern("pi"), r"\\pi "),
        (_word_pattern("[iI]nfinity|inf"), r"\\infty "),
        (rf"^{_word_pattern('negative|minus')} ?(?=[\d\\])", "-"),
        (rf"(\\\$ ?[\d.]+) ?{_word_pattern('M')}", r"\1 million"),  # Elsewhere, M is a unit.
        (rf"(?<=[\d}}]) ?{_word_pattern(f'(?i:{SCALE_WORDS})')}", lambda found: _scale(found[1])),
    )
]


def _scale(word: str) -> str:
    return rf" \cdot {_SCALES[word.lower()]} "
