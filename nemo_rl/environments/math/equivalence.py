"""This module decides whether two parsed answers are the same.

Math-Verify's own comparison is not used, as a policy can exploit it: it rounds to six decimal
places, and treats any equation as equal to its right side. It also solves equations, so a reply
could score by restating the problem.
"""

from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import sympy
from math_verify.grader import sympy_symbolic_eq
from sympy.core.function import AppliedUndef
from sympy.core.relational import Relational

from nemo_rl.environments.math.parsing import PERCENT, BareList, Parsed, exact

# A decimal matches any value that rounds to it, if it has at least this many decimal places and
# significant digits.
_ROUNDED_PLACES, _ROUNDED_DIGITS = 6, 5
_FLOAT_DIGITS = 15
_CONDITIONS = (Relational, sympy.And, sympy.Or)


def are_equivalent(gold: Parsed, guess: Parsed) -> bool:
    """Say whether a reply's answer has the expected value. If SymPy raises, the result is False."""
    try:
        return _Comparison(gold.decimals, guess.decimals).same(gold.value, guess.value)
    except Exception:  # SymPy fails in many ways on what has no value, such as a sum of sets.
        return False


class _Comparison:
    """This compares an expected value with a reply's, allowing for how each was rounded."""

    def __init__(self, gold: Sequence[Decimal], guess: Sequence[Decimal]) -> None:
        self._gold_errors = _rounding_errors(gold) | _float_errors(gold)
        self._guess_errors = _rounding_errors(guess)

    def same(self, gold: Any, guess: Any) -> bool:
        """Compare two values of any kind, after taking off a name such as the `x =` of `x = 5`."""
        gold_name, gold_value = self._assigned(gold)
        guess_name, guess_value = self._assigned(guess)
        if gold_name is not None and gold_name == guess_name:
            return self.same(gold_value, guess_value)
        if _is_condition(gold) and _is_condition(guess):
            # `x \in (1, 2)` is parsed as an equation, and may be compared with `1 < x < 2`.
            if _is_interval(gold_value) != _is_interval(guess_value):
                same_variable = gold.free_symbols == guess.free_symbols
                return same_variable and self.same(gold_value, guess_value)
            return self._same_conditions(gold, guess)
        if gold_name is not None or guess_name is not None:
            return self.same(gold_value, guess_value)
        result = self._result(guess) if isinstance(guess, sympy.Eq | sympy.And) else None
        if result is not None:
            return self.same(gold, result)
        if _is_condition(gold) or _is_condition(guess):
            return self._same_conditions(gold, guess)
        if isinstance(guess, BareList) and not isinstance(gold, sympy.Set | sympy.Tuple):
            return all(self.same(gold, item) for item in guess.args)  # As in "0.5 or 1/2".
        if any(isinstance(side, sympy.Set | sympy.Tuple) for side in (gold, guess)):
            return self._same_collections(gold, guess)
        if gold.is_Matrix or guess.is_Matrix:
            gold, guess = gold.doit(), guess.doit()
            return gold.shape == guess.shape and self._same_in_order([*gold], [*guess])
        return self._same_quantities(gold.doit(), guess.doit())

    def _assigned(self, value: Any) -> tuple[Any, Any]:
        """Split `x = 5` or `x = 2 + 3 = 5` into name and value, or else return (None, value)."""
        name, *sides = _sides(value) or [None]
        if _is_name(name) and all(
            _is_name(side) or self.same(sides[-1], side) for side in sides[:-1]
        ):
            return name, sides[-1]
        return None, value

    def _result(self, equation: Any) -> Any:
        """Return the last side of a true calculation such as `2 + 3 = 5`, or else None."""
        sides = _sides(equation)
        if sides and all(self.same(sides[-1], side) for side in sides[:-1]):
            return sides[-1]
        return None

    def _same_quantities(self, gold: Any, guess: Any) -> bool:
        """Compare two scalars, either of which may be a percentage.

        A percentage equals its fraction, as 50% equals 0.5. It can also equal its bare number, as
        50% equals 50, since many data sets omit the percent sign. But the expected number must then
        be at least 1 in magnitude: 0.5% does not equal 0.5, which could mean 50%.
        """
        as_fraction = (side.subs(PERCENT, sympy.Rational(1, 100)) for side in (gold, guess))
        if self._same_values(*as_fraction):
            return True
        if gold.has(PERCENT) == guess.has(PERCENT):
            return False
        gold, guess = gold.subs(PERCENT, 1), guess.subs(PERCENT, 1)
        return bool(gold.is_Rational and abs(gold) >= 1) and self._same_values(gold, guess)

    def _same_values(self, gold: Any, guess: Any) -> bool:
        """Say whether two scalars are equal. An undefined value, such as 1/0, equals nothing.

        They must be exactly equal, unless one was written as a decimal with at least
        `_ROUNDED_PLACES` places and `_ROUNDED_DIGITS` significant digits. They may then differ by
        that decimal's rounding error, so 0.333333 equals 1/3, and 0.33 does not. For an expected
        value that was printed from a float, `_float_errors` gives the error instead.
        """
        if gold.has(sympy.nan, sympy.zoo) or guess.has(sympy.nan, sympy.zoo):
            return False
        if gold == guess:
            return True
        difference = gold - guess
        if not difference.is_number:
            return bool(sympy_symbolic_eq(gold, guess))
        gold_error = self._gold_errors.get(abs(gold), 0)
        error = max(gold_error, self._guess_errors.get(abs(guess), 0))
        if error:
            return bool(abs(difference) <= error)
        return difference.is_zero is not False and difference.equals(0) is True

    def _same_collections(self, gold: Any, guess: Any) -> bool:
        """Compare two values of which at least one is a set, an interval, a tuple or a list."""
        if _is_interval(gold) and _is_interval(guess):
            if isinstance(gold, sympy.Interval) and isinstance(guess, sympy.Interval):
                same_ends = self._same_in_order([gold.start, gold.end], [guess.start, guess.end])
                brackets = {(side.left_open, side.right_open) for side in (gold, guess)}
                return same_ends and len(brackets) == 1
            return gold.doit().symmetric_difference(guess.doit()) is sympy.S.EmptySet
        if _is_singleton(gold) or _is_singleton(guess):
            return self.same(
                *(side.args[0] if _is_singleton(side) else side for side in (gold, guess))
            )
        golds, guesses = _items(gold), _items(guess)
        if not golds or not guesses:
            return bool(gold == guess)
        if _is_ordered(gold) or _is_ordered(guess):
            # The items of a tuple may be given without brackets, but not as a set.
            no_set = all(_is_ordered(side) or isinstance(side, BareList) for side in (gold, guess))
            return no_set and self._same_in_order(golds, guesses)
        if _has_distinct_names(golds) != _has_distinct_names(guesses):
            return self._same_in_order(golds, guesses)
        return self._same_in_any_order(golds, guesses)

    def _same_in_any_order(self, golds: Sequence[Any], guesses: Sequence[Any]) -> bool:
        unmatched = list(guesses)
        for gold in golds:
            match = next((guess for guess in unmatched if self.same(gold, guess)), None)
            if match is None:
                return False
            unmatched.remove(match)
        return not unmatched

    def _same_in_order(self, golds: Sequence[Any], guesses: Sequence[Any]) -> bool:
        return len(golds) == len(guesses) and all(map(self.same, golds, guesses))

    def _same_conditions(self, gold: Any, guess: Any) -> bool:
        """Compare two values of which at least one is an equation or an inequality."""
        if gold == guess:
            return True
        if _is_solved(gold):
            # To restate the problem, as `2x = 10` for `x = 5`, is no answer.
            return _is_solved(guess) and self._same_solutions(gold, guess)
        if isinstance(gold, Relational) and isinstance(guess, Relational):
            return _are_proportional(gold, guess)
        if any(
            isinstance(gold, kind) and isinstance(guess, kind) for kind in (sympy.And, sympy.Or)
        ):
            return self._same_in_any_order(gold.args, guess.args)
        return False

    def _same_solutions(self, gold: Any, guess: Any) -> bool:
        if _is_condition(gold) and _is_condition(guess) and gold.free_symbols != guess.free_symbols:
            return False
        return self._same_collections(_as_set(gold), _as_set(guess))


