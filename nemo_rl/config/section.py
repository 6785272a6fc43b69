"""What every section of the schema shares."""

import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
    )


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


def _all_text(variables: Any) -> Any:
    for name, value in variables.items() if isinstance(variables, dict) else ():
        # YAML takes `NAME=value`, `NAME:value` and `NAME value` for names. The value stays unsaid.
        variable, *rest = re.split(r"[=:\s]", str(name), maxsplit=1)
        if value is None and rest:
            raise ValueError(f"write {variable}: value, with no `=` and a space after the colon")
        if type(value) not in (str, int, float):
            raise ValueError(
                f"YAML does not read the value of {variable} as text; put it in quotes"
            )
    return {} if variables is None else variables


Number = Annotated[float, BeforeValidator(_not_a_flag)]
Positive = Annotated[Number, Field(gt=0)]
NonNegative = Annotated[Number, Field(ge=0)]
Natural = Annotated[int, Field(ge=0), BeforeValidator(_not_a_flag)]
Count = Annotated[int, Field(ge=1), BeforeValidator(_not_a_flag)]
Name = Annotated[str, Field(min_length=1)]
Variables = Annotated[dict[str, str], BeforeValidator(_all_text)]
Folder = Annotated[Path, BeforeValidator(lambda it: str(it) if type(it) is int else it)]


def only(off: object, feature: str) -> AfterValidator:
    """Marks the switch of a feature that we lack: any value but `off` is refused by name."""

    def check(value: object) -> object:
        if value != off:
            raise ValueError(f"{feature} is not supported")
        return value

    return AfterValidator(check)
