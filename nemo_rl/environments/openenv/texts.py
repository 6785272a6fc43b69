"""This module turns a reply into an OpenEnv action, and an observation into text."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

from nemo_rl.data.chat.reasoning import after_reasoning

_OBJECT_START = re.compile(r'\{\s*["}]')
_MOST_BROKEN_OBJECTS = 100


class NoAction(Exception):
    """The reply holds no action. The message is meant for the model."""


@dataclass(frozen=True)
class ActionFormat:
    """This says how the model must write the actions of one server."""

    instructions: str = ""
    """The model is told this with the first observation."""
    text_field: str | None = None
    """If this is set, the reply itself is the value of this field."""
    only_field: str | None = None
    """A reply that holds no JSON object may be just the value of this field, such as `2`."""
    calls_tools: bool = False

    @classmethod
    def of_schema(cls, schema: dict[str, Any]) -> Self:
        """Return the format for actions that have this JSON schema."""
        fields = action_fields(schema)
        needed = schema.get("required") or list(fields)
        only_field = needed[0] if len(needed) == 1 else None
        if only_field in fields and _is_free_text(fields[only_field]):
            return cls(text_field=only_field)
        shown = {key: schema[key] for key in ("required", "$defs") if key in schema}
        described = _as_json({"properties": fields, **shown})
        return cls(
            f"Reply with a JSON object that fits this schema:\n{described}", None, only_field
        )

    @classmethod
    def of_tools(cls, tools: list[dict[str, Any]]) -> Self:
        """Return the format for a server whose actions are calls to these MCP tools."""
        listed = "\n".join(map(_as_json, tools))
        form = '{"tool_name": NAME, "arguments": {...}}'
        return cls(f"Reply with {form} to call one of these tools:\n{listed}", calls_tools=True)

    def action(self, reply: str) -> dict[str, Any]:
        """Return the action in the text that follows the reply's reasoning, or raise NoAction."""
        text = after_reasoning(reply).strip()
        if self.text_field:
            return {self.text_field: text}
        if (action := _last_object(text)) is not None:
            return action | {"type": "call_tool"} if self.calls_tools else action
        if not self.only_field:
            raise NoAction("the reply holds no JSON object")
        with suppress(ValueError, RecursionError):
            return {self.only_field: json.loads(text)}
        return {self.only_field: text}


def action_fields(schema: dict[str, Any]) -> dict[str, Any]:
    """Return the schemas of an action's fields, without the `metadata` that every action has."""
    return {name: it for name, it in schema.get("properties", {}).items() if name != "metadata"}


def observation_text(observation: dict[str, Any], names: list[str] | None) -> str:
    """Return the named fields as JSON, or the text itself if there is one field and it holds text.

    Without `names`, only `metadata` is left out, since a server may keep its answer there.
    """
    if names is None:
        names = [name for name in observation if name != "metadata"]
    shown = {name: observation[name] for name in names if name in observation}
    if len(shown) == 1 and isinstance(text := next(iter(shown.values())), str):
        return text
    return _as_json(shown) if shown else ""


def _is_free_text(schema: dict[str, Any]) -> bool:
    options = [it for it in schema.get("anyOf", [schema]) if it.get("type") != "null"]
    return all(it.get("type") == "string" and not it.keys() & {"enum", "const"} for it in options)


def _last_object(text: str) -> dict[str, Any] | None:
    """Return the last JSON object in `text` that is not inside another, broken or whole."""
    found, position, broken = None, 0, 0
    while broken < _MOST_BROKEN_OBJECTS and (start := _OBJECT_START.search(text, position)):
        try:
            found, position = json.JSONDecoder().raw_decode(text, start.start())
        except (ValueError, RecursionError) as error:
            found, position, broken = None, max(getattr(error, "pos", 0), start.end()), broken + 1
    return found


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
