"""An answer is split into a value and a unit, so that `5 cm` equals 5 but `4ab` is not 4."""

import re
from collections.abc import Iterator
from string import ascii_lowercase
from typing import NamedTuple

from nemo_rl.environments.math.notation import SCALE_WORDS, WORD_MARK

# Each entry is a unit's name, and then its other spellings. Plurals in -s need not be listed.
_SPELLINGS = """
    meter metre m; centimeter centimetre cm; millimeter millimetre mm; kilometer kilometre km;
    inch inches in; foot feet ft; yard yd; mile mi; acre; hectare; mph; kph kmph;
    gram g; kilogram kilo kg; milligram mg; pound lb; ounce oz; ton tonne;
    liter litre L l; milliliter millilitre mL ml; gallon gal; quart qt; pint; cup;
    second sec s; millisecond ms; minute min; hour hr h; day; week; month; year yr; am AM; pm PM;
    dollar USD; cent; euro; yen; rupee; degree deg; radian rad; celsius C; fahrenheit F; kelvin K;
    newton N; joule J; watt W; volt V; ampere amp A; hertz Hz; pascal Pa; ohm; mole mol;
    molar M; mM; Nm; cc; dm; dL; kN; mA; mV; kV; MJ; MW; kHz; MHz; GHz; MPa; atm; dB; ns; kcal;
    kJ; kW; kWh; kPa; eV; nm; KB; MB; GB; TB; ^2 square squared sq; ^3 cubic cubed cu
"""
_NAMES = {
    spelling: entry.split()[0] for entry in _SPELLINGS.split(";") for spelling in entry.split()
}
_MEASURES = {*_NAMES.values()}
# These short spellings are always units. Outside `\text{}`, any other unit of one or two letters
# could as well be a product of variables.
_NEVER_VARIABLES = {"cm", "mm", "km", "kg", "ft", "lb", "oz", "sq", "ml", "mL", "Hz", "MB", "GB"}
_CURRENCIES = {r"\$": "dollar", "€": "euro", "£": "pound", "¥": "yen", "₹": "rupee", "¢": "cent"}
# After a number, these words change it, deny it or offer another.
_NOT_A_UNIT = re.compile(
    r"(?i)\b(?:n?or|and|not?|never|maybe|perhaps|possibly|either|unless|wrong|incorrect|false"
    r"|least|most|plus|minus|negative|factorial|root|power|divided|twice|doubled?|tripled?|half"
    r"|halves|thirds?|(?:four|fif|six|seven|eigh|nin|ten|hundred|thousand)ths?|zero|one|two|three"
    r"|four|five|six|seven|eight|nine|ten|eleven|twelve|(?:thir|four|fif|six|seven|eigh|nine)teen"
    rf"|(?:{SCALE_WORDS}|\w+illion)s?"
    r"|(?:twen|thir|for|fif|six|seven|eigh|nine)ty)\b(?!-)|^\W*(?:squared|cubed)\b"
)
_WORD = re.compile(rf"(?<![\\a-zA-Z{WORD_MARK}])({WORD_MARK}?)([a-zA-Z]+)")
_POWER = re.compile(r"\^ ?\{? ?(-?\d) ?\}?")
_UNIT_TEXT = re.compile(rf"[a-zA-Z{WORD_MARK} /.'()-]*")
# This matches a value with a Chinese unit. The unit cannot hold the characters for "or", "not",
# "half", "negative" and the powers of ten.
_CHINESE_UNIT = re.compile(r"(.*[\d}]) ?((?:(?![或不半负十百千万亿])[\u4e00-\u9fff]){1,4})")
_BASE = re.compile(r"(\d+(?:\.\d+)?)_\{?(\d+)\}?")


class Reading(NamedTuple):
    """A reading is one way to split an answer into a value and units."""

    value: str
    units: frozenset[str]
    is_ambiguous: bool = False
    """This is true if the unit could also be a variable, like the m of `5 m`."""


def readings(answer: str) -> Iterator[Reading]:
    """Yield the ways to split a normalized answer into a value and units.

    A letter such as the m of `5 m` may be a variable or a unit. The first reading treats such
    letters as variables. If the answer has any, a second reading treats them as units.
    """
    currencies = {name for sign, name in _CURRENCIES.items() if sign in answer}
    for sign in _CURRENCIES:
        answer = answer.replace(sign, "")
    if in_base := _BASE.fullmatch(answer):
        yield Reading(in_base[1], frozenset([f"base {in_base[2]}"]))
        return
    if counted := _CHINESE_UNIT.fullmatch(answer):
        yield Reading(counted[1], frozenset([counted[2]]))
        return
    seen = None
    for is_ambiguous in (False, True):
        items = [_split(item, is_ambiguous) for item in answer.split(",")]
        if len({frozenset(units) for _, units in items if units}) > 1:
            items = [(answer, set())]  # In "2 cats, 3 dogs", the words tell the items apart.
        value = ",".join(value for value, _ in items)
        if value != seen:
            units = frozenset(currencies).union(*(units for _, units in items))
            yield Reading(value, units, is_ambiguous)
        seen = value


