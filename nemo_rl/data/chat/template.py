"""This module applies a chat template, giving it tool calls and reasoning in the form it takes.

Templates expect different forms, and most silently leave out what they do not expect. So a template
is probed once with small conversations, to find the form that it renders correctly.
"""

import inspect
import json
import re
from functools import cached_property
from typing import Any

from transformers import PreTrainedTokenizerBase
from transformers.utils.chat_template_utils import render_jinja_template

from nemo_rl.data.chat import harmony
from nemo_rl.data.chat.messages import (
    REASONING_FIELDS,
    Message,
    Messages,
    check_text,
    last_user_index,
)
from nemo_rl.data.chat.reasoning import after_reasoning, reasoning_of
from nemo_rl.data.chat.tools import function_of, parse_json, with_function
from nemo_rl.data.images.content_parts import with_parts
from nemo_rl.errors import UserError

THINK, END_THINK = "<think>", "</think>"

HIDDEN_END_THINK = "\ufdd0"  # A noncharacter, which Unicode keeps for a program's own use.
_PROBE = "probe7391"
_QUESTION = {"role": "user", "content": "a"}
_OPTIONS = inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters
_RESERVED = {"messages", *_OPTIONS} - {"documents"}


def read_variables(row: dict[str, Any], where: str) -> dict[str, Any]:
    """Return the row's `chat_template_kwargs`, which are variables for the chat template.

    A variable may not be named `messages`, or after a parameter of `apply_chat_template` such as
    `tools`, since the row's columns and the config decide those. `documents` is the one parameter
    that a row may set.
    """
    variables = parse_json(row.get("chat_template_kwargs"), "chat_template_kwargs", where) or {}
    if not isinstance(variables, dict):
        raise UserError(f"{where}: chat_template_kwargs must be a map, not {variables!r:.80}")
    if reserved := sorted(_RESERVED.intersection(variables)):
        raise UserError(
            f"{where}: chat_template_kwargs cannot set {reserved[0]}, which the row's columns or "
            "the config decide; remove it"
        )
    return variables