def _rounding_errors(decimals: Sequence[Decimal]) -> dict[Any, Any]:
    """Map each decimal's magnitude to its largest rounding error, as 0.333333 to 0.0000005.

    A decimal is left out, and so must match exactly, unless it has at least `_ROUNDED_PLACES`
    decimal places and `_ROUNDED_DIGITS` significant digits.
    """
    errors = {}
    for number in decimals:
        places = -int(number.as_tuple().exponent)
        if places >= _ROUNDED_PLACES and _digits(number) >= _ROUNDED_DIGITS:
            errors[abs(exact(number))] = sympy.Rational(1, 2 * 10**places)
    return errors


def _float_errors(decimals: Sequence[Decimal]) -> dict[Any, Any]:
    """Map each decimal that was printed from a float to the error that is allowed for it.

    Only about `_FLOAT_DIGITS` significant digits are trusted, so 0.30000000000000004 matches 0.3.
    """
    floats = [
        number
        for number in decimals
        if _digits(number) > _FLOAT_DIGITS and number == Decimal(repr(float(number)))
    ]
    return {value: value / 10**_FLOAT_DIGITS for value in _rounding_errors(floats)}


def _digits(number: Decimal) -> int:
    """Count a number's significant digits, without trailing zeros. So 0.500000 has one."""
    return len("".join(map(str, number.as_tuple().digits)).strip("0"))


