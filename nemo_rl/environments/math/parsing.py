"""This module parses normalized LaTeX into SymPy with Math-Verify's grammar, with exact numbers."""

import re
from decimal import Decimal
from functools import lru_cache
from typing import Any, NamedTuple

import sympy
from latex2sympy2_extended.latex2sympy2 import ConversionConfig, _Latex2Sympy
from latex2sympy2_extended.math_normalization import NormalizationConfig, normalize_latex
from latex2sympy2_extended.sets import FiniteSet

from nemo_rl.environments.math.notation import WORD_MARK

PERCENT = sympy.Symbol("percent", positive=True)

_PLAIN_NUMBER = re.compile(r"-?\d+(?:\.\d+)?")
_NUMBER_OR_WORD = re.compile(r".*\d|[a-zA-Z]|\\text\{.*")
_FRACTION = re.compile(r"\\frac\{\d+\}\{\d+\}")
_CONJUNCTION = re.compile(rf"(?:, ?)?{WORD_MARK}?(?<![\\a-zA-Z])(and|or)\b")
_REPAIRS = NormalizationConfig(basic_latex=True, malformed_operators=True, boxed="none")
_FOR_THE_GRAMMAR = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        # Scientific notation becomes one number, so that `1e-5` is not Euler's number minus 5.
        (r"(?:^|(?<=[(\[=,])) ?([-+]?\d+(?:\.\d+)?)e([-+]?\d+)(?= ?(?:$|[)\],]))", r"\1E\2"),
        (r"(?<![\w.^/])(\d\.\d+) ?\\(?:times|cdot) ?10\^\{(-\d+)\}", r"\1E\2"),
        # The library would drop the prime of f'.
        (r"(?<=[a-zA-Z])('+)", lambda primes: f"_{{{'p' * len(primes[1])}}}"),
        # The library would read the inverse function f^{-1}(x), and dy/dx, as quotients.
        (r"(?<![\\a-zA-Z])([fgh])\^\{-1\}(?= ?\()", r"\1_{inverse}"),
        (r"\bd([a-z]) ?/ ?d([a-z])\b", r"\\frac{d\1}{d\2}"),
        # A lead-in such as "Answer:" is dropped, and words before "=" become one variable's name.
        (rf"^\\approx|^=|^(?:{WORD_MARK}\w+ )*{WORD_MARK}(?:is |\w\w+ ?:)", ""),
        (r"(?i)^(?:final )?answer ?:", ""),
        (r"^([^\d=]+)\\approx", r"\1="),
        (r"\\approx[^,]*", ""),  # The exact value is the answer.
        (rf"^[a-zA-Z{WORD_MARK} ]{{5,}}=", r"\\text{name}="),
        # As quotients, the ratios 1:2:3 and 1:3:2 would be equal.
        (r"^(\d+) ?: ?(\d+)((?: ?: ?\d+)+)$", lambda ratio: f"({ratio[0].replace(':', ',')})"),
        (rf"{WORD_MARK}([a-zA-Z]{{2,}})", r"\\text{\1}"),
        (WORD_MARK, ""),
        (r"\\frac ?(\\[a-z]+) ?(\d|\{\w+\})", r"\\frac{\1}{\2}"),
        (r"\\langle", "("),
        (r"\\rangle", ")"),
        (r"\\varnothing", r"\\emptyset"),
        (r"(?<=\d),", ", "),  # Thousands separators are already gone, so this is a list.
        ("%", r"\\text{hundredths}"),  # The grammar has percent signs only after digits.
    )
]
# The grammar would drop an ellipsis and a transpose, and read `5!!` as the factorial of 120.
_UNREADABLE = re.compile(r"\\[lc]?dots|\.\.|!!|\d\^\{?T")
# A label before the answer is normally dropped. One that denies or changes the answer, such as
# "wrong:", makes it unreadable instead.
_DENYING_LABEL = re.compile(
    r"(?i)^[^\d=:]*(?:n't|\b(?:not|never|wrong|incorrect|except|than|at \W?(?:least|most)|minus"
    r"|negative|twice|half))\b[^\d=:]*(?:[:=]|\bis\b)"
)


class BareList(FiniteSet):
    """This holds items with commas and no brackets, which may be meant as a set or as a tuple."""


class Parsed(NamedTuple):
    """This is an answer as a SymPy value."""

    value: Any
    decimals: tuple[Decimal, ...]
    """These are its numbers as they were written, which shows how far they may be rounded."""


