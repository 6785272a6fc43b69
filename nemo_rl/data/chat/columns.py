"""Reading a row as a problem with an answer, or as a conversation."""

import re
from collections import Counter
from collections.abc import Collection
from typing import Any

from nemo_rl.config.data import SourceConfig
from nemo_rl.data.chat.messages import (
    LOSS_MARKS,
    Messages,
    as_text,
    is_messages,
    read_messages,
    standardized,
)
from nemo_rl.data.chat.tools import parse_json
from nemo_rl.data.images.content_parts import column_images, flattened
from nemo_rl.data.token_rows import TOKEN_COLUMNS
from nemo_rl.errors import UserError

_MESSAGE_COLUMNS = ("messages", "conversations", "conversation")
_OTHER_INPUTS = (*_MESSAGE_COLUMNS, "instruction", "prompt")
_ALPACA_COLUMNS = ("instruction", "context", "input")
_SYSTEM_COLUMNS = ("system", "system_prompt")
_TEMPLATE_COLUMNS = ("tools", "functions", "chat_template_kwargs")

KNOWN_COLUMNS = (
    *_OTHER_INPUTS,
    *_ALPACA_COLUMNS[1:],
    *_SYSTEM_COLUMNS,
    *_TEMPLATE_COLUMNS,
    *TOKEN_COLUMNS,
    *("completion", "history", "text", "images", "image"),
)
"""The columns that are read by name, besides a source's own input and output columns."""

_EMPTY: tuple[Any, ...] = (None, "", [], {})
_OPENS_A_LIST_OF_MAPS = re.compile(r"""\s*\[\s*\{\s*["']""")
_NAMES_A_ROLE = re.compile(r"""["'](role|from)["']\s*:\s*["']""")
_NAMES_A_CONTENT = re.compile(r"""["'](content|value)["']\s*:""")


class BlankAnswer(UserError):
    """A row has its answer's column, with nothing in it. A named set drops such a row."""


