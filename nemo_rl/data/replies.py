"""Finding the assistant's messages in the text of a conversation, whatever its template."""

from collections.abc import Callable
from itertools import takewhile

from nemo_rl.data.chat import Chat
from nemo_rl.data.sources import Messages
from nemo_rl.errors import UserError

_MARK = "\U0010fffd"  # From a private-use plane.

Span = tuple[int, int]


def render_with_replies(
    chat: Chat, messages: Messages, header_is_prompt: bool, where: str
) -> tuple[str, list[Span]]:
    """The text, and the characters of each assistant message, with the tokens that close it."""

    def render(messages: Messages, prompting: bool) -> str:
        return chat.render(messages, where, prompting)

    text = render(messages, False)
    spans = [
        (
            _end_of(number, messages, text, render, header_is_prompt, where) if number else 0,
            _end_of(number + 1, messages, text, render, False, where),
        )
        for number, message in enumerate(messages)
        if message["role"] == "assistant"
    ]
    return text, spans


def _end_of(
    count: int,
    messages: Messages,
    text: str,
    render: Callable[[Messages, bool], str],
    prompting: bool,
    where: str,
) -> int:
    """Where in `text` the first `count` messages end."""
    if text.startswith(start := render(messages[:count], prompting)):
        return len(start)
    # The template writes a message differently once others follow: Qwen3's drops its reasoning.
    # So mark the end of its content, and see how much of what closes it is still there.
    whole = messages[count - 1]["content"]
    content = whole.rstrip() + _MARK + whole[len(whole.rstrip()) :]
    marked = [*messages[: count - 1], messages[count - 1] | {"content": content}]
    before, found, _ = render(marked + messages[count:], False).partition(_MARK)
    if not (found and text.startswith(before)):
        raise UserError(f"{where}: cannot find message {count} in what the chat template writes")
    closing = render(marked, prompting).partition(_MARK)[2]
    pairs = zip(closing, text[len(before) :], strict=False)
    return len(before) + len([*takewhile(lambda pair: pair[0] == pair[1], pairs)])
