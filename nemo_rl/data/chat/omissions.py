"""This module finds the parts of a row that a chat template leaves out.

A tracer, which is a short numbered string, is added to each part of a copy of the row. The copy is
rendered, and a part whose tracer is missing was left out. Searching the text for the part itself
would be unreliable: a template may escape the part, and a short one may occur elsewhere by chance.
"""

import re
from typing import Any

from nemo_rl.data.chat.messages import (
    LOSS_MARKS,
    REASONING_FIELDS,
    Message,
    Messages,
    last_user_index,
)
from nemo_rl.data.chat.template import END_THINK, THINK, ChatTemplate
from nemo_rl.data.chat.tools import function_of, with_function
from nemo_rl.errors import UserError

_TRACER = re.compile(r"~7391(\d+)~")
_THINK_TAG = re.compile(f"({THINK}|{END_THINK})")
_TRACED_FIELDS = {"role", "content", "tool_calls", *REASONING_FIELDS}
_SILENT_FIELDS = _TRACED_FIELDS | LOSS_MARKS | {"id", "tool_call_id"}

# A template may leave out these parts. Each becomes a warning, in which {} takes the count.
_EARLIER_REASONING = "the reasoning before the last user message in {} rows"
_UNCALLED_TOOLS = "the tools of {} rows, whose replies call none"


def check_omissions(
    template: ChatTemplate,
    messages: Messages,
    variables: dict[str, Any],
    where: str,
    for_generation: bool,
) -> tuple[str, ...]:
    """Refuse a row if the template leaves out a required part, and otherwise return notices.

    The content, reasoning and tool calls of the messages are required, and so are the row's tools.
    Two parts are exceptions, whose omission only gives a notice, which is the text of a warning.
    One is the reasoning before the last user message, since a model is served without it too. The
    other is the tools of an SFT row that calls none, since no reply depends on them. Fields and
    variables that the template ignores also give notices.
    """
    notices = _unread_names(template, messages, variables)
    if len(messages) == 1 and len(messages[0]) == 2 and not variables:
        return notices  # `ChatTokenizer` has checked that the template writes a lone user message.
    tracers = _Tracers()
    last_question = last_user_index(messages)
    traced = [
        tracers.add_to_message(message, number + 1, number < last_question)
        for number, message in enumerate(messages)
    ]
    if tools := variables.get("tools"):
        system = " ".join(message["content"] for message in messages if message["role"] == "system")
        is_needed = for_generation or any("tool_calls" in message for message in messages)
        traced_tools = [tracers.add_to_tool(tool, system, is_needed) for tool in tools]
        variables = variables | {"tools": traced_tools}
    text = template.render(traced, where, messages[-1]["role"] != "assistant", variables)
    found = {int(number) for number in _TRACER.findall(text)}
    lost = dict.fromkeys(part for number, part in enumerate(tracers.parts) if number not in found)
    cause = "the chat template leaves out" if template.exists else "no chat template writes"
    for part in lost:
        if part not in (_EARLIER_REASONING, _UNCALLED_TOOLS):
            raise UserError(
                f"{where}: {cause} {part}; set policy.tokenizer.chat_template to one that writes "
                "it, or take it out of the row"
            )
    return (*notices, *(f"{cause} {part}" for part in lost))


class _Tracers:
    """This adds numbered tracers to the parts of a row, and remembers what each stands for."""

    def __init__(self) -> None:
        self.parts: list[str] = []
        """`parts[n]` describes the part that tracer `n` is in."""

    def add_to_message(self, message: Message, number: int, is_earlier: bool) -> Message:
        """Return a traced copy of a message. `is_earlier` means before the last user message."""
        name = f"message {number} (from {message['role']!r})"
        is_reply = message["role"] == "assistant"
        may_lose_reasoning = is_reply and is_earlier
        reasoning = _EARLIER_REASONING if may_lose_reasoning else f"the reasoning of {name}"
        # Templates cut reasoning out at these tags, so each segment between them is traced.
        segments = _THINK_TAG.split(message["content"])
        for index in range(0, len(segments), 2):
            if segments[index].strip():
                is_reasoning = is_reply and index < len(segments) - 1
                part = reasoning if is_reasoning else f"the content of {name}"
                # Some models put reasoning between other tags, also at the start of the content.
                # So a lost first tracer in an earlier reply counts as lost reasoning.
                start = self._new(reasoning if may_lose_reasoning else part)
                segments[index] = f"{start}{segments[index]}{self._new(part)}"
        traced = message | {"content": "".join(segments)}
        for field in REASONING_FIELDS:
            if field in message:
                traced[field] = message[field] + self._new(reasoning)
        if calls := message.get("tool_calls"):
            traced["tool_calls"] = [self._add_to_call(call, name) for call in calls]
        return traced

    def add_to_tool(self, tool: Any, system: str, is_needed: bool) -> Any:
        """Return a traced copy of a tool's schema. `is_needed` makes its omission an error.

        A tool whose name is quoted in `system`, the text of the system messages, gets no tracer.
        Some data sets describe their tools there, so the model sees them whatever the template
        does.
        """
        function = function_of(tool)
        name = function.get("name") if isinstance(function, dict) else None
        if not isinstance(name, str) or f'"{name}"' in system or f"'{name}'" in system:
            return tool
        part = f"the tool {name!r} of the row's tools" if is_needed else _UNCALLED_TOOLS
        return with_function(tool, name=name + self._new(part))

    def _add_to_call(self, call: Any, message_name: str) -> Any:
        part = f"the tool call of {message_name}"
        if isinstance(call, str):
            return call + self._new(part)
        function = function_of(call)
        name = function["name"] + self._new(part)
        arguments = function["arguments"]
        if arguments:
            arguments = arguments | {"tracer": self._new(f"the arguments of {part}")}
        return with_function(call, name=name, arguments=arguments)

    def _new(self, part: str) -> str:
        self.parts.append(part)
        return f"~7391{len(self.parts) - 1}~"


def _unread_names(
    template: ChatTemplate, messages: Messages, variables: dict[str, Any]
) -> tuple[str, ...]:
    """Return a notice for each nonstandard message field or variable that the template ignores.

    A name counts as ignored if it does not occur in the template's source.
    """
    names = {("template variable", name) for name in variables.keys() - {"tools"}}
    for message in messages:
        fields = message.keys() - _SILENT_FIELDS
        if message["role"] == "tool":
            fields.discard("name")  # It repeats the name in the call.
        names |= {("message field", field) for field in fields if message[field] not in ("", [])}
    return tuple(
        f"{{}} rows have the {kind} {_escape_braces(repr(name))}, which the template ignores"
        for kind, name in sorted(names)
        if not template.mentions(name)
    )


def _escape_braces(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")
