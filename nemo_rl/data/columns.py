"""Reading a row as a problem with an answer, or as a conversation."""

import math
from decimal import Decimal
from typing import Any

from nemo_rl.config.data import SourceConfig
from nemo_rl.data.parts import flattened, is_parts
from nemo_rl.errors import UserError

Messages = list[dict[str, Any]]

KNOWN_COLUMNS = ("messages", "tools", "text", "input_ids", "labels", "images", "image")
"""The columns that are read by name, besides a source's own input and output columns."""

_ROLES = {
    spelling: role
    for role in ("system", "user", "assistant", "tool")
    for spelling in (role.title(), role.upper())
}


class Columns:
    """Where a source's rows keep their prompts and answers."""

    def __init__(self, source: SourceConfig) -> None:
        self._source, self._named = source, source.named
        self._input_key, self._output_key = source.input_column, source.output_column

    def problem(self, row: Any, where: str) -> tuple[Messages, Any]:
        """The prompt, and what a reply is scored against: text, or the row's own list or map."""
        messages = self._input(row, where)
        answer = _as_text(_lookup(row, self._output_key))
        if messages[-1]["role"] == "assistant" and len(messages) > 1:
            reply = messages.pop()["content"]
            answer = _as_text(reply) if answer is None and not self._source.output_key else answer
        if answer is None:
            raise self._no_answer(row, where)
        if isinstance(answer, str):
            answer = self._final(check_text(answer, where), where)
        return _checked(messages, where), answer

    def holds_conversation(self, row: dict[str, Any]) -> bool:
        has_input = _lookup(row, self._input_key) not in (None, "", [])
        return bool(self._source.input_key or has_input or row.get("messages"))

    def conversation(self, row: Any, where: str) -> Messages:
        """Messages of which at least one is the assistant's: the output, or else their own."""
        messages, output = self._input(row, where), _as_text(_lookup(row, self._output_key))
        has_output = self._source.output_key or output is not None
        roles = [message["role"] for message in messages]
        if "assistant" in roles and (not has_output or roles[-1] == "assistant"):
            return _checked(messages, where)
        if output is None:
            raise self._no_answer(row, where)
        if not isinstance(output, str):
            raise UserError(f"{where}: {self._output_key} must be the text of a reply")
        return _checked([*messages, {"role": "assistant", "content": output}], where)

    def _input(self, row: Any, where: str) -> Messages:
        """A column that the user names must be there; `messages` stands in only for defaults."""
        key = self._input_key
        if not isinstance(row, dict):
            raise UserError(f"{where}: expected an object with {key} and {self._output_key}")
        if row.get("messages") and not self._source.input_key and _lookup(row, key) is None:
            key = "messages"
            if isinstance(row[key], str):
                raise UserError(f"{where}: messages must be a list, not text that holds one")
        messages = _messages(row, key, where)
        if context_key := self._named.context_key:
            messages.insert(0, _messages(row, context_key, where)[0] | {"role": "system"})
        return flattened(messages, row, where)

    def _final(self, answer: str, where: str) -> str:
        if (marker := self._named.answer_marker) is None:
            return answer
        _, found, final = answer.rpartition(marker)
        if not (found and final.strip()):
            raise UserError(f"{where}: a {self._source.dataset_name} answer follows {marker}")
        return final.strip()

    def _no_answer(self, row: dict[str, Any], where: str) -> UserError:
        lack = _lacks(row, self._output_key)
        return UserError(f"{where}: {lack}; output_key names the answers' column")


def as_bytes(messages: Messages) -> bytes:
    """Equal for messages of the same roles and contents."""
    return "\0".join([f"{it['role']}\0{it['content']}" for it in messages]).encode(errors="replace")


def check_text(text: str, where: str) -> str:
    try:
        if not text.isascii():
            text.encode()
    except UnicodeEncodeError as error:
        raise UserError(f"{where}: the text holds half a surrogate pair") from error
    return text


def _checked(messages: Messages, where: str) -> Messages:
    from_user = False
    for message in messages:
        check_text(message["content"], where)
        from_user |= message["role"] == "user"
    if not from_user:
        raise UserError(f"{where}: the messages include none from the user")
    return messages


def _lookup(row: Any, key: str) -> Any:
    """The value at `key`, in which a dot steps into a map or a list; None if there is none."""
    if isinstance(row, list):
        row = {str(index): entry for index, entry in enumerate(row)}
    if not isinstance(row, dict):
        return None
    if key in row or "." not in key:
        return row.get(key)
    first, _, rest = key.partition(".")
    return _lookup(row.get(first), rest)


def _lacks(row: dict[str, Any], key: str) -> str:
    if key in row:
        return f"{key} is empty"
    return f"there is no column {key}, only {', '.join(map(repr, row))}"


def _messages(row: dict[str, Any], key: str, where: str) -> Messages:
    content = _as_text(_lookup(row, key))
    if not content:
        raise UserError(f"{where}: {_lacks(row, key)}; input_key names the prompts' column")
    if isinstance(content, str):
        return [{"role": "user", "content": content}]
    if not isinstance(content, list) or not all(map(_is_message, content)):
        raise UserError(f"{where}: a prompt is text, or a list of messages with role and content")
    return [_as_message(message) for message in content]


def _is_message(message: Any) -> bool:
    if not (isinstance(message, dict) and isinstance(message.get("role"), str)):
        return False
    content = message.get("content")
    if content is None:
        return bool(message.get("tool_calls"))
    return isinstance(content, (str, int, float)) or is_parts(content)


def _as_message(fields: dict[str, Any]) -> dict[str, Any]:
    """A table gives every message the fields of all, and a call of a tool may have no content."""
    message = {name: value for name, value in fields.items() if value is not None}
    message["role"] = _ROLES.get(message["role"], message["role"])
    if not isinstance(content := message.get("content"), str | list):
        message["content"] = _as_text(content) or ""
    return message


def _as_text(value: Any) -> Any:
    """A single value becomes text, so that every file format gives the same. A blank is None."""
    if isinstance(value, str):
        return value if value and not value.isspace() else None
    if value is None or isinstance(value, list | dict):
        return value
    if isinstance(value, float):
        return format(Decimal(repr(value)), "f") if math.isfinite(value) else None
    return str(value)
