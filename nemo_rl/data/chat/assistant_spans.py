"""A row's messages as text, and where the assistant's messages lie in it, whatever the template."""

import copy
from itertools import accumulate
from typing import Any

from nemo_rl.data.chat.messages import Message, Messages
from nemo_rl.data.chat.omissions import check_omissions
from nemo_rl.data.chat.template import END_THINK, THINK
from nemo_rl.data.chat.tokenizer import ChatTokenizer
from nemo_rl.errors import UserError

_MARK, _RESULT_MARK = "\U0010fffd", "\U0010fffc"  # From a private-use plane.
_LITERAL_MARK = "\U0010fffb"
_SPEAKERS = ("system", "user", "assistant")  # Any other role, such as `ipython`, is a tool's.

Span = tuple[int, int]


class Conversation:
    """Messages of which the template is known to write every part that matters."""

    def __init__(
        self,
        chat: ChatTokenizer,
        messages: Messages,
        variables: dict[str, Any],
        where: str,
        for_generation: bool,
    ) -> None:
        self._template, self._variables, self._where = chat.template, variables, where
        self._control_tokens, self._for_generation = chat.control_tokens, for_generation
        self._stated = messages
        self._messages = chat.template.with_reasoning_placed(messages)
        self.notices = check_omissions(
            chat.template, self._messages, variables, where, for_generation
        )

    def prompt(self) -> str:
        """Return the text that the model goes on from. A last assistant message is left open."""
        *earlier, last = self._messages
        if last["role"] != "assistant":
            return self._render(self._messages, prompting=True)
        prefill: str = self._stated[-1]["content"]
        if not (prefill or self._stated[-1].get("reasoning_content")):
            return self._render(earlier, prompting=True)
        if prefill.startswith(THINK) and END_THINK not in prefill:
            # Qwen's templates would write an empty reasoning, closed, ahead of this open one.
            header = self._render(earlier, prompting=True)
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

        A reply includes the tokens that close it. A greeting before the user speaks is no reply.
        """
        text = self._render(self._messages)
        roles = [message["role"] for message in self._messages]
        return text, {
            index: (self._end_of(index, text, header_is_prompt), self._end_of(index + 1, text))
            for index in range(roles.index("user"), len(roles))
            if roles[index] == "assistant"
        }

    def literal_places(self, text: str) -> list[int]:
        """Return where in `text`, this conversation as rendered, a tool spells a control token.

        Such a token must stay text, or a web page could end its own message and speak for the user.
        """
        marked = copy.copy(self)
        marked._messages = [
            message
            if message["role"] in _SPEAKERS
            else message
            | {"content": self._control_tokens.marked(message["content"], _LITERAL_MARK)}
            for message in self._messages
        ]
        if marked._messages == self._messages:
            return []
        rendered = marked.prompt() if self._for_generation else self._render(marked._messages)
        pieces = rendered.split(_LITERAL_MARK)
        if "".join(pieces) != text:
            raise UserError(
                f"{self._where}: a tool's result spells a control token, and this chat template "
                "does not let it stay text; take it out of the result"
            )
        return [end - 1 for end in accumulate(map(len, pieces[:-1]))]

    def _end_of(self, count: int, text: str, prompting: bool = False) -> int:
        """Where in `text` the first `count` messages end."""
        if count == len(self._messages):
            return len(text)
        if text.startswith(start := self._render(self._messages[:count], prompting)):
            return len(start)
        # The template writes a message differently once others follow: Qwen3's drops its reasoning.
        # So mark the end of its content, pass what closes it, and count back from the end.
        *earlier, last = self._messages[:count]
        content = last["content"].rstrip()
        marked = [*earlier, last | {"content": content + _MARK + last["content"][len(content) :]}]
        closing = self._render(marked, prompting).partition(_MARK)[2]
        _, found, after = self._render(marked + self._messages[count:]).partition(_MARK)
        rest = after[shared_length(closing, after) :]
        if not (found and text.endswith(rest)):
            raise UserError(f"{self._where}: cannot find message {count} in the template's text")
        if self._messages[count]["role"] == "tool":
            self._check_result_follows(marked, self._messages[count])
        return len(text) - len(rest)

    def _check_result_follows(self, marked: Messages, result: Message) -> None:
        """Gemma 4's template writes a tool's result inside the reply, where it would get loss."""
        text = self._render([*marked, result | {"content": _RESULT_MARK}])
        if _RESULT_MARK in text.partition(_MARK)[0] and marked[-1]["content"].strip() != _MARK:
            raise UserError(
                f"{self._where}: the chat template writes a tool's result ahead of the content of "
                f"message {len(marked)}; move that content into a message after the result"
            )

    def _render(self, messages: Messages, prompting: bool = False) -> str:
        return self._template.render(messages, self._where, prompting, self._variables)


def shared_length(first: str, second: str) -> int:
    """Count the characters at the start that the two texts have in common."""
    length = min(len(first), len(second))
    return next((index for index in range(length) if first[index] != second[index]), length)
