"""Finding the assistant's messages in the text of a conversation, whatever its template."""

from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from nemo_rl.data.chat import Chat
from nemo_rl.data.columns import Messages
from nemo_rl.errors import UserError

_MARK = "\U0010fffd"  # From a private-use plane.

Span = tuple[int, int]


@dataclass(frozen=True)
class Conversation:
    chat: Chat
    messages: Messages
    tools: list[Any] | None
    where: str

    def text_and_replies(self, header_is_prompt: bool) -> tuple[str, list[Span]]:
        """A reply includes the tokens that close it. An opening greeting is no reply."""
        text = self._render(self.messages)
        return text, [
            (self._end_of(number, text, header_is_prompt), self._end_of(number + 1, text))
            for number, message in enumerate(self.messages)
            if number and message["role"] == "assistant"
        ]

    def _end_of(self, count: int, text: str, prompting: bool = False) -> int:
        """Where in `text` the first `count` messages end."""
        if count == len(self.messages):
            return len(text)
        if text.startswith(start := self._render(self.messages[:count], prompting)):
            return len(start)
        # The template writes a message differently once others follow: Qwen3's drops its reasoning.
        # So mark the end of its content, pass what closes it, and count back from the end.
        *earlier, last = self.messages[:count]
        content = last["content"].rstrip()
        marked = [*earlier, last | {"content": content + _MARK + last["content"][len(content) :]}]
        closing = self._render(marked, prompting).partition(_MARK)[2]
        _, found, after = self._render(marked + self.messages[count:]).partition(_MARK)
        shared = takewhile(lambda pair: pair[0] == pair[1], zip(closing, after, strict=False))
        rest = after[len([*shared]) :]
        if not (found and text.endswith(rest)):
            raise UserError(f"{self.where}: cannot find message {count} in the template's text")
        return len(text) - len(rest)

    def _render(self, messages: Messages, prompting: bool = False) -> str:
        return self.chat.render(messages, self.where, prompting, self.tools)
