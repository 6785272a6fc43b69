"""This module loads data sources as pairs of a chosen and a rejected reply to one prompt."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np

from nemo_rl.batch.batch import Batch
from nemo_rl.config.data import SourceConfig
from nemo_rl.config.env import OwnEnvConfig
from nemo_rl.config.pairs import PairRun
from nemo_rl.data import sft
from nemo_rl.data.chat.assembly import check_conversation, with_reply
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
from nemo_rl.data.chat.prompt_template import PromptTemplate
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


def scored_length(example: Example, pad_token_id: int) -> int:
    """Count the tokens that a reward model reads. It gives its score at the last of them.

    That is the last token that is not the pad token, as in transformers. It need not be the very
    last, since the pad token may also be the one that ends a reply.
    """
    return int(np.flatnonzero(example.tokens != pad_token_id)[-1]) + 1


def to_scored_batch(pairs: Sequence[Pair], pad_token_id: int) -> Batch:
    """Do as `to_batch` does, but end each sample in a target for which a score head scores it all.

    A head predicts a target from the tokens before it, so that target is a pad token. A reply's
    first token stays a target too. It marks the end of the prompt, which the pair then shares.
    """

    def scored(example: Example) -> Example:
        length = scored_length(example, pad_token_id)
        tokens = np.append(example.tokens[:length], pad_token_id)
        targets = np.isin(np.arange(length + 1), [_first_target(example), length])
        return replace(example, tokens=tokens, loss_mask=targets)

    return to_batch([Pair(scored(pair.chosen), scored(pair.rejected)) for pair in pairs])


def load_pairs(
    config: PairRun, chat: ChatTokenizer, vocab_size: int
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

    A row's content is those of its chosen and its rejected conversation. If `check` already finds
    a reason to drop the row, the content is that reason.
    """

    def __init__(
        self, source: SourceConfig, config: PairRun, chat: ChatTokenizer, vocab_size: int
    ) -> None:
        # The prompt files are applied here, since a reply may hold a later message of the user's.
        self._prompt_template = PromptTemplate(source)
        plain = source.model_copy(update={"prompt_file": None, "system_prompt_file": None})
        # Nothing is truncated, since a cut could remove what makes one reply the better.
        rules = ExampleRules(config.data.add_bos, config.data.add_eos, header_is_prompt=True)
        self._examples = ExampleReader(plain, rules, chat, vocab_size)
        rules = rules._replace(header_is_prompt=False)
        self._with_headers = ExampleReader(plain, rules, chat, vocab_size)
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
        prompt_key = self.columns.input_key_of(row, where)
        ranked_by = []
        if lookup(row, keys[0]) is None and (ranking := _ranking_in(row, where)):
            (keys, is_tie), ranked_by = ranking, ["overall_preference"]
            if is_tie:
                return b"", "whose replies have the same rank"
            if row.get("context") and not self._source.input_key:
                prompt_key = "context"
        replies = [_reply_in(row, key, where) for key in keys]
        if any(map(_is_blank, replies)):
            return b"", "that have a blank reply"
        chosen, rejected = (
            self._side(row, prompt_key, key, reply, where)
            for key, reply in zip(keys, replies, strict=True)
        )
        self.columns.note_unread(row, [*chosen.columns, *rejected.columns, *ranked_by])

        start = _prompt_length(chosen, rejected, where)
        prompt = [_without_loss(message) for message in chosen.messages[:start]]
        check_conversation(prompt, where)
        templated, _ = self._prompt_template(prompt)
        sides = (templated + side.messages[start:] for side in (chosen, rejected))
        (_, first), (_, second) = (self._examples.check_messages(it, row, where) for it in sides)
        images = b"".join(file.identity for file in self._examples.files_of(first))
        return as_bytes(prompt) + images, (first, second)

    def bytes_in_files(self, content: Any) -> int:
        return sum(map(self._examples.bytes_in_files, _sides_of(content)))

    def tokenize(self, rows: list[CheckedRow]) -> list[Outcome[Pair]]:
        sides = [row._replace(content=side) for row in rows for side in _sides_of(row.content)]
        examples = iter(self._examples.tokenize(sides))
        return [
            _dropped(row.content)
            if isinstance(row.content, str)
            else self._paired(row, next(examples), next(examples))
            for row in rows
        ]

    def all_dropped(self, count: int, name: str) -> str:
        return (
            f"none of the {count} rows of {name} prefers one of two different replies that are not "
            f"blank, and that fit in {self._max_length} tokens with their prompt"
        )

    def _side(
        self, row: dict[str, Any], prompt_key: str, key: str, reply: Any, where: RowLabel
    ) -> _Side:
        """Join the row's prompt and the `reply` that is in the column `key`."""
        prompt: Messages = []
        given = as_text(lookup(row, prompt_key))
        written = read_messages(reply, where) if is_messages(reply) else []
        asked = [message["content"] for message in written if message["role"] == "user"]
        if asked and (written[0]["role"] != "assistant" or not given or given in asked):
            messages, used = self.columns.messages_in(row, key, where)  # It includes the prompt.
            used += [prompt_key] if given in asked else []
        else:
            prompt, used = self.columns.messages_in(row, prompt_key, where)
            if prompt[-1]["role"] == "assistant":
                raise UserError(f"{where}: the prompt ends with a reply, and {key} holds another")
            if written:
                messages = prompt + flatten_contents(written, {}, where)
            else:
                messages = with_reply(prompt, reply, key, where)
        check_conversation(messages, where)
        return _Side(messages, len(prompt), [*used, key])

    def _paired(
        self, row: CheckedRow, chosen: Outcome[Example], rejected: Outcome[Example]
    ) -> Outcome[Pair]:
        notices = tuple(dict.fromkeys(chosen.notices + rejected.notices))
        if not (chosen.row and rejected.row):
            return Outcome(None, notices)
        sides = chosen.row, rejected.row
        shorter, longer = sorted(len(side.tokens) for side in sides)
        differs = sides[0].tokens[:shorter] != sides[1].tokens[:shorter]
        common = int(differs.argmax()) if differs.any() else shorter
        if common == longer:
            return _dropped("whose replies are the same", notices)
        if longer > self._max_length:
            reason = f"whose prompt and longer reply exceed {self._max_length} tokens"
            return _dropped(reason, notices)
        # A template may open two replies differently, as when only one of them has reasoning. The
        # tokens in which they part are then the model's choice, and must carry loss on both sides.
        start, last_start = sorted(map(_first_target, sides))
        if min(start, common) < last_start:
            (opened,) = self._with_headers.tokenize([row._replace(content=row.content[0])])
            if not opened.row or common < _first_target(opened.row):
                return _dropped("whose prompt the chat template writes in two ways", notices)
            for side in sides:
                side.loss_mask[min(start, common) : _first_target(side)] = True
        return Outcome(Pair(*sides), notices)


