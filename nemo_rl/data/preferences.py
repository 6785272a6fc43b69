"""This module loads data sources as pairs of a chosen and a rejected reply to one prompt."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np

from nemo_rl.batch.batch import Batch
from nemo_rl.config.data import SourceConfig
from nemo_rl.config.dpo_run import DPORun
from nemo_rl.config.env import OwnEnvConfig
from nemo_rl.data import sft
from nemo_rl.data.chat.assembly import check_conversation, with_reply
from nemo_rl.data.chat.columns import BlankAnswer
from nemo_rl.data.chat.dotted_keys import describe_missing, lookup
from nemo_rl.data.chat.messages import (
    LOSS_MARKS,
    Message,
    Messages,
    as_bytes,
    as_text,
    is_messages,
    read_messages,
)
from nemo_rl.data.chat.tokenizer import ChatTokenizer
from nemo_rl.data.formats.base import RowLabel
from nemo_rl.data.images.content_parts import flatten_contents
from nemo_rl.data.sft import Example, ExampleReader, ExampleRules
from nemo_rl.data.sources.dataset import Dataset
from nemo_rl.data.sources.row_cache import CheckedRow
from nemo_rl.data.sources.source import Outcome
from nemo_rl.data.sources.splits import read_splits
from nemo_rl.errors import UserError


@dataclass(frozen=True, slots=True)
class Pair:
    """A pair is one tokenized row. Each example is the prompt and a reply, which carries loss."""

    chosen: Example
    rejected: Example

    @property
    def tokens(self) -> np.ndarray:
        return self.chosen.tokens


def to_batch(pairs: Sequence[Pair]) -> Batch:
    """Return a batch in which each chosen sample is followed by its rejected one, and stays so."""
    batch = sft.to_batch([example for pair in pairs for example in (pair.chosen, pair.rejected)])
    return replace(batch, group_ids=[sample // 2 for sample in range(len(batch))])


def load_pairs(
    config: DPORun, chat: ChatTokenizer, vocab_size: int
) -> tuple[Dataset[Pair], Dataset[Pair]]:
    """Return the training pairs and the validation pairs."""
    return read_splits(config.data, lambda source: _PairReader(source, config, chat, vocab_size))


class _Side(NamedTuple):
    """This is one of a row's two conversations."""

    messages: Messages
    prompt_length: int
    """This many messages came from the prompt's column. It is 0 if the reply's column had all."""
    columns: list[str]


