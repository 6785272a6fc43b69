"""This module makes tools of a user's functions, from their signatures and docstrings."""

import asyncio
import inspect
import json
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any

import docstring_parser
from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import to_jsonable_python

from nemo_rl.environments.spec import Target
from nemo_rl.environments.tools.types import Arguments, Tool, ToolResult
from nemo_rl.errors import UserError


def load_functions(targets: Sequence[Target]) -> list[Tool]:
    """Import the functions as tools. Those from one file share its module."""
    modules: dict[Path, ModuleType] = {}
    tools = []
    for target in targets:
        with target.imported("function", "a function that can be a tool", modules) as function:
            tools.append(_tool_of(target.path.rpartition(":")[2], function))
    return tools


class _WithoutTitles(GenerateJsonSchema):
    """A title only repeats the parameter's name, and would cost tokens in every prompt."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def _tool_of(name: str, function: Any) -> Tool:
    if inspect.isclass(function):
        raise UserError("a tool is a function; for a class, use class_path")
    documented = function.func if isinstance(function, partial) else function
    docstring = docstring_parser.parse(inspect.getdoc(documented) or "")
    model = _arguments_model(function)
    parameters = model.model_json_schema(schema_generator=_WithoutTitles)
    del parameters["title"], parameters["additionalProperties"]
    for entry in docstring.params:
        if entry.description and entry.arg_name in parameters["properties"]:
            parameters["properties"][entry.arg_name].setdefault("description", entry.description)
    description = (docstring.description or "").strip()
    return Tool(name, description, parameters, partial(_call, function, model))


def _arguments_model(function: Callable[..., Any]) -> type[BaseModel]:
    """Return a model whose fields have the function's parameters as their aliases.

    The fields have other names, since pydantic reserves some, such as `schema` and `copy`.
    """
    fields: dict[str, Any] = {}
    for name, parameter in inspect.signature(function, eval_str=True).parameters.items():
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise UserError(
                f"its parameter {name} is {parameter.kind.description}, and the model gives each "
                "argument by its name; use plain parameters"
            )
        if parameter.annotation is parameter.empty:
            raise UserError(
                f"its parameter {name} has no type, which the model must be told; write it like "
                f"`{name}: str`"
            )
        default = ... if parameter.default is parameter.empty else parameter.default
        fields[f"argument_{name}"] = (Annotated[parameter.annotation, Field(alias=name)], default)
    return create_model("Arguments", __config__=ConfigDict(extra="forbid"), **fields)


async def _call(
    function: Callable[..., Any], model: type[BaseModel], arguments: Arguments
) -> ToolResult:
    try:
        checked = model.model_validate(arguments)
    except ValidationError as error:
        return ToolResult.of_bad_arguments([(each["loc"], each["msg"]) for each in error.errors()])
    kwargs = {field.removeprefix("argument_"): value for field, value in checked}
    if inspect.iscoroutinefunction(function):
        value = function(**kwargs)
    else:
        value = await asyncio.to_thread(_call_in_thread, function, kwargs)
    if inspect.isawaitable(value):
        value = await value
    return value if isinstance(value, ToolResult) else ToolResult(_text_of(value))


def _call_in_thread(function: Callable[..., Any], kwargs: Arguments) -> Any:
    try:
        return function(**kwargs)
    except BaseException as error:  # A future cannot carry every exception, such as StopIteration.
        return ToolResult.of_exception(error)


def _text_of(value: Any) -> str:
    """Return text as it is, and anything else as JSON."""
    plain = value if isinstance(value, str) else to_jsonable_python(value, fallback=_fallback)
    return plain if isinstance(plain, str) else json.dumps(plain, ensure_ascii=False)


def _fallback(value: Any) -> Any:
    """Convert a value of a type that pydantic does not know, such as one of NumPy's."""
    return value.tolist() if hasattr(value, "tolist") else str(value)
