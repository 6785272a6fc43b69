"""This module reads a row's tool schemas and calls, which data sets often hold as JSON text."""

import json
from typing import Any

from nemo_rl.errors import UserError


def parse_json(value: Any, name: str, where: str) -> Any:
    """Parse text as JSON, giving None if it is blank. Return a value that is not text unchanged."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value) if value.strip() else None
    except (ValueError, RecursionError) as error:
        raise UserError(
            f"{where}: {name} is text, so it must be valid JSON, and {value[:80]!r} is not: {error}"
        ) from error


def read_tools(row: dict[str, Any], where: str) -> list[Any] | None:
    """Return the schemas in the row's `tools` column and in OpenAI's older `functions` column.

    The result is None if the row has no schemas.
    """
    tools = _schemas(row, "tools", where) + [
        schema if "function" in schema else {"type": "function", "function": schema}
        for schema in _schemas(row, "functions", where)
    ]
    return tools or None


def read_calls(raw: Any, where: str) -> list[Any]:
    """Return a message's tool calls, each with its arguments as a map.

    `raw` is one call or a list of calls, and may be JSON text. An entry of the list that is text,
    and does not start with `{`, is passed to the chat template unchanged.
    """
    calls: list[Any] = []
    for call in _as_list(parse_json(raw, "a tool call", where)):
        if isinstance(call, str) and not call.lstrip().startswith("{"):
            calls.append(call)
            continue
        call = parse_json(call, "a tool call", where)
        function = function_of(call)
        if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
            raise UserError(f"{where}: a tool call needs a name, and {call!r:.80} has none")
        calls.append(with_function(call, arguments=_arguments(function, where)))
    return calls


def function_of(entry: Any) -> Any:
    """Return the part of a call or schema that has its name. OpenAI nests it under `function`."""
    return entry.get("function", entry) if isinstance(entry, dict) else entry


def with_function(entry: dict[str, Any], **changes: Any) -> dict[str, Any]:
    """Copy a call or schema, with changes to the part that `function_of` returns."""
    if "function" in entry:
        return entry | {"function": entry["function"] | changes}
    return entry | changes


def _arguments(function: dict[str, Any], where: str) -> dict[str, Any]:
    name = f"`arguments` of the call of {function['name']!r}"
    # In Llama's format, a call's arguments are named `parameters`.
    arguments = parse_json(function.get("arguments", function.get("parameters")), name, where)
    others = function.keys() - {"name", "arguments", "id", "type"}
    if arguments is None and others:
        raise UserError(f"{where}: {name} is missing; it has only {sorted(others)}")
    if not isinstance(arguments, dict | None):
        raise UserError(f"{where}: {name} must be a JSON object, not {arguments!r:.80}")
    return arguments or {}


def _schemas(row: dict[str, Any], column: str, where: str) -> list[Any]:
    schemas = []
    for entry in _as_list(parse_json(row.get(column), column, where)):
        schema = parse_json(entry, f"an entry of {column}", where)
        function = function_of(schema)
        if not isinstance(function, dict):
            raise UserError(
                f"{where}: {column} must list JSON schemas, not {schema!r:.80}; if the column "
                "holds something else, rename it"
            )
        parameters = function.get("parameters")
        if isinstance(parameters, str):
            parsed = parse_json(parameters, "a tool's `parameters`", where)
            schema = with_function(schema, parameters=parsed or {})
        schemas.append(schema)
    return schemas


def _as_list(value: Any) -> list[Any]:
    if not value:
        return []
    return value if isinstance(value, list) else [value]
