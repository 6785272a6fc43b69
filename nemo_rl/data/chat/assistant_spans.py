"""This module renders a row's messages, and finds the assistant's replies in the rendered text.

It compares renderings of the same messages, so a template need not mark its replies. A row is
refused if its replies cannot be found that way.
"""

import copy
from itertools import accumulate
from typing import Any

from nemo_rl.data.chat.messages import SPEAKERS, Message, Messages
from nemo_rl.data.chat.omissions import check_omissions
from nemo_rl.data.chat.template import END_THINK, THINK
from nemo_rl.data.chat.tokenizer import ChatTokenizer
from nemo_rl.errors import UserError

_MARK, _RESULT_MARK = "\U0010fffd", "\U0010fffc"  # From a private-use plane.
_LITERAL_MARK = "\U0010fffb"

Span = tuple[int, int]
"""A span is the start and the end of a range of characters."""


class Conversation:
    """A conversation renders one row's messages with the chat template.

    The constructor refuses the row if the template leaves out a required part, such as a message.
    `for_generation` is true for a GRPO prompt, and false for an SFT row.
    """

    def __init__(
        self,
        chat: ChatTokenizer,
        messages: Messages,
        variables: dict[str, Any],
        where: str,
        for_generation: bool,
    ) -> None:
        self._template = chat.template
        self._variables = variables
        self._where = where
        self._control_tokens = chat.control_tokens
        self._for_generation = for_generation
        self._raw_messages = messages
        self._messages = chat.template.with_reasoning_placed(messages)
        self.notices = check_omissions(
            chat.template, self._messages, variables, where, for_generation
        )
        """These warn of optional parts that the template leaves out, such as earlier reasoning."""

    def prompt(self) -> str:
        """Return the text that the model continues.

        The text ends with the template's generation prompt, unless the last message is a prefill:
        an assistant message with content or reasoning. A prefill is written without its closing
        tokens. An empty assistant message at the end is left out.
        """
        *earlier, last = self._messages
        if last["role"] != "assistant":
            return self._render(self._messages, add_generation_prompt=True)
        prefill: str = self._raw_messages[-1]["content"]
        if not (prefill or self._raw_messages[-1].get("reasoning_content")):
            return self._render(earlier, add_generation_prompt=True)
        if prefill.startswith(THINK) and END_THINK not in prefill:
            # Qwen's templates would write an empty <think></think> before the prefill's <think>.
            header = self._render(earlier, add_generation_prompt=True)
            opening = header.rfind(THINK)
            after_opening = header[opening + len(THINK) :].strip()
            is_opened = opening >= 0 and after_opening in ("", END_THINK)
            return (header[:opening] if is_opened else header) + prefill
        marked = last | {"content": last["content"] + _MARK}
        text, found, _ = self._render([*earlier, marked]).rpartition(_MARK)
        if not found:
            raise UserError(f"{self._where}: the chat template leaves out the message to continue")
        return text

    def text_and_replies(self, header_is_prompt: bool) -> tuple[str, dict[int, Span]]:
        """Return the whole text, and the span of each reply by the index of its message.

        A reply includes the tokens that close it. Unless `header_is_prompt`, it also includes the
        header, which is the text with which the template opens an assistant message. An assistant
        message before the first user message is not counted as a reply.
        """
        text = self._render(self._messages)
        roles = [message["role"] for message in self._messages]
        replies = {}
        for index in range(roles.index("user"), len(roles)):
            if roles[index] == "assistant":
                start = self._end_of(index, text, header_is_prompt)
                replies[index] = (start, self._end_of(index + 1, text))
        return text, replies

    def literal_offsets(self, text: str) -> list[int]:
        """Return the offset in the rendered `text` of each control token inside a tool's result.

        A result may contain the text of a control token, such as `<|im_end|>`. That text must be
        encoded as ordinary tokens. Otherwise a web page that a tool fetched could end the tool's
        message, and start one that seems to be the user's.
        """
        marked = copy.copy(self)
        marked._messages = [self._with_literals_marked(message) for message in self._messages]
        if marked._messages == self._messages:
            return []
        rendered = marked.prompt() if self._for_generation else self._render(marked._messages)
        segments = rendered.split(_LITERAL_MARK)
        if "".join(segments) != text:
            raise UserError(
                f"{self._where}: a tool's result spells a control token, and this chat template "
                "does not let it stay text; take it out of the result"
            )
        return [end - 1 for end in accumulate(map(len, segments[:-1]))]

    def _with_literals_marked(self, message: Message) -> Message:
        if message["role"] in SPEAKERS:
            return message
        return message | {"content": self._control_tokens.marked(message["content"], _LITERAL_MARK)}

    def _end_of(self, count: int, text: str, add_generation_prompt: bool = False) -> int:
        """Return the offset in `text` at which the first `count` messages end.

        With `add_generation_prompt`, the offset is after the header of the reply that follows them.
        """
        if count == len(self._messages):
            return len(text)
        prefix = self._render(self._messages[:count], add_generation_prompt)
        if text.startswith(prefix):
            return len(prefix)
        # The template writes a message differently once others follow: Qwen3's drops its reasoning.
        # So mark the end of the message's content, render all messages, and skip the text that
        # closes the message. What remains is a suffix of `text`, whose length gives the offset.
        *earlier, last = self._messages[:count]
        content = last["content"].rstrip()
        marked = [*earlier, last | {"content": content + _MARK + last["content"][len(content) :]}]
        closing = self._render(marked, add_generation_prompt).partition(_MARK)[2]
        _, found, after = self._render(marked + self._messages[count:]).partition(_MARK)
        rest = after[common_prefix_length(closing, after) :]
        if not (found and text.endswith(rest)):
            raise UserError(f"{self._where}: cannot find message {count} in the template's text")
        if self._messages[count]["role"] == "tool":
            self._check_result_follows(marked, self._messages[count])
        return len(text) - len(rest)

    def _check_result_follows(self, marked: Messages, result: Message) -> None:
        """Refuse a row if the template writes a tool's result inside the reply, as Gemma 4's does.

        Such a template puts the result between the reply's header and its content, where the model
        would be trained to write it. A reply with no content is accepted. `marked` holds the
        messages up to and including the reply, whose content has `_MARK` at its end.
        """
        text = self._render([*marked, result | {"content": _RESULT_MARK}])
        if _RESULT_MARK in text.partition(_MARK)[0] and marked[-1]["content"].strip() != _MARK:
            raise UserError(
                f"{self._where}: the chat template writes a tool's result ahead of the content of "
                f"message {len(marked)}; move that content into a message after the result"
            )

    def _render(self, messages: Messages, add_generation_prompt: bool = False) -> str:
        return self._template.render(messages, self._where, add_generation_prompt, self._variables)


def common_prefix_length(first: str, second: str) -> int:
    """Count the characters at the start that the two texts have in common."""
    length = min(len(first), len(second))
    return next((index for index in range(length) if first[index] != second[index]), length)
