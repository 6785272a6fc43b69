"""This module fits a finished conversation to a chat template that it was not written for.

A reward model's template may know no tools, or no system message. It would then fail on such a
conversation, or hide a part of it from the model.
"""

import json
from collections.abc import Callable

from nemo_rl.data.chat.messages import Message, Messages
from nemo_rl.data.chat.tools import function_of, with_function
from nemo_rl.errors import UserError

_PLAIN_ROLES = ("user", "assistant")


def in_a_form_for(render: Callable[[Messages], str], messages: Messages) -> Messages:
    """Return `messages`, changed as little as it takes for `render` to write every part of them.

    First, tool calls become text of their reply, and observations become messages of the user. If
    that is not enough, so does a system message at the start.
    """
    if all(it["role"] in _PLAIN_ROLES and not it.get("tool_calls") for it in messages):
        return messages
    if _writes_all(render, messages):
        return messages
    plain = [*map(_as_plain, messages)]
    with_system = [messages[0], *plain[1:]]
    keeps_system = messages[0]["role"] == "system" and _writes_all(render, with_system)
    return with_system if keeps_system else plain


def _writes_all(render: Callable[[Messages], str], messages: Messages) -> bool:
    """Mark each tool call and each message of another role, and look for the marks in the text."""
    marks: list[str] = []

    def marked(text: str) -> str:
        marks.append(f"~7391{len(marks)}~")
        return text + marks[-1]

    def traced(message: Message) -> Message:
        if message["role"] not in _PLAIN_ROLES:
            return message | {"content": marked(message["content"])}
        calls = [
            marked(call)
            if isinstance(call, str)
            else with_function(call, name=marked(function_of(call)["name"]))
            for call in message.get("tool_calls") or ()
        ]
        return message | {"tool_calls": calls} if calls else message

    try:
        text = render([*map(traced, messages)])
    except UserError:
        return False
    return all(mark in text for mark in marks)


def _as_plain(message: Message) -> Message:
    if message["role"] not in _PLAIN_ROLES:
        return {"role": "user", "content": message["content"]}
    plain = {name: value for name, value in message.items() if name != "tool_calls"}
    calls = [
        call if isinstance(call, str) else json.dumps(function_of(call), ensure_ascii=False)
        for call in message.get("tool_calls") or ()
    ]
    return plain | {"content": "\n".join(filter(None, [message["content"], *calls]))}