def _is_condition(value: Any) -> bool:
    return isinstance(value, _CONDITIONS)


def _is_interval(value: Any) -> bool:
    """Say whether a value is a set other than a `FiniteSet`, such as an interval or a union."""
    return isinstance(value, sympy.Set) and not isinstance(value, sympy.FiniteSet)


def _is_singleton(value: Any) -> bool:
    return isinstance(value, sympy.FiniteSet) and len(_items(value)) == 1


def _is_ordered(value: Any) -> bool:
    """Say whether a value may be a tuple. Open intervals count, since `(1, 2)` is parsed as one."""
    return isinstance(value, sympy.Tuple) or (isinstance(value, sympy.Interval) and value.is_open)


def _items(value: Any) -> list[Any]:
    """Return the items of a tuple, list or finite set in their written order, or else [].

    Assignments to different variables, such as `y = 2, x = 1`, are sorted by variable.
    """
    if _is_ordered(value):
        return [value.start, value.end] if isinstance(value, sympy.Interval) else [*value.args]
    if not isinstance(value, sympy.FiniteSet):
        return []
    items = list(getattr(value, "_unsorted_args", value.args))
    return sorted(items, key=lambda item: str(item.lhs)) if _has_distinct_names(items) else items


def _has_distinct_names(items: Sequence[Any]) -> bool:
    """Say whether the items assign different variables, as `x = 1, y = 2` do.

    Subscripts are ignored, so `x_1 = 1, x_2 = 2` count as two values of one variable.
    """
    if not all(isinstance(item, sympy.Eq) and _is_name(item.lhs) for item in items):
        return False
    return len({str(item.lhs).partition("_")[0] for item in items}) > 1


def _sides(value: Any) -> list[Any]:
    """Return the sides of an equation or of a chain of equations, or [] for any other value."""
    equations = getattr(value, "_unsorted_args", []) if isinstance(value, sympy.And) else [value]
    if not equations or not all(isinstance(equation, sympy.Eq) for equation in equations):
        return []
    return [equations[0].lhs, *(equation.rhs for equation in equations)]


def _is_name(value: Any) -> bool:
    r"""Say whether a value can stand on the left of an answer, as its name.

    `x`, `f(x)`, `(x, y)`, `\angle ABC` and limits can. `x + y` and `xy` cannot.
    """
    if isinstance(value, sympy.Tuple):
        return all(map(_is_name, value))
    if isinstance(value, sympy.Mul):
        return all(part.is_Symbol for part in value.args) and not str(value).islower()
    return isinstance(value, sympy.Symbol | AppliedUndef | sympy.Limit)


def _is_solved(value: Any) -> bool:
    """Say whether a value states a solution, and not a problem that is still to be solved.

    A set does. So does a condition that only compares one bare variable with constants, such as
    `x = 5` or `1 < x < 2`, but not `2x = 10`.
    """
    if not _is_condition(value):
        return isinstance(value, sympy.Set)
    sides = [side for relation in value.atoms(Relational) for side in relation.args]
    return len(value.free_symbols) == 1 and all(side.is_Symbol or side.is_number for side in sides)


def _as_set(value: Any) -> Any:
    if not _is_condition(value):
        return value
    if isinstance(value, Relational):
        return value.as_set()
    combine = sympy.Intersection if isinstance(value, sympy.And) else sympy.Union
    return combine(*map(_as_set, value.args))


def _are_proportional(gold: Any, guess: Any) -> bool:
    """Say whether one relation is the other with terms moved, or multiplied by a constant."""
    ratio = sympy.simplify(((gold.lhs - gold.rhs) / (guess.lhs - guess.rhs)).doit())
    if not (ratio.is_number and ratio.is_finite and ratio.is_nonzero and gold.free_symbols):
        return False
    return bool(gold.rel_op == (guess if ratio > 0 else guess.reversed).rel_op)