@lru_cache(maxsize=256)
def parse(latex: str) -> Parsed | None:
    """Return the value of `latex`, or None if a part of it cannot be read.

    A label such as "Answer:", and an approximation that follows an exact value, are dropped first.
    """
    if _PLAIN_NUMBER.fullmatch(latex):
        return Parsed(exact(Decimal(latex)), (Decimal(latex),))
    if _UNREADABLE.search(latex) or _DENYING_LABEL.match(latex):
        return None
    conjunctions = set(_CONJUNCTION.findall(latex))
    text = _CONJUNCTION.sub(",", latex)
    if text.count(r"\pm") == 1 and "," not in text:  # The grammar cannot read a nested \pm.
        text = ", ".join(text.replace(r"\pm", sign) for sign in "+-")
    for pattern, replacement in _FOR_THE_GRAMMAR:
        text = pattern.sub(replacement, text)
    converter = _Converter()
    try:
        value = converter.parse(normalize_latex(text, _REPAIRS))
        return Parsed(_joined(value, conjunctions), tuple(converter.decimals))
    except Exception:  # The library raises plain Exceptions.
        return None


def exact(number: Decimal) -> Any:
    """Return a decimal as a SymPy rational, with no rounding."""
    return sympy.Rational(*number.as_integer_ratio())


def _joined(value: Any, conjunctions: set[str]) -> Any:
    """Turn a list of inequalities that were linked by "and" or by "or" into one condition."""
    if isinstance(value, BareList) and len(conjunctions) == 1:
        kinds = (sympy.Lt, sympy.Le, sympy.Gt, sympy.Ge, sympy.Ne, sympy.And)
        if all(isinstance(item, kinds) for item in value.args):
            return (sympy.And if "and" in conjunctions else sympy.Or)(*value.args)
    return value


class _Converter(_Latex2Sympy):
    """This corrects cases in which latex2sympy2_extended 1.11 parses different answers as equal."""

    def __init__(self) -> None:
        super().__init__(is_real=True, config=ConversionConfig(lowercase_symbols=False))
        self.decimals: list[Decimal] = []

    def parse_number(self, text: str) -> Any:
        """Keep a decimal exact, and record it. The library would round it to a float."""
        self.decimals.append(Decimal(text))
        return exact(self.decimals[-1])

    def convert_atom(self, atom: Any) -> Any:
        r"""Convert one token as the library does, except in two cases.

        `\text{hundredths}`, which has replaced each percent sign, becomes `PERCENT`. A number
        with a subscript, such as `101_2`, becomes a symbol, as the library would drop the `_2`.
        """
        if atom.getText() == r"\text{hundredths}":
            return PERCENT
        if atom.number_subexpr() and "_" in atom.getText():
            return sympy.Symbol(re.sub("[{}]", "", atom.getText()))
        return super().convert_atom(atom)

    def convert_unary(self, unary: Any) -> Any:
        """Turn a derivative into a symbol, as SymPy would take y for a constant and dy/dx for 0."""
        value = super().convert_unary(unary)
        if not isinstance(value, sympy.Expr) or not value.has(sympy.Derivative):
            return value
        derivatives = value.atoms(sympy.Derivative)
        return value.xreplace({part: sympy.Symbol(str(part)) for part in derivatives})

    def convert_postfix_list(self, factors: list[Any], start: int = 0) -> Any:
        """Multiply adjacent factors, but add an integer and a fraction, which are a mixed number.

        The library takes any two adjacent numbers for a mixed number, so it would read both `2(3)`
        and `2 3` as 5. Here `2(3)` is 6, and `2 3` raises ValueError.
        """
        texts = [factor.getText() for factor in factors[start : start + 2]]
        if len(texts) < 2:
            return super().convert_postfix_list(factors, start)
        if _NUMBER_OR_WORD.fullmatch(texts[0]) and _PLAIN_NUMBER.fullmatch(texts[1]):
            raise ValueError("not a product, but something like `2 3` or `5 feet 2`")
        value = self.convert_postfix(factors[start])
        if not isinstance(value, sympy.Rational):
            return super().convert_postfix_list(factors, start)
        if texts[0].isdigit() and _FRACTION.fullmatch(texts[1]):
            start += 1
            value += self.convert_postfix(factors[start])
        if start + 1 == len(factors):
            return value
        return value * self.convert_postfix_list(factors, start + 1)

    def convert_interval(self, interval: Any) -> Any:
        """Keep `[2, 2]` as a pair, and refuse a backward interval.

        The library turns `[2, 2]` into a point, and every backward interval, such as `[3, 1]`, into
        the empty set.
        """
        value = super().convert_interval(interval)
        if isinstance(value, sympy.Interval | sympy.Tuple):
            return value
        if value is sympy.S.EmptySet:
            raise ValueError("a backward interval")
        return sympy.Tuple(*map(self.convert_expr, interval.expr()))

    def convert_elements_to_set_or_tuple(self, elements: list[Any]) -> Any:
        """Return `1, 2` as a `BareList`. The library would make it equal to the set with braces."""
        value = super().convert_elements_to_set_or_tuple(elements)
        is_single = len(elements) == 1 and len(elements[0]) == 1
        return value if is_single else BareList(*value._unsorted_args)
