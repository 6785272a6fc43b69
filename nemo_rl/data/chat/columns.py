"""This module reads a row's columns as a problem with an answer, or as a conversation."""

import hashlib
import json
from collections import Counter
from collections.abc import Collection
from typing import Any

from nemo_rl.config.data import SourceConfig
from nemo_rl.data.chat.assembly import (
    check_conversation,
    messages_as_text_error,
    read_history,
    refuse_messages_as_text,
    with_reply,
    with_system,
    without_loss,
)
from nemo_rl.data.chat.dotted_keys import EMPTY_VALUES, describe_missing, is_filled, lookup
from nemo_rl.data.chat.messages import (
    Messages,
    as_text,
    check_text,
    is_messages,
    read_messages,
)
from nemo_rl.data.formats.base import RowLabel
from nemo_rl.data.images.content_parts import column_images, flatten_contents
from nemo_rl.data.token_rows import TOKEN_COLUMNS
from nemo_rl.errors import UserError

_MESSAGE_COLUMNS = ("messages", "conversations", "conversation")
_OTHER_INPUTS = (*_MESSAGE_COLUMNS, "instruction", "prompt")
_ALPACA_COLUMNS = ("instruction", "context", "input")
_SYSTEM_COLUMNS = ("system", "system_prompt")
_TEMPLATE_COLUMNS = ("tools", "functions", "chat_template_kwargs")
_LONGEST_DESCRIPTION = 500
_MOST_NAMES = 1000  # Rows that each have columns of their own must not all get each other's.

KNOWN_COLUMNS = (
    *_OTHER_INPUTS,
    *_ALPACA_COLUMNS[1:],
    *_SYSTEM_COLUMNS,
    *_TEMPLATE_COLUMNS,
    *TOKEN_COLUMNS,
    *("completion", "history", "text", "images", "image"),
)
"""These columns are read by name, besides a source's own input and output columns."""


class BlankAnswer(UserError):
    """This error says that a row's answer is blank.

    If the source is a named set from the hub, or a local copy of one, the row is dropped. The
    source is then refused only if more than half of its answers are blank. In any other source, one
    blank answer is refused, since users can fix their own files.
    """


