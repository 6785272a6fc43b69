"""This module splits a sampled reply into its reasoning, its content and its tool calls.

The format of the calls is found from the chat template, and not from the model's name: the template
renders a known call, and the format that reads it back is the model's.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from nemo_rl.data.chat.call_formats import FORMATS, Call, CallFormat, MalformedCall, Schemas
from nemo_rl.data.chat.reasoning import ReplyDecoder, after_reasoning, reasoning_of
from nemo_rl.data.chat.tokenizer import ChatTokenizer
from nemo_rl.errors import UserError

_WAY_OUT = (
    "use a model that was trained with tools, or set policy.tokenizer.chat_template to a template "
    "with tools, such as examples/templates/smollm2_tools.jinja"
)
_QUESTION, _ANSWER, _DESCRIPTION = "question7391", "answer7391", "description7391"
_CALL = {"name": "probe", "arguments": {"word": "a b", "count": 3}}
_PARAMETERS = {
    "type": "object",
    "properties": {
        "word": {"type": "string", "description": "a"},
        "count": {"type": "integer", "description": "b"},
    },
    "required": ["word", "count"],
}
_FUNCTION = {"name": "probe", "description": _DESCRIPTION, "parameters": _PARAMETERS}
_TOOLS = [{"type": "function", "function": _FUNCTION}]
_ID_LIMIT = 2**32  # The tokenizer skips an id beyond its vocabulary, but only up to here.


@dataclass(frozen=True)
class ParsedReply:
    """This is a reply in the parts of an assistant message."""

    content: str
    reasoning: str = ""
    calls: list[Call] = field(default_factory=list)
    malformed: str | None = None
    """If a call cannot be read, this tells the model why. There are then no `calls`, and the text
    of the calls stays in `content`."""


class ReplyParser:
    """This parses the replies of one model. `parse` changes nothing, so any thread may call it."""

    def __init__(self, chat: ChatTokenizer) -> None:
        self._chat = chat
        tags = [tag for form in FORMATS.values() for tag in (*(form.tags or ()), *form.inner_tags)]
        self._decoder = ReplyDecoder(chat, tags)
        self._format: CallFormat | None = None
        self.why_no_tools: str | None = None
        """This says why the model cannot be given tools, and what to do. It is None if it can."""
        try:
            self._format = self._find_format()
        except UserError as error:
            self.why_no_tools = f"{error}; {_WAY_OUT}"

    def parse(
        self,
        context_ids: Sequence[int],
        reply_ids: Sequence[int],
        tools: Schemas | None,
        stop: Sequence[str] = (),
    ) -> ParsedReply:
        """Parse the reply that was sampled after `context_ids`, up to the first `stop` string.

        Calls are looked for only if there are `tools`, and only after the reasoning. Whether a
        call names one of the tools, or suits its schema, is for the caller to check.
        """
        opening, text = self._decoder.decode(_decodable(context_ids), [[], _decodable(reply_ids)])
        found = [text.find(string, len(opening)) for string in stop if string]
        text = text[: min((index for index in found if index >= 0), default=len(text))]
        reasoning, content = reasoning_of(text), after_reasoning(text)
        if content != text:
            content = content.lstrip("\n")
        if not (tools and self._format):
            return ParsedReply(content, reasoning)
        try:
            outside, calls = self._format.read(content, tools)
        except MalformedCall as error:
            advice = f"Write a call as\n{self._format.example}"
            return ParsedReply(content, reasoning, [], f"The call was not read: {error}. {advice}")
        return ParsedReply(outside.strip() if calls else content, reasoning, calls)

    def _find_format(self) -> CallFormat:
        """Return the format in which the template writes a call, or raise UserError."""
        plain = self._render({"content": _ANSWER})
        if _DESCRIPTION not in plain:
            raise UserError("the chat template does not show tools to the model")
        call = {"id": "call00001", "type": "function", "function": _CALL}
        header = plain.rpartition(_QUESTION)[2].partition(_ANSWER)[0]
        with_call = self._render({"content": "", "tool_calls": [call]})
        written = with_call.rpartition(_QUESTION)[2].removeprefix(header)
        ids = self._chat.tokenizer.encode(written, add_special_tokens=False)
        (text,) = self._decoder.decode([], [ids])
        for call_format in FORMATS.values():
            with suppress(MalformedCall):
                if call_format.read(after_reasoning(text), _TOOLS)[1] == [_CALL]:
                    return call_format
        raise UserError(
            f"the chat template writes a tool call as {written!r:.200}, which is none of the "
            f"formats that can be parsed ({', '.join(FORMATS)})"
        )

    def _render(self, reply: dict[str, Any]) -> str:
        messages = [{"role": "user", "content": _QUESTION}, {"role": "assistant"} | reply]
        return self._chat.template.render(messages, "with tools", False, {"tools": _TOOLS})


def _decodable(ids: Sequence[int]) -> list[int]:
    return [int(token) for token in ids if 0 <= token < _ID_LIMIT]