class Columns:
    """Where a source's rows keep their prompts and answers."""

    def __init__(self, source: SourceConfig) -> None:
        self._source, self._named = source, source.named
        self._input_key, self._output_key = source.input_column, source.output_column
        self._own_columns = {key.partition(".")[0] for key in (self._input_key, self._output_key)}
        self.unread: set[str] = set()
        """The columns that held something in a row, and were not used."""
        self.notices: Counter[str] = Counter()
        """How many rows each notice applies to. The {} in a notice takes the count."""

    def problem(self, row: Any, where: str) -> tuple[Messages, Any]:
        """The prompt, and what a reply is scored against: text, or the row's own list or map.

        The prompt ends with an assistant message only if that is to be continued.
        """
        input_key, output_key = self._keys(row, where)
        messages, used = self._input(row, input_key, where)
        answer = as_text(_lookup(row, output_key))
        if is_messages(answer) and (self._source.needs_text or output_key != self._output_key):
            answer = as_text(flattened(read_messages(answer, where), {}, where)[-1]["content"])
        replies = []
        continues = self._source.continue_final_message
        while len(messages) > 1 and messages[-1]["role"] == "assistant" and not continues:
            replies.append(messages.pop())
        if replies and answer is None and not self._source.output_key:
            answer = as_text(replies.pop(0)["content"])
            if answer is None:
                raise BlankAnswer(f"{where}: the last message, which is the answer, is empty")
        if replies:
            self.notices[
                "left the last assistant message of {} rows out of the prompt; if it is a prefill "
                "to be continued, set the source's continue_final_message=true"
            ] += 1
        if answer is None:
            raise self._no_answer(row, output_key, where)
        if isinstance(answer, str):
            answer = self._final(check_text(answer, where), where)
        self.note_unread(row, [*used, output_key])
        return _checked(messages, where), answer

    def holds_conversation(self, row: dict[str, Any], where: str) -> bool:
        """Whether to read the row as a conversation. One that has a reply comes before a `text`."""
        if self._source.input_key or _is_filled(row, self._input_key) or row.get("messages"):
            return True
        if not row.get("text"):
            return any(_is_filled(row, key) for key in _OTHER_INPUTS)
        input_key, output_key = self._keys(row, where)
        if not _is_filled(row, input_key):
            return False
        if output_key == "completion" or _is_filled(row, output_key):
            return True
        messages = read_messages(row[input_key], where) if is_messages(row[input_key]) else []
        return any(message["role"] == "assistant" for message in messages)

    def conversation(self, row: Any, where: str) -> Messages:
        """Messages of which at least one is the assistant's: the output, or else their own."""
        input_key, output_key = self._keys(row, where)
        messages, used = self._input(row, input_key, where, output_key)
        output = as_text(_lookup(row, output_key))
        roles = [message["role"] for message in messages]
        if output is None:
            needs_output = self._source.output_key or output_key == "completion"
            if "assistant" not in roles or (needs_output and roles[-1] != "assistant"):
                raise self._no_answer(row, output_key, where)
        elif is_messages(output):  # `_input` has added them.
            used.append(output_key)
        elif roles[-1] != "assistant":
            messages = _with_reply(messages, output, output_key, where)
            used.append(output_key)
        elif output == messages[-1]["content"]:
            used.append(output_key)
        elif input_key not in _MESSAGE_COLUMNS:  # Beside those, an output is the final answer.
            raise UserError(
                f"{where}: {input_key} ends with the assistant's reply, and {output_key} holds "
                "another; keep one of them"
            )
        self.note_unread(row, used)
        return _checked(messages, where)

    def side_columns(self, row: dict[str, Any]) -> dict[str, Any]:
        """The row without the source's input and output, which may have a name such as `tools`."""
        return {name: value for name, value in row.items() if name not in self._own_columns}

    def note_unread(self, row: dict[str, Any], used: Collection[str]) -> None:
        """Remember the columns of `row` that hold something and are not among `used`."""
        for column in row.keys() - used - self.unread:
            is_parent = any(key.startswith(f"{column}.") for key in used)
            if not is_parent and row[column] not in _EMPTY:
                self.unread.add(column)

    def _keys(self, row: Any, where: str) -> tuple[str, str]:
        """The row's input and output columns. Others stand in only for those left at defaults."""
        input_key, output_key = self._input_key, self._output_key
        if not isinstance(row, dict):
            raise UserError(f"{where}: expected an object with {input_key} and {output_key}")
        if not (self._source.input_key or _is_filled(row, input_key)):
            sides = self.side_columns(row)
            input_key = next((key for key in _OTHER_INPUTS if _is_filled(sides, key)), input_key)
        has_output = self._source.output_key or _is_filled(row, output_key)
        if input_key == "prompt" and "completion" in row and not has_output:
            output_key = "completion"
        return input_key, output_key

    def _input(
        self, row: dict[str, Any], key: str, where: str, output_key: str | None = None
    ) -> tuple[Messages, list[str]]:
        """The row's messages, and the columns that went into them or go to the template with them.

        If the column `output_key` holds messages, they follow, and they alone carry loss.
        """
        used = [key, *_SYSTEM_COLUMNS, *_TEMPLATE_COLUMNS]
        content, sides = as_text(_lookup(row, key)), self.side_columns(row)
        if key in _MESSAGE_COLUMNS and isinstance(content, str) and not self._source.input_key:
            raise _messages_as_text(key, where)
        if isinstance(content, str):
            _refuse_messages_as_text(content, key, where)
        is_alpaca = key in ("input", "instruction") and "instruction" in row
        if is_alpaca and not isinstance(content, list | dict):
            texts = {name: as_text(sides.get(name)) for name in _ALPACA_COLUMNS} | {key: content}
            if isinstance(texts["instruction"], str):
                texts = {name: text for name, text in texts.items() if isinstance(text, str)}
                content = "\n\n".join(texts.values())
                used += texts
        if not content:
            raise UserError(f"{where}: {_lacks(row, key)}; input_key names the prompts' column")
        if isinstance(content, str):
            messages = [{"role": "user", "content": content}]
            if history := _history(sides.get("history"), where):
                messages = history + messages
                used.append("history")
        else:
            messages = read_messages(content, where)
        if context_key := self._named.context_key:
            if not isinstance(context := as_text(_lookup(row, context_key)), str):
                raise UserError(f"{where}: {_lacks(row, context_key)}; it is the system message")
            messages.insert(0, {"role": "system", "content": context})
            used.append(context_key)
        for column in _SYSTEM_COLUMNS:
            if system := as_text(sides.get(column)):
                messages = _with_system(messages, system, column, where)
        if output_key and is_messages(output := _lookup(row, output_key)):
            messages = _without_loss(messages) + read_messages(output, where)
        if ("images" in row or "image" in row) and column_images(row, where):
            used.append("images" if row.get("images") else "image")
        return flattened(messages, row, where), used

    def _final(self, answer: str, where: str) -> str:
        if (marker := self._named.answer_marker) is None:
            return answer
        _, found, final = answer.rpartition(marker)
        if not (found and final.strip()):
            kind = BlankAnswer if found else UserError
            raise kind(f"{where}: a {self._source.dataset_name} answer follows {marker}")
        return final.strip()

    def _no_answer(self, row: dict[str, Any], key: str, where: str) -> UserError:
        kind = BlankAnswer if key in row or key.partition(".")[0] in row else UserError
        return kind(f"{where}: {_lacks(row, key)}; output_key names the answers' column")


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
    for message in standardized(messages, where):  # It refuses broken calls and reasoning.
        check_text(message["content"], where)
        from_user |= message["role"] == "user"
    if not from_user:
        roles = sorted({message["role"] for message in messages})
        raise UserError(f"{where}: the messages include none from the user, only from {roles}")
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


