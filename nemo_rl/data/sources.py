"""Reading a row as a problem with an answer, or as a conversation."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from nemo_rl.config.data import SourceConfig
from nemo_rl.data.rows import read_rows
from nemo_rl.errors import UserError

Messages = list[dict[str, Any]]


@dataclass(frozen=True)
class Problem:
    where: str
    messages: Messages
    answer: Any
    """Text, or a list or map as the row holds it."""


def read_problems(source: SourceConfig) -> Iterator[Problem]:
    for where, row in read_rows(source):
        yield as_problem(row, where, source)


def as_problem(row: Any, where: str, source: SourceConfig) -> Problem:
    messages, output_key = _input(row, where, source), source.output_key or source.named.output_key
    answer = _as_text(_lookup(row, output_key))
    if messages[-1]["role"] == "assistant" and len(messages) > 1:
        reply = messages.pop()["content"]
        answer = reply if answer is None and not source.output_key else answer
    if answer is None:
        raise UserError(f"{where}: {_lacks(row, output_key)}; output_key names the answers' column")
    return Problem(where, messages, answer)


def holds_conversation(row: dict[str, Any], source: SourceConfig) -> bool:
    present = (_lookup(row, key) for key in (source.named.input_key, "messages"))
    return bool(source.input_key or any(present))


def as_conversation(row: Any, where: str, source: SourceConfig) -> Messages:
    """Messages of which at least one is the assistant's: the output, or else their own."""
    messages, output_key = _input(row, where, source), source.output_key or source.named.output_key
    has_output = source.output_key or _as_text(_lookup(row, output_key)) is not None
    roles = [message["role"] for message in messages]
    if "assistant" in roles and (not has_output or roles[-1] == "assistant"):
        return messages
    if not isinstance(answer := as_problem(row, where, source).answer, str):
        raise UserError(f"{where}: {output_key} must be the text of a reply")
    return [*messages, {"role": "assistant", "content": answer}]


def check_text(text: str, where: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UserError(f"{where}: the text holds half a surrogate pair") from error
    return text


def final_answer(problem: Problem, source: SourceConfig) -> Any:
    """The part of the answer that a reply is scored against."""
    if (marker := source.named.answer_marker) is None:
        return problem.answer
    _, found, final = str(problem.answer).rpartition(marker)
    if not (found and final.strip()):
        raise UserError(f"{problem.where}: a {source.dataset_name} answer follows {marker}")
    return final.strip()


def _input(row: Any, where: str, source: SourceConfig) -> Messages:
    """A column that the user names must be there; `messages` stands in only for the defaults."""
    named, key = source.named, source.input_key or source.named.input_key
    if not isinstance(row, dict):
        output_key = source.output_key or named.output_key
        raise UserError(f"{where}: expected an object with {key} and {output_key}")
    if not source.input_key and _lookup(row, key) is None and row.get("messages"):
        key = "messages"
    messages = _messages(row, key, where)
    if named.context_key:
        messages.insert(0, _messages(row, named.context_key, where)[0] | {"role": "system"})
    return messages


def _lookup(row: Any, key: str) -> Any:
    """The value at `key`, in which a dot steps into a map or a list; None if there is none."""
    if isinstance(row, list):
        row = {str(index): entry for index, entry in enumerate(row)}
    if not isinstance(row, dict):
        return None
    first, dot, rest = key.partition(".")
    return _lookup(row.get(first), rest) if dot and key not in row else row.get(key)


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
    # A table gives every message the fields of all, and a call of a tool may have no content.
    return [
        {"content": ""} | {name: value for name, value in message.items() if value is not None}
        for message in content
    ]


def _is_message(message: Any) -> bool:
    if not (isinstance(message, dict) and isinstance(message.get("role"), str)):
        return False
    content = message.get("content")
    return isinstance(content, str) or (content is None and bool(message.get("tool_calls")))


def _as_text(value: Any) -> Any:
    """A single value becomes text, so that every file format gives the same. A blank is None."""
    if value is None or isinstance(value, list | dict):
        return value
    if isinstance(value, float):
        return format(Decimal(repr(value)), "f") if math.isfinite(value) else None
    return str(value) if str(value).strip() else None