class ChatTemplate:
    """This renders messages that are in the form that `messages.standardized` gives."""

    def __init__(self, tokenizer: Any, variables: dict[str, Any]) -> None:
        self._tokenizer = tokenizer
        self._variables = variables
        self.exists = tokenizer.chat_template is not None
        self._words = set(re.findall(r"\w+", str(tokenizer.chat_template or "")))
        self._is_harmony = harmony.MESSAGE in str(tokenizer.chat_template)

    def mentions(self, name: str) -> bool:
        """Say whether `name` occurs as a word in the template's source."""
        return name in self._words

    def render(
        self, messages: Messages, where: str, add_generation_prompt: bool, variables: dict[str, Any]
    ) -> str:
        """Return the messages as text. With `add_generation_prompt`, it ends where a reply begins.

        If the tokenizer has no template, the text is the contents on separate lines.
        """
        if not self.exists:
            return "\n".join(message["content"] for message in messages)
        messages = [
            self._with_calls_as(message, *self._call_form) if "tool_calls" in message else message
            for message in with_parts(messages)
        ]
        try:
            text = self._apply(messages, add_generation_prompt, variables)
        except Exception as error:  # A template is a program, and may fail in any way.
            raise UserError(f"{where}: the chat template failed: {error}") from error
        return check_text(text.replace(HIDDEN_END_THINK, END_THINK), where)

    def with_reasoning_placed(self, messages: Messages) -> Messages:
        """Put each reply's reasoning where this template will write it, if it has such a place.

        If the template reads reasoning from a message field, such as `thinking`, the value of
        `reasoning_content` is moved to that field.

        DeepSeek-R1's template is meant only for prompts, and cuts every reply's reasoning off at
        `</think>`. But the model must learn the reasoning of replies after the last user message.
        So with such a template, those replies get their reasoning in the content, with a
        placeholder for `</think>`. `render` turns the placeholder back into the tag.
        """
        last_question = last_user_index(messages)
        return [
            self._with_reasoning_placed(message, is_earlier=index < last_question)
            for index, message in enumerate(messages)
        ]

    def as_served(self, messages: Messages) -> Messages:
        """Put each reply's reasoning in the template's field, and let it cut what it cuts."""
        return [self._with_reasoning_placed(message, is_earlier=True) for message in messages]

    def _with_reasoning_placed(self, message: Message, is_earlier: bool) -> Message:
        content, reasoning = message["content"], message.get("reasoning_content")
        if message["role"] != "assistant" or not (reasoning or END_THINK in content):
            return message
        others = {name: value for name, value in message.items() if name != "reasoning_content"}
        if self._is_harmony and self._reasoning_field and not reasoning:
            # The template would write a decoded reply's `<think>` block as part of the answer.
            answer = after_reasoning(content).lstrip()
            return others | {self._reasoning_field: reasoning_of(content), "content": answer}
        if reasoning and self._reasoning_field:
            return others | {self._reasoning_field: reasoning}
        if is_earlier or not self._cuts_reasoning:
            return message
        if reasoning:
            content = f"{THINK}\n{reasoning.strip()}\n{END_THINK}\n\n{content}"
        elif THINK not in content and self._opens_reasoning:  # A sampled reply lacks the tag too.
            content = f"{THINK}\n{content}"
        return others | {"content": content.replace(END_THINK, HIDDEN_END_THINK)}

    @cached_property
    def _reasoning_field(self) -> str | None:
        """This is the message field from which the template reads reasoning, or None.

        A field counts even if the template reads it only in a message that has a tool call.
        """
        for field in REASONING_FIELDS:
            for others in ({"content": "b"}, {"content": "", "tool_calls": [_call("f", {})]}):
                if _PROBE in self._try_render({field: _PROBE} | others):
                    return field
        return None

    @cached_property
    def _cuts_reasoning(self) -> bool:
        """This is true if the template cuts the reasoning out of even the last reply's content."""
        text = self._try_render({"content": f"{THINK}{_PROBE}a{END_THINK}{_PROBE}b"})
        return f"{_PROBE}b" in text and f"{_PROBE}a" not in text

    @cached_property
    def _opens_reasoning(self) -> bool:
        """This is true if the template's generation prompt ends with `<think>`."""
        return self.render([_QUESTION], "a prompt", True, {}).rstrip().endswith(THINK)

    @cached_property
    def _call_form(self) -> tuple[bool, bool]:
        """This pair of flags says in which form the template takes a message with tool calls.

        The first is true if arguments must be JSON text, and the second if empty content must be
        None.
        """
        reply = {"content": "", "tool_calls": [_call("f", {"key": _PROBE})]}
        for form in ((False, False), (False, True), (True, False), (True, True)):
            text = self._try_render(self._with_calls_as(reply, *form))
            is_python_repr = f"'{_PROBE}'" in text
            is_encoded_twice = f'\\"{_PROBE}' in text
            if _PROBE in text and not (is_python_repr or is_encoded_twice):
                return form
        return False, False

    def _with_calls_as(self, message: Message, as_text: bool, null_content: bool) -> Message:
        """Return a message with its tool calls in one of the forms that `_call_form` describes."""
        calls = []
        for call in message["tool_calls"]:
            if isinstance(call, dict) and self.mentions("function"):
                if "function" not in call:
                    outer = {"id": call["id"]} if "id" in call else {}
                    call = outer | _call(call["name"], call["arguments"])
                call = {"type": "function"} | call
            if isinstance(call, dict) and as_text:
                arguments = json.dumps(function_of(call)["arguments"], ensure_ascii=False)
                call = with_function(call, arguments=arguments)
            calls.append(call)
        is_null = null_content and not str(message["content"]).strip()
        return message | {"tool_calls": calls, "content": None if is_null else message["content"]}

    def _try_render(self, reply: Message) -> str:
        """Render a user message followed by `reply`, or return "" if the template fails."""
        try:
            return self._apply([_QUESTION, {"role": "assistant"} | reply], False, {})
        except Exception:
            return ""

    def _apply(
        self, messages: Messages, add_generation_prompt: bool, variables: dict[str, Any]
    ) -> str:
        # In transformers 5.27, `apply_chat_template` drops a content of None. DeepSeek-R1's
        # template writes a message's tool calls only if its content is None.
        variables = self._tokenizer.special_tokens_map | self._variables | variables
        (text,), _ = render_jinja_template(
            [messages],
            chat_template=self._tokenizer.get_chat_template(tools=variables.get("tools")),
            add_generation_prompt=add_generation_prompt,
            **variables,
        )
        return str(text)


def _call(name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    return {"type": "function", "function": {"name": name, "arguments": arguments}}