def _is_filled(row: dict[str, Any], key: str) -> bool:
    return _lookup(row, key) not in _EMPTY


def _lacks(row: dict[str, Any], key: str) -> str:
    """Say whether the column `key`, which may be nested, is empty or absent."""
    if key in row:
        return f"{key} is empty"
    if key.partition(".")[0] not in row:
        return f"there is no column {key}, only {', '.join(map(repr, row))}"
    path, _, name = key.rpartition(".")
    holder = _lookup(row, path)
    if holder is None:
        return _lacks(row, path)
    if not isinstance(holder, dict | list):
        return f"there is no column {key}, since {path} holds a single value"
    if isinstance(holder, dict) and holder and name not in holder:
        return f"there is no column {key}; {path} has only {', '.join(map(repr, holder))}"
    return f"{key} is empty"


def _refuse_messages_as_text(text: str, key: str, where: str) -> None:
    """A CSV file holds a list of messages as its JSON or its Python repr."""
    is_list = _OPENS_A_LIST_OF_MAPS.match(text) and text.rstrip().endswith("]")
    if is_list and _NAMES_A_ROLE.search(text) and _NAMES_A_CONTENT.search(text):
        raise _messages_as_text(key, where)


def _messages_as_text(key: str, where: str) -> UserError:
    return UserError(
        f"{where}: {key} must be a list, not text that holds one; save the messages as a list in "
        "JSON Lines or Parquet, or, if the text is meant, make it the content of a message"
    )


def _history(stated: Any, where: str) -> Messages:
    """Read Alpaca's earlier turns, which are pairs of a prompt and a reply, or messages."""
    if isinstance(stated, str) and stated.lstrip().startswith(("[[", "[{")):
        stated = parse_json(stated, "history", where)
    if not (stated and isinstance(stated, list)):
        return []
    if not is_messages(stated):
        if not all(isinstance(pair, list) and len(pair) == 2 for pair in stated):
            raise UserError(f"{where}: history must list [prompt, reply] pairs, or messages")
        stated = [
            {"role": role, "content": content}
            for pair in stated
            for role, content in zip(("user", "assistant"), pair, strict=True)
        ]
    return read_messages(stated, where)


def _with_system(messages: Messages, system: Any, column: str, where: str) -> Messages:
    if not isinstance(system, str):
        raise UserError(f"{where}: {column} must be the text of a system message")
    if messages[0]["role"] == "system":
        own = flattened(messages[:1], {}, where)[0]["content"]
        if system.strip() in own:
            return messages
        if own.strip():
            raise UserError(
                f"{where}: the column {column} differs from the row's system message; keep one "
                "of them"
            )
        messages = messages[1:]
    return [{"role": "system", "content": system}, *messages]


def _with_reply(prompt: Messages, reply: Any, key: str, where: str) -> Messages:
    if not isinstance(reply, str):
        raise UserError(f"{where}: {key} must be the text of a reply, or a list of messages")
    _refuse_messages_as_text(reply, key, where)
    earlier = _without_loss(prompt) if key == "completion" else prompt
    return [*earlier, {"role": "assistant", "content": reply}]


def _without_loss(prompt: Messages) -> Messages:
    """Turn off the loss on a prompt's assistant messages, unless they have marks of their own."""
    return [
        message | {"weight": 0}
        if message["role"] == "assistant" and LOSS_MARKS.isdisjoint(message)
        else message
        for message in prompt
    ]