def _dropped(reason: str, notices: tuple[str, ...] = ()) -> Outcome[Pair]:
    return Outcome(None, (*notices, f"dropped {{}} rows {reason}"))


def _sides_of(content: Any) -> Sequence[Any]:
    return () if isinstance(content, str) else content


def _first_target(example: Example) -> int:
    return int(example.loss_mask.argmax())


def _reply_in(row: dict[str, Any], key: str, where: str) -> Any:
    """Return the text or the list in the column `key`, or None if that is blank."""
    if key not in row and lookup(row, key) is None:
        raise UserError(
            f"{where}: {describe_missing(row, key)}; chosen_key and rejected_key name the "
            "replies' columns"
        )
    reply = as_text(lookup(row, key))
    # ShareGPT's pairs have a single message in each column.
    return [reply] if is_messages([reply]) else reply


def _is_blank(reply: Any) -> bool:
    """Say whether there is no reply, or its last message has no content, calls or reasoning."""
    if not is_messages(reply):
        return not reply
    said = reply[-1].keys() - LOSS_MARKS - {"role", "from", "name"}
    return not any(as_text(reply[-1][field]) for field in said)


def _ranking_in(row: dict[str, Any], where: str) -> tuple[tuple[str, ...], bool] | None:
    """If the row itself says which reply is the better, do as `_ranked_keys` does."""
    if row.get("completions"):
        return _ranked_keys(row["completions"], where)
    if "overall_preference" not in row:
        return None
    try:
        preference = float(row["overall_preference"])
    except (TypeError, ValueError):
        preference = math.nan
    if not math.isfinite(preference):
        raise UserError(
            f"{where}: overall_preference must be a number, below 0 if response1 is the better "
            "and above 0 if response2 is"
        )
    keys = ("response1", "response2")
    return (keys if preference < 0 else keys[::-1]), preference == 0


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