class Columns:
    """This reads a source's rows as prompts with answers (GRPO), or as conversations (SFT)."""

    def __init__(
        self, source: SourceConfig, needs_answers: bool = True, needs_prompts: bool = True
    ) -> None:
        self._source = source
        self._needs_answers = needs_answers
        self._needs_prompts = needs_prompts or source.input_key is not None
        self._named = source.named
        self._input_key = source.input_column
        self._output_key = source.output_column
        self._own_columns = {key.partition(".")[0] for key in (self._input_key, self._output_key)}
        self.unread: set[str] = set()
        """These columns held a value that was ignored, in at least one row."""
        self.notices: Counter[str] = Counter()
        """This counts the rows that each warning applies to. A warning's {} takes the count."""
        self.names: dict[str, None] = {}
        """The keys are the columns of the problems so far, in the order in which they came."""
        self.has_answers = False
        self.first_missing_answer: UserError | None = None
        """Without `needs_answers`, this is the error that the first row with no answer was spared.
        """

    def problem(self, row: Any, where: RowLabel) -> tuple[Messages, Any]:
        """Return a row's prompt for GRPO, and the answer that a reply is scored against.

        The answer is text, or the row's own list or map. Assistant messages at the end of the input
        are removed from the prompt, unless the source sets `continue_final_message`. If the output
        column has no value and `output_key` is not set, the answer is the last of the removed
        messages. A row that still has no answer is refused, or without `needs_answers` gets None.
        Without `needs_prompts`, a row that has no prompt gets a description of itself as one.
        """
        input_key, output_key = self._keys(row, where)
        if self.has_prompt(row, where):
            messages, used = self._read_input(row, input_key, where)
        else:
            messages, used = [{"role": "user", "content": _description(row)}], list(row)
        answer = as_text(lookup(row, output_key))
        if is_messages(answer) and (self._source.needs_text or output_key != self._output_key):
            answer_messages = flatten_contents(read_messages(answer, where), {}, where)
            answer = as_text(answer_messages[-1]["content"])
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
            self._note_missing_answer(row, output_key, where)
        else:
            self.has_answers = True
        if len(self.names) < _MOST_NAMES:
            self.names.update(dict.fromkeys(row))
        if isinstance(answer, str):
            answer = self._final_answer(check_text(answer, where), where)
        self.note_unread(row, [*used, output_key])
        check_conversation(messages, where)
        return messages, answer

    def has_prompt(self, row: dict[str, Any], where: str) -> bool:
        """Say whether `problem` reads a prompt from the row, and does not describe the row."""
        if self._needs_prompts:
            return True
        value = as_text(lookup(row, self._keys(row, where)[0]))
        return isinstance(value, str) or is_messages(value)

    def prompt_is_messages(self, row: dict[str, Any], where: str) -> bool:
        """Say whether the row's input column holds messages, and not text."""
        input_key, _ = self._keys(row, where)
        return isinstance(lookup(row, input_key), list)

    def holds_conversation(self, row: dict[str, Any], where: str) -> bool:
        """Say whether SFT reads the row as a conversation, and not as plain text.

        The row is a conversation if the source sets `input_key`, or if the row has a value in
        `messages` or in the source's input column.

        A value in another known input column, such as `prompt`, is enough too, if `text` has no
        value. If `text` has one, the row is a conversation only if it also has a reply. That is a
        value in the output column, an assistant message in the input, or a `completion` column
        beside `prompt`. Unless `output_key` names another column, `completion` counts even when it
        is blank, so that the missing reply is reported. Thus `prompt` with `text` is plain text,
        and `prompt` with `text` and `completion` is a conversation.
        """
        if self._source.input_key or is_filled(row, self._input_key) or row.get("messages"):
            return True
        if not row.get("text"):
            return any(is_filled(row, key) for key in _OTHER_INPUTS)
        input_key, output_key = self._keys(row, where)
        if not is_filled(row, input_key):
            return False
        if output_key == "completion" or is_filled(row, output_key):
            return True
        messages = read_messages(row[input_key], where) if is_messages(row[input_key]) else []
        return any(message["role"] == "assistant" for message in messages)

    def conversation(self, row: Any, where: RowLabel) -> Messages:
        """Return a row's messages for SFT. The reply is among them, or in the output column."""
        input_key, output_key = self._keys(row, where)
        messages, used = self._read_input(row, input_key, where, output_key)
        output = as_text(lookup(row, output_key))
        roles = [message["role"] for message in messages]
        if output is None:
            needs_output = self._source.output_key or output_key == "completion"
            if "assistant" not in roles or (needs_output and roles[-1] != "assistant"):
                raise self._no_answer_error(row, output_key, where)
        elif is_messages(output):  # `_read_input` has added them.
            used.append(output_key)
        elif roles[-1] != "assistant":
            messages = with_reply(messages, output, output_key, where)
            used.append(output_key)
        elif output == messages[-1]["content"]:
            used.append(output_key)
        # Beside a column such as `messages`, an output is a final answer, and not a second reply.
        elif input_key not in _MESSAGE_COLUMNS:
            raise UserError(
                f"{where}: {input_key} ends with the assistant's reply, and {output_key} holds "
                "another; keep one of them"
            )
        self.note_unread(row, used)
        check_conversation(messages, where)
        return messages

    def input_key_of(self, row: dict[str, Any], where: str) -> str:
        """Return the name of the column that holds the row's prompt."""
        return self._keys(row, where)[0]

    def messages_in(
        self, row: dict[str, Any], key: str, where: RowLabel
    ) -> tuple[Messages, list[str]]:
        """Return the messages of the column `key` as an input, and the columns that were used."""
        return self._read_input(row, key, where)

    def side_columns(self, row: dict[str, Any]) -> dict[str, Any]:
        """Return the row without the source's input and output columns.

        An input column that happens to be named `tools` is then not read as tool schemas too.
        """
        return {name: value for name, value in row.items() if name not in self._own_columns}

    def note_unread(self, row: dict[str, Any], used: Collection[str]) -> None:
        """Remember the columns of `row` that hold something and are not among `used`."""
        for column in row.keys() - used - self.unread:
            is_parent = any(key.startswith(f"{column}.") for key in used)
            if not is_parent and row[column] not in EMPTY_VALUES:
                self.unread.add(column)

    def _keys(self, row: Any, where: str) -> tuple[str, str]:
        """Return the names of the row's input and output columns.

        If the input column is empty and `input_key` is not set, another known column, such as
        `messages` or `prompt`, is the input. If the input is `prompt`, the output column is empty
        and `output_key` is not set, the output is `completion` if the row has that column.
        """
        input_key, output_key = self._input_key, self._output_key
        if not isinstance(row, dict):
            raise UserError(f"{where}: expected an object with {input_key} and {output_key}")
        if not (self._source.input_key or is_filled(row, input_key)):
            sides = self.side_columns(row)
            input_key = next((key for key in _OTHER_INPUTS if is_filled(sides, key)), input_key)
        has_output = self._source.output_key or is_filled(row, output_key)
        if input_key == "prompt" and "completion" in row and not has_output:
            output_key = "completion"
        return input_key, output_key

    def _read_input(
        self, row: dict[str, Any], key: str, where: RowLabel, output_key: str | None = None
    ) -> tuple[Messages, list[str]]:
        """Return the row's messages, and the names of the columns that count as used.

        The messages come from the input column `key`, with the row's system prompt and images. An
        input that is text becomes one user message, which follows the row's `history`. For an
        Alpaca row, that message joins `instruction`, `context` and `input`.

        If the column `output_key` holds messages, they are appended. The assistant messages of the
        input then get no loss, unless they have a loss mark, such as `weight: 1`.
        """
        used = [key, *_SYSTEM_COLUMNS, *_TEMPLATE_COLUMNS]
        content = as_text(lookup(row, key))
        sides = self.side_columns(row)
        if key in _MESSAGE_COLUMNS and isinstance(content, str) and not self._source.input_key:
            raise messages_as_text_error(key, where)
        if isinstance(content, str):
            refuse_messages_as_text(content, key, where)
        is_alpaca = key in ("input", "instruction") and "instruction" in row
        if is_alpaca and not isinstance(content, list | dict):
            texts = {name: as_text(sides.get(name)) for name in _ALPACA_COLUMNS} | {key: content}
            if isinstance(texts["instruction"], str):
                texts = {name: text for name, text in texts.items() if isinstance(text, str)}
                content = "\n\n".join(texts.values())
                used += texts
        if not content:
            if key not in row and key == self._input_key and not self._source.input_key:
                key = next((name for name in _OTHER_INPUTS if name in sides), key)
            raise UserError(
                f"{where}: {describe_missing(row, key)}; input_key names the prompts' column"
            )
        if isinstance(content, str):
            messages = [{"role": "user", "content": content}]
            if history := read_history(sides.get("history"), where):
                messages = history + messages
                used.append("history")
        else:
            messages = read_messages(content, where)
        if context_key := self._named.context_key:
            context = as_text(lookup(row, context_key))
            if not isinstance(context, str):
                raise UserError(
                    f"{where}: {describe_missing(row, context_key)}; it is the system message"
                )
            messages.insert(0, {"role": "system", "content": context})
            used.append(context_key)
        for column in _SYSTEM_COLUMNS:
            if system := as_text(sides.get(column)):
                messages = with_system(messages, system, column, where)
        output = lookup(row, output_key) if output_key else None
        if is_messages(output):
            messages = without_loss(messages) + read_messages(output, where)
        if ("images" in row or "image" in row) and column_images(row, where):
            used.append("images" if row.get("images") else "image")
        return flatten_contents(messages, row, where), used

    def _final_answer(self, answer: str, where: str) -> str:
        """Return the text after the named set's answer marker, such as GSM8K's `####`.

        If the set defines no marker, the whole answer is returned. If it defines one, an answer
        that lacks the marker raises UserError, and one with nothing after it raises `BlankAnswer`.
        """
        marker = self._named.answer_marker
        if marker is None:
            return answer
        _, found, final = answer.rpartition(marker)
        if not (found and final.strip()):
            error_class = BlankAnswer if found else UserError
            raise error_class(f"{where}: a {self._source.dataset_name} answer follows {marker}")
        return final.strip()

    def _note_missing_answer(self, row: dict[str, Any], key: str, where: str) -> None:
        if self._needs_answers:
            raise self._no_answer_error(row, key, where)
        if self.first_missing_answer is None:
            self.first_missing_answer = self._no_answer_error(row, key, where)
        if key in row or self._source.output_key:
            self.notices["{} rows have no answer, so their rewards get None as `answer`"] += 1

    def _no_answer_error(self, row: dict[str, Any], key: str, where: str) -> UserError:
        error_class = BlankAnswer if key in row or key.partition(".")[0] in row else UserError
        return error_class(
            f"{where}: {describe_missing(row, key)}; output_key names the answers' column"
        )


def _description(row: dict[str, Any]) -> str:
    """Return the row as JSON. A long one is cut, and ends in a hash that tells it from others."""
    filled = {str(name): value for name, value in row.items() if value is not None}
    text = json.dumps(filled, ensure_ascii=False, default=repr)
    if len(text) <= _LONGEST_DESCRIPTION:
        return text
    digest = hashlib.sha256(text.encode(errors="replace")).hexdigest()
    return f"{text[:_LONGEST_DESCRIPTION]} ... {digest[:16]}"
