"""This module has the base class of every config section, and the types that keys share."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field
from pydantic_core import ErrorDetails


class Section(BaseModel):
    """A section is an immutable map of config keys. By default, it refuses undeclared keys."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
    )


class Feature(Section):
    """A feature is a section whose other keys do nothing while its `enabled` is false."""

    enabled: bool = False


def keys_of_disabled_features(section: Section, prefix: str = "") -> Iterator[str]:
    """Yield the keys that have no effect because their `Feature` is off.

    Only keys under `section` that differ from their defaults are yielded.
    """
    if isinstance(section, Feature) and not section.enabled:
        for name in section.model_dump(exclude_defaults=True, exclude={"enabled"}):
            yield prefix + name
        return
    for name, value in section:
        if isinstance(value, Section):
            yield from keys_of_disabled_features(value, f"{prefix}{name}.")


def _not_a_flag(value: Any) -> Any:
    """Refuse `true` and `false`, which pydantic would take for 1 and 0."""
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


def _all_text(variables: Any) -> Any:
    """Refuse an environment variable whose value YAML has read as a boolean, null, list or map.

    Null in place of the whole map of variables is read as an empty map.
    """
    if variables is None:
        return {}
    if not isinstance(variables, dict):
        return variables  # Pydantic refuses it next.
    for name, value in variables.items():
        # YAML reads each of `NAME=value`, `NAME:value` and `NAME value` as one key. The messages
        # give only the NAME, because the value may be a secret.
        variable, *rest = re.split(r"[=:\s]", str(name), maxsplit=1)
        if value is None and rest:
            raise ValueError(f"write {variable}: value, with no `=` and a space after the colon")
        if type(value) not in (str, int, float):
            raise ValueError(
                f"YAML does not read the value of {variable} as text; put it in quotes"
            )
    return variables


def _number_as_name(value: Any) -> Any:
    """Accept a folder with a name such as 2026, which YAML reads as a number."""
    return str(value) if type(value) is int else value


Number = Annotated[float, BeforeValidator(_not_a_flag)]
Positive = Annotated[Number, Field(gt=0)]
NonNegative = Annotated[Number, Field(ge=0)]
Natural = Annotated[int, Field(ge=0), BeforeValidator(_not_a_flag)]
Count = Annotated[int, Field(ge=1), BeforeValidator(_not_a_flag)]
Name = Annotated[str, Field(min_length=1)]
Variables = Annotated[dict[str, str], BeforeValidator(_all_text)]
Folder = Annotated[Path, BeforeValidator(_number_as_name)]


def unsupported_unless(off: object, feature: str) -> AfterValidator:
    """Return a validator for a feature that we lack, which refuses any value but `off`."""

    def check(value: object) -> object:
        if value != off:
            raise ValueError(f"{feature} is not supported")
        return value

    return AfterValidator(check)


def message_of(problem: ErrorDetails) -> str:
    """Return what a validator said, without the prefix that pydantic adds."""
    return problem["msg"].removeprefix("Value error, ")