def have_compatible_units(one: Reading, other: Reading) -> bool:
    """Say whether the words after the numbers of two answers can mean the same thing.

    If both have known units of measurement, those must agree: 5 cm is not 5 kg. Otherwise one
    answer's words must all be among the other's: 5 matches 5 cm, and 5 apples matches 5 red apples.
    If only one answer is a percentage, neither may have a unit of measurement.
    """
    first, second = one.units, other.units
    if ("%" in one.value) != ("%" in other.value) and (first | second) & _MEASURES:
        return False
    if (measures := first & _MEASURES) and (others := second & _MEASURES):
        return measures == others
    return first <= second or second <= first


def is_measure(word: str) -> bool:
    """Say whether `word` can only be a unit of measurement."""
    return _unit_name(word) in _MEASURES and (len(word) > 2 or word in _NEVER_VARIABLES)


def is_word(letters: str) -> bool:
    """Say whether `letters` look like a word, and not like a product such as `abc` or `mgh`."""
    if re.fullmatch("[A-Z]{2,}s", letters):  # As in TVs.
        return True
    is_ordered = letters in ascii_lowercase or (len(letters) == 3 and [*letters] == sorted(letters))
    has_vowel = re.search("[aeiou]", letters.lower()) is not None
    return len(letters) > 2 and has_vowel and letters[1:].islower() and not is_ordered


def _split(item: str, allow_ambiguous: bool) -> tuple[str, set[str]]:
    """Split one item of a list into its value and the names of its units, which may be none."""
    for word in _WORD.finditer(item):
        value, unit = item[: word.start()], item[word.start() :]
        if _starts_unit(word, value, allow_ambiguous):
            if (names := _unit_names(unit)) is None:
                break
            return value.rstrip(" /("), names
    return item, set()


def _starts_unit(word: re.Match[str], before: str, allow_ambiguous: bool) -> bool:
    """Say whether `word` begins the unit of the value `before` it."""
    is_marked, letters = word.groups()
    if not re.search(r"(?:[\d})%]|\\pi) ?[/(]? ?$", before[-6:]):
        return False
    if before.rstrip().endswith(("/", "(")):  # As in `5/hour` and `5 (dollars)`.
        return is_word(letters) or is_measure(letters)
    if is_marked:
        is_hyphenated = word.string.startswith("-", word.end())
        return letters in _NAMES or len(letters) > 2 or letters == "a" or is_hyphenated
    if is_measure(letters) or (allow_ambiguous and letters in _NAMES):
        return True
    return is_word(letters) and (before.endswith(" ") or len(letters) > 4)


def _unit_names(unit: str) -> set[str] | None:
    """Return the standard names and powers in `unit`, or None if it holds more than a unit."""
    powers = {f"^{power.lstrip('-')}" for power in _POWER.findall(unit)} - {"^1"}
    text = _POWER.sub(" ", unit).replace(r"\cdot", " ")
    if not _UNIT_TEXT.fullmatch(text) or _NOT_A_UNIT.search(text.replace(WORD_MARK, "")):
        return None
    words = re.findall(
        r"[a-zA-Z]+", re.sub(rf"(?<=[a-zA-Z])[-']{WORD_MARK}?(?=[a-zA-Z]{{2}}|s\b)", "", text)
    )
    if words == ["a"] or any(len(word) == 1 and word not in (*_NAMES, "a") for word in words):
        return None
    # After the first word, "in" is the preposition.
    names = {_unit_name(words[0]), *(_unit_name(word) for word in words[1:] if word != "in")}
    return (names | powers) - {"per", "a", "unit"}


def _unit_name(word: str) -> str:
    """Return the standard name of a unit, such as "meter" for "metres".

    Any other word of over two letters is returned in lower case, without a plural -s. A shorter one
    is returned as it is.
    """
    if word in _NAMES or len(word) <= 2:
        return _NAMES.get(word, word)
    singular = word.lower().removesuffix("s")
    return _NAMES.get(word.lower()) or _NAMES.get(singular, singular)
