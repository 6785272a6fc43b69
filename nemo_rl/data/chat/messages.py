"""This module reads chat messages in the forms that data sets use, and standardizes them.

That covers roles, reasoning, tool calls and loss marks. A loss mark is a field, such as `weight`,
that says whether SFT trains on the message.
"""

import math
from decimal import Decimal
from typing import Any

from nemo_rl.data.chat.tools import read_calls
from nemo_rl.data.images.content_parts import is_parts
from nemo_rl.errors import UserError

Message = dict[str, Any]
Messages = list[Message]

SPEAKERS = ("system", "user", "assistant")
"""Any other role, such as `ipython`, is a tool's."""
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_CALL_FIELDS = ("tool_calls", "function_call")

# A weight multiplies a message's loss, so 1 is allowed on any role. A true flag asks for loss, so
# it is refused on a message that is not the assistant's.
_WEIGHTS = ("weight", "loss_weight", "loss_scale")
_FLAGS = ("loss", "train", "training", "trainable", "loss_mask", "step_loss_mask")
_INVERTED_FLAG = "masked"
LOSS_MARKS = frozenset((*_WEIGHTS, *_FLAGS, _INVERTED_FLAG))

_STANDARD_ROLES = ("system", "user", "assistant", "tool")
_CALL_ROLES = ("function_call", "tool_call")
_ROLES = (
    {role: role for role in (*_STANDARD_ROLES, "developer", *_CALL_ROLES)}
    | {"human": "user"}
    | dict.fromkeys(("gpt", "chatgpt", "bot", "model", "ai"), "assistant")
    | dict.fromkeys(("observation", "function", "function_response", "tool_response"), "tool")
)


def is_messages(value: Any) -> bool:
    """Say whether `value` is a list of maps with a role, in OpenAI's or ShareGPT's spelling."""
    return is_parts(value) and all("role" in entry or "from" in entry for entry in value)


def read_messages(raw: Any, where: str) -> Messages:
    """Return messages that each have a `role` and a `content`, and keep their other fields.

    Roles get their standard names, and an unknown role is kept. A `developer` message becomes a
    system message, and at the start of the conversation it is merged with the system messages next
    to it. A message with the role `function_call` or `tool_call` becomes a tool call of the
    assistant.

    Format-1 checkpoints recognize a row by the pickled bytes of this result, so a run could not
    resume from such a checkpoint if anything more were converted here. That is why the fields for
    reasoning and tool calls are converted later, by `standardized`.
    """
    if not isinstance(raw, list):
        raise _not_a_message(raw, where)
    messages: Messages = []
    opens_with_developer = False
    for fields in raw:
        message = _read_message(fields, where)
        previous_role = messages[-1]["role"] if messages else None
        is_developer = message["role"] == "developer"
        if is_developer:
            message["role"] = "system"
        if message["role"] in _CALL_ROLES:
            calls = read_calls(message["content"], where)
            message |= {"role": "assistant", "content": "", "tool_calls": calls}
            # A call joins the assistant message before it, unless their loss marks differ.
            if previous_role == "assistant" and _loss_marks(messages[-1]) == _loss_marks(message):
                earlier = messages.pop()
                calls = read_calls(earlier.get("tool_calls"), where) + calls
                message = message | earlier | {"tool_calls": calls}
        follows_system = len(messages) == 1 and previous_role == message["role"] == "system"
        if follows_system and (is_developer or opens_with_developer):
            # Most templates take only one system message.
            message["content"] = _join_contents(messages.pop()["content"], message["content"])
        if is_developer and not messages:
            opens_with_developer = True
        messages.append(message)
    return messages


def standardized(messages: Messages, where: str) -> Messages:
    """Put reasoning in `reasoning_content`, and calls in `tool_calls` with parsed arguments."""
    return [message if len(message) == 2 else _standardized(message, where) for message in messages]


def carries_loss(message: Message, where: str) -> bool:
    """Say whether to train on a message: it is the assistant's, with no mark like `weight: 0`.

    An unsupported loss mark, such as `weight: 0.5`, raises UserError. So do marks that disagree.
    """
    is_reply: bool = message["role"] == "assistant"
    verdicts = {}
    for mark in sorted(LOSS_MARKS.intersection(message)):
        if message[mark] not in (0, 1):
            raise UserError(
                f"{where}: a message has {mark}={message[mark]!r:.40}. A message is trained on "
                "wholly or not at all; use 0 or 1"
            )
        verdicts[mark] = bool(message[mark]) != (mark == _INVERTED_FLAG)
        if verdicts[mark] and mark in _FLAGS and not is_reply:
            raise UserError(
                f"{where}: a message from {message['role']!r} has {mark}={message[mark]}, and only "
                "the assistant's can carry loss; remove the mark, or give input_ids and labels"
            )
    if len(set(verdicts.values())) > 1 and is_reply:
        raise UserError(f"{where}: a message's {' and '.join(verdicts)} disagree; keep one of them")
    return is_reply and all(verdicts.values())