class _PairReader:
    """This `Reader` makes two conversations of a row, and leaves the rest to an `ExampleReader`.

    A row's content is that of the chosen conversation, that of the rejected one, and whether the
    row ranks them equally.
    """

    def __init__(
        self, source: SourceConfig, config: DPORun, chat: ChatTokenizer, vocab_size: int
    ) -> None:
        # Nothing is truncated, since a cut could remove what makes one reply the better.
        rules = ExampleRules(config.data.add_bos, config.data.add_eos, header_is_prompt=True)
        self._examples = ExampleReader(source, rules, chat, vocab_size)
        self.columns = self._examples.columns
        self.keeps_columns = False
        self.environment: OwnEnvConfig | None = None
        self._source = source
        self._max_length = config.max_row_length

    def check(self, row: Any, where: RowLabel) -> tuple[bytes, Any]:
        keys = self._source.reply_columns
        if not isinstance(row, dict):
            raise UserError(f"{where}: expected an object with prompt, {' and '.join(keys)}")
        if keys[0] == keys[1]:
            raise UserError(f"{where}: chosen_key and rejected_key both name {keys[0]}")
        is_tie, prompt_key = False, None
        if row.get("completions") and lookup(row, keys[0]) is None:
            keys, is_tie = _ranked_keys(row["completions"], where)
            prompt_key = "context" if row.get("context") and not self._source.input_key else None
        chosen, rejected = (self._side(row, prompt_key, key, where) for key in keys)
        self.columns.note_unread(row, [*chosen.columns, *rejected.columns])

        start = _prompt_length(chosen, rejected, where)
        prompt = [_without_loss(message) for message in chosen.messages[:start]]
        sides = (prompt + side.messages[start:] for side in (chosen, rejected))
        (_, first), (_, second) = (self._examples.check_messages(it, row, where) for it in sides)
        return as_bytes(prompt), (first, second, is_tie)

    def bytes_in_files(self, content: Any) -> int:
        return sum(map(self._examples.bytes_in_files, content[:2]))

    def tokenize(self, rows: list[CheckedRow]) -> list[Outcome[Pair]]:
        sides = [row._replace(content=side) for row in rows for side in row.content[:2]]
        examples = self._examples.tokenize(sides)
        by_row = zip(examples[::2], examples[1::2], rows, strict=True)
        return [self._paired(chosen, rejected, row.content[2]) for chosen, rejected, row in by_row]

    def all_dropped(self, count: int, name: str) -> str:
        return (
            f"none of the {count} rows of {name} prefers one of two different replies that fit "
            f"in {self._max_length} tokens with their prompt"
        )

    def _side(
        self, row: dict[str, Any], prompt_key: str | None, key: str, where: RowLabel
    ) -> _Side:
        """Read the prompt, and the reply that is in the column `key`."""
        reply = as_text(lookup(row, key))
        if not reply:
            error_class = BlankAnswer if key.partition(".")[0] in row else UserError
            raise error_class(
                f"{where}: {describe_missing(row, key)}; chosen_key and rejected_key name the "
                "replies' columns"
            )
        if is_messages([reply]):  # ShareGPT's pairs have a single message in each column.
            reply = [reply]
        prompt: Messages = []
        if _includes_prompt(reply, where):
            messages, used = self.columns.messages_in(row, key, where)
            if any(message["content"] == row.get("prompt") for message in messages):
                used.append("prompt")
        else:
            prompt, used = self.columns.messages_in(row, prompt_key, where)
            if prompt[-1]["role"] == "assistant":
                raise UserError(f"{where}: the prompt ends with a reply, and {key} holds another")
            if is_messages(reply):
                messages = prompt + flatten_contents(read_messages(reply, where), {}, where)
            else:
                messages = with_reply(prompt, reply, key, where)
        check_conversation(messages, where)
        return _Side(messages, len(prompt), [*used, key])

    def _paired(
        self, chosen: Outcome[Example], rejected: Outcome[Example], is_tie: bool
    ) -> Outcome[Pair]:
        notices = tuple(dict.fromkeys(chosen.notices + rejected.notices))
        if not (chosen.row and rejected.row):
            return Outcome(None, notices)
        if is_tie:
            reason = "whose replies have the same rank"
        elif np.array_equal(chosen.row.tokens, rejected.row.tokens):
            reason = "whose replies are the same"
        elif max(len(chosen.row.tokens), len(rejected.row.tokens)) > self._max_length:
            reason = f"whose prompt and longer reply exceed {self._max_length} tokens"
        else:
            return Outcome(Pair(chosen.row, rejected.row), notices)
        return Outcome(None, (*notices, f"dropped {{}} rows {reason}"))


def _ranked_keys(completions: Any, where: str) -> tuple[tuple[str, ...], bool]:
    """Return the dotted keys of the chosen and the rejected completion, and whether they tie."""
    entries = completions if isinstance(completions, list) else []
    ranks = [lookup(entry, "rank") for entry in entries]
    numbers = [rank for rank in ranks if type(rank) in (int, float) and math.isfinite(rank)]
    if not len(entries) == len(numbers) == 2:
        raise UserError(
            f"{where}: completions must list two objects, each with a completion and a number as "
            "its rank; the lower rank is the better"
        )
    order = (0, 1) if numbers[0] < numbers[1] else (1, 0)
    return tuple(f"completions.{index}.completion" for index in order), numbers[0] == numbers[1]


def _includes_prompt(reply: Any, where: str) -> bool:
    """Say whether a reply's column holds a whole conversation."""
    return is_messages(reply) and read_messages(reply, where)[0]["role"] in ("system", "user")


def _prompt_length(chosen: _Side, rejected: _Side, where: str) -> int:
    """Count the messages of the prompt. Of whole conversations, those are all that they share."""
    side_by_side = zip(chosen.messages[:-1], rejected.messages[:-1], strict=False)
    shared = len([*takewhile(lambda both: both[0] == both[1], side_by_side)])
    length = max(chosen.prompt_length, rejected.prompt_length) or shared
    first_own = {side.messages[length]["role"] for side in (chosen, rejected) if shared >= length}
    if first_own != {"assistant"}:
        raise UserError(
            f"{where}: a pair is two replies of the assistant to one prompt, but these "
            "conversations first differ in another message, or have no reply"
        )
    return length


def _without_loss(message: Message) -> Message:
    unmarked = {name: value for name, value in message.items() if name not in LOSS_MARKS}
    return unmarked | {"weight": 0} if message["role"] == "assistant" else unmarked
