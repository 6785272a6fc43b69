"""This module assembles one conversation from a row's history, system prompt, input and reply."""

import re
from typing import Any

from nemo_rl.data.chat.messages import (
    LOSS_MARKS,
    Messages,
    check_text,
    is_messages,
    read_messages,
    standardized,
)
from nemo_rl.data.chat.tools import parse_json
from nemo_rl.data.formats.base import RowLabel
from nemo_rl.data.images.content_parts import flatten_contents
from nemo_rl.errors import UserError

# This matches a list of lists, maps, tuples or strings, but not prose such as "[1] Born in May".
_OPENS_A_LIST = re.compile(r"""\s*\[\s*[\[{("']""")
_OPENS_A_LIST_OF_MAPS = re.compile(r"""\s*\[\s*\{\s*["']""")
_NAMES_A_ROLE = re.compile(r"""["'](role|from)["']\s*:\s*["']""")
_NAMES_A_CONTENT = re.compile(r"""["'](content|value)["']\s*:""")


def read_history(history: Any, where: str) -> Messages:
    """Return the messages in a row's `history` column.

    The column lists either [prompt, reply] pairs or messages. Text that starts like such a list is
    read as JSON, and refused if it is invalid. Any other text, such as prose, gives no messages.
    """
    if isinstance(history, str) and _OPENS_A_LIST.match(history):
        history = parse_json(history, "history", where)
    if not (history and isinstance(history, list)):
        return []
    if not is_messages(history):
        if not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
            raise UserError(f"{where}: history must list [prompt, reply] pairs, or messages")
        history = [
            {"role": role, "content": content}
            for pair in history
            for role, content in zip(("user", "assistant"), pair, strict=True)
        ]
    return read_messages(history, where)


def with_system(messages: Messages, system: Any, column: str, where: RowLabel) -> Messages:
    """Return the messages with the text `system` as their system message.

    If they already start with a system message that contains this text, they are unchanged. If they
    start with a blank system message, it is replaced. If they start with any other system message,
    the row is refused.
    """
    if not isinstance(system, str):
        raise UserError(f"{where}: {column} must be the text of a system message")
    if messages[0]["role"] == "system":
        existing = flatten_contents(messages[:1], {}, where)[0]["content"]
        if system.strip() in existing:
            return messages
        if existing.strip():
            raise UserError(
                f"{where}: the column {column} differs from the row's system message; keep one "
                "of them"
            )
        messages = messages[1:]
    return [{"role": "system", "content": system}, *messages]


def with_reply(prompt: Messages, reply: Any, key: str, where: str) -> Messages:
    """Append `reply`, the text of the column `key`, as an assistant message.

    If the column is `completion`, the assistant messages in `prompt` get no loss, unless they have
    a loss mark, such as `weight: 1`.
    """
    if not isinstance(reply, str):
        raise UserError(f"{where}: {key} must be the text of a reply, or a list of messages")
    refuse_messages_as_text(reply, key, where)
    earlier = without_loss(prompt) if key == "completion" else prompt
    return [*earlier, {"role": "assistant", "content": reply}]


def without_loss(prompt: Messages) -> Messages:
    """Give `weight: 0` to each assistant message that has no loss mark of its own."""
    return [
        message | {"weight": 0}
        if message["role"] == "assistant" and LOSS_MARKS.isdisjoint(message)
        else message
        for message in prompt
    ]


def refuse_messages_as_text(text: str, key: str, where: str) -> None:
    """Refuse text that is the JSON or the Python repr of a list of messages, as in a CSV file."""
    is_list = _OPENS_A_LIST_OF_MAPS.match(text) and text.rstrip().endswith("]")
    if is_list and _NAMES_A_ROLE.search(text) and _NAMES_A_CONTENT.search(text):
        raise messages_as_text_error(key, where)


def messages_as_text_error(key: str, where: str) -> UserError:
    """Return the error for a column that holds its messages as text."""
    return UserError(
        f"{where}: {key} must be a list, not text that holds one; save the messages as a list in "
        "JSON Lines or Parquet, or, if the text is meant, make it the content of a message"
    )


def check_conversation(messages: Messages, where: str) -> None:
    """Refuse malformed tool calls, reasoning or text, and a conversation with no user message."""
    for message in standardized(messages, where):
        check_text(message["content"], where)
    roles = {message["role"] for message in messages}
    if "user" not in roles:
        raise UserError(
            f"{where}: the messages include none from the user, only from {sorted(roles)}"
        )