def last_user_index(messages: Messages) -> int:
    """Return the index of the user's last message."""
    return max(index for index, message in enumerate(messages) if message["role"] == "user")


def as_text(value: Any) -> Any:
    """Turn a scalar into text, so that the number 7 in JSON reads like the "7" of a CSV file.

    Blank text, NaN and infinity become None. Lists and maps are returned as they are.
    """
    if isinstance(value, str):
        return value if value and not value.isspace() else None
    if value is None or isinstance(value, list | dict):
        return value
    if isinstance(value, float):
        return format(Decimal(repr(value)), "f") if math.isfinite(value) else None
    return str(value)


def as_bytes(messages: Messages) -> bytes:
    """Return bytes that are equal for messages with the same roles and contents."""
    turns = [f"{message['role']}\0{message['content']}" for message in messages]
    return "\0".join(turns).encode(errors="replace")


def check_text(text: str, where: str) -> str:
    """Return `text`, or refuse it if it cannot be encoded as UTF-8."""
    try:
        if not text.isascii():
            text.encode()
    except UnicodeEncodeError as error:
        raise UserError(f"{where}: the text holds half a surrogate pair") from error
    return text


def _read_message(fields: Any, where: str) -> Message:
    if not isinstance(fields, dict):
        raise _not_a_message(fields, where)
    # In a Parquet or Arrow table, a message has a null for each field that only others have.
    message = {name: value for name, value in fields.items() if value is not None}
    for sharegpt_name, name in (("from", "role"), ("value", "content")):
        if name not in message and sharegpt_name in message:
            message[name] = message.pop(sharegpt_name)
    role, content = message.get("role"), message.get("content")
    if not isinstance(role, str):
        raise _not_a_message(fields, where)
    if role not in _STANDARD_ROLES:
        message["role"] = _ROLES.get(role.strip().lower(), role)
    if isinstance(content, str) or (message["role"] in _CALL_ROLES and content):
        return message
    if is_parts(content):
        if any(part.get(mark) is not None for part in message["content"] for mark in LOSS_MARKS):
            raise UserError(f"{where}: a part of a message has a loss mark; mark whole messages")
        return message
    has_calls_or_reasoning = any(map(message.get, (*_CALL_FIELDS, *REASONING_FIELDS)))
    if not (isinstance(content, int | float) or (has_calls_or_reasoning and not content)):
        raise _not_a_message(fields, where)
    message["content"] = as_text(content) or ""
    return message


def _loss_marks(message: Message) -> dict[str, Any]:
    return {name: message[name] for name in LOSS_MARKS.intersection(message)}


def _not_a_message(value: Any, where: str) -> UserError:
    return UserError(
        f"{where}: a prompt is text, or a list of messages with role and content (or from and "
        f"value), whose content is text or a list of parts; this is not: {value!r:.120}"
    )


def _join_contents(first: Any, second: Any) -> list[Any] | str:
    """Join two contents, each text or a list of parts, with a blank line between them."""
    if isinstance(first, str) and isinstance(second, str):
        return f"{first}\n\n{second}"
    parts: list[Any] = []
    for content in (first, "\n\n", second):
        parts += [{"type": "text", "text": content}] if isinstance(content, str) else content
    return parts


def _standardized(message: Message, where: str) -> Message:
    moved = (*_CALL_FIELDS, *REASONING_FIELDS)
    standard = {name: value for name, value in message.items() if name not in moved}
    calls = read_calls(message.get("tool_calls"), where)
    old_calls = read_calls(message.get("function_call"), where)
    if calls and old_calls:
        raise UserError(f"{where}: a message has both tool_calls and function_call; keep one")
    if calls or old_calls:
        standard["tool_calls"] = calls or old_calls
    thoughts = {
        name: message[name] for name in REASONING_FIELDS if as_text(message.get(name) or None)
    }
    for name, thought in thoughts.items():
        if not isinstance(thought, str):
            raise UserError(f"{where}: a message's {name} must be text, not {thought!r:.80}")
        if standard.setdefault("reasoning_content", thought) != thought:
            raise UserError(f"{where}: a message's {' and '.join(thoughts)} differ; keep one")
    return standard
