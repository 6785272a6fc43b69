"""From data sources to the tokenised rows of a supervised run."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from nemo_rl.batch.batch import Batch
from nemo_rl.batch.packing import Image
from nemo_rl.config.data import SourceConfig
from nemo_rl.config.sft import SFTRun
from nemo_rl.data.chat.assistant_spans import Conversation, Span
from nemo_rl.data.chat.columns import Columns, as_bytes, check_text
from nemo_rl.data.chat.messages import Messages, carries_loss, standardized
from nemo_rl.data.chat.prompt_template import PromptTemplate
from nemo_rl.data.chat.template import read_variables
from nemo_rl.data.chat.tokenizer import ChatTokenizer
from nemo_rl.data.chat.tools import read_tools
from nemo_rl.data.image_files import ImageFile
from nemo_rl.data.images.attachments import attached, detached
from nemo_rl.data.images.content_parts import (
    column_images,
    has_unfilled_tag,
    images_in,
    without_images,
)
from nemo_rl.data.images.processor import ExpandedText
from nemo_rl.data.sources.dataset import Dataset
from nemo_rl.data.sources.row_cache import Stored
from nemo_rl.data.sources.source import Outcome
from nemo_rl.data.sources.splits import read_splits
from nemo_rl.data.token_rows import TOKEN_COLUMNS, read_token_row
from nemo_rl.errors import UserError

_NOTHING_TO_LEARN = "dropped {} rows that have no token to learn"


@dataclass(frozen=True, slots=True)
class Example:
    tokens: np.ndarray
    loss_mask: np.ndarray
    images: Sequence[Image] = ()
    is_document: bool = False
    """Whole, and yet to be joined with others and cut into samples."""


@dataclass(frozen=True)
class _Text:
    text: str
    spans: list[Span]
    """The characters that carry loss."""
    shown: ExpandedText | None = None
    notices: tuple[str, ...] = ()
    literals: Sequence[int] = ()
    """Where `text` spells a control token that must stay text."""


def to_batch(examples: Sequence[Example]) -> Batch:
    return Batch.from_samples(
        [torch.tensor(example.tokens) for example in examples],
        [torch.tensor(example.loss_mask) for example in examples],
        [example.images for example in examples],
    )


def load_examples(
    config: SFTRun, chat: ChatTokenizer, vocab_size: int
) -> tuple[Dataset[Example], Dataset[Example]]:
    """For training, and for validation."""
    return read_splits(config.data, lambda source: _ExampleReader(source, config, chat, vocab_size))


class _ExampleReader:
    def __init__(
        self, source: SourceConfig, config: SFTRun, chat: ChatTokenizer, vocab_size: int
    ) -> None:
        self.columns, self._framing = Columns(source), PromptTemplate(source)
        self._source, self._config, self._chat, self._vocab_size = source, config, chat, vocab_size
        longest = config.policy.max_total_sequence_length
        self._longest = min(longest, config.data.max_input_seq_length or longest)

    def check(self, row: Any, where: str) -> tuple[bytes, Any]:
        if not isinstance(row, dict):
            raise UserError(f"{where}: expected an object with messages, text or input_ids")
        has_ids = row.get("input_ids") is not None and not self._source.input_key
        is_conversation = not has_ids and self.columns.holds_conversation(row, where)
        if column_images(row, where) and not is_conversation:
            raise UserError(
                f"{where}: images go with messages or an input, not text or input_ids; its columns "
                f"are {list(row)}, and input_key names another for the prompts"
            )
        if has_ids:
            tokens, loss_mask = read_token_row(row, where)
            self.columns.note_unread(row, TOKEN_COLUMNS)
            self._check_vocabulary(tokens, where)
            packed = tokens.astype(np.int32).tobytes()
            return packed, ("input_ids", packed, loss_mask.tobytes())
        if not is_conversation:
            text = self._read_text(row, where)
            self.columns.note_unread(row, ["text"])
            return text.encode(), ("text", text)
        messages = self.columns.conversation(row, where)
        for message in messages:
            if len(message) > 2:
                carries_loss(message, where)  # It refuses a mark that cannot be followed.
        problem, files = as_bytes(messages[:-1]), []
        if stated := images_in(messages):
            self._chat.processor.require(where)
            files = [ImageFile.checked(it, where) for it in stated]
            problem += b"".join(it.identity for it in files)
            messages = without_images(messages)
        sides = self.columns.side_columns(row)
        attachments = attached(files, read_variables(sides, where))
        return problem, ("messages", messages, read_tools(sides, where), *attachments)

    def bytes_in_files(self, content: Any) -> int:
        files, _ = detached(content[3:])
        return sum(file.size_on_disk for file in files)

    def tokenize(self, rows: list[Stored]) -> list[Outcome[Example]]:
        rendered = [(where, self._rendered(content, where)) for where, content in rows]
        texts = [it.text for _, it in rendered if isinstance(it, _Text)]
        encoded, outcomes = self._chat.encode_with_ends(texts), []
        for (where, it), (_, content) in zip(rendered, rows, strict=True):
            notices = it.notices if isinstance(it, _Text) else ()
            if isinstance(it, _Text):
                ids, ends = next(encoded)
                if it.literals:
                    ids, ends = self._chat.encode_literally(it.text, it.literals)
                shown, it = it.shown, _masked(it, ids, ends, self._config, self._chat)
                if shown:
                    it = _with_images(it, shown.place(it.tokens, where))
                self._check_vocabulary(it.tokens, where)
            if content == ("text", ""):
                outcomes.append(Outcome[Example](None, (_NOTHING_TO_LEARN,)))
            elif content[0] == "text" and self._config.packs_text:
                document = Example(it.tokens.astype(np.int32), it.loss_mask, is_document=True)
                outcomes.append(Outcome(document))
            else:
                outcomes.append(self._truncated(it, notices))
        return outcomes

    def all_dropped(self, count: int, name: str) -> str:
        return (
            f"none of the {count} rows of {name} has a token to learn among its first "
            f"{self._longest}"
        )

    def _read_text(self, row: dict[str, Any], where: str) -> str:
        if "text" not in row:
            raise UserError(
                f"{where} has no messages, {self._source.named.input_key}, text or input_ids to "
                f"read among its columns {list(row)}; input_key names another for the prompts"
            )
        if not isinstance(text := row["text"], str | None):
            raise UserError(f"{where}: text holds a {type(text).__name__}, and not text")
        return check_text(text or "", where)

    def _rendered(self, content: tuple[Any, ...], where: str) -> Example | _Text:
        match content:
            case "input_ids", tokens, loss_mask:
                return Example(np.frombuffer(tokens, np.int32), np.frombuffer(loss_mask, bool))
            case "text", text:
                return _Text(text, [(0, len(text))])
        _, stored, tools, *attachments = content
        files, variables = detached(attachments)
        messages, _ = self._framing(standardized(stored, where))
        variables = variables | ({"tools": tools} if tools else {})
        conversation = Conversation(self._chat, messages, variables, where, for_generation=False)
        text, replies = conversation.text_and_replies(self._config.data.add_generation_prompt)
        if not any(start < end for start, end in replies.values()):
            raise UserError(f"{where} has no reply to learn, or the chat template leaves it out")
        indices = [max(replies)] if self._config.sft.only_unmask_final else list(replies)
        spans = [replies[index] for index in indices if carries_loss(messages[index], where)]
        notices = conversation.notices + _notices(messages, min(replies))
        literals = conversation.literal_places(text)
        if not files:
            return _Text(text, spans, None, notices, literals)
        shown = self._chat.processor.show(text, files, where)
        spans = [(shown.moved(start), shown.moved(end)) for start, end in spans]
        return _Text(shown.text, spans, shown, notices, [shown.moved(place) for place in literals])

    def _check_vocabulary(self, tokens: np.ndarray, where: str) -> None:
        # Read as unsigned, a negative id is a large one.
        if tokens.view(np.uint64).max(initial=0) >= self._vocab_size:
            raise UserError(
                f"{where} has token ids outside the model's {self._vocab_size}; do the data, "
                "tokenizer and chat template belong to this model?"
            )

    def _truncated(self, whole: Example, notices: tuple[str, ...]) -> Outcome[Example]:
        longest = self._longest
        end = min(longest, len(whole.tokens))
        # A sample's last token is no input, so an image must end before it.
        images = [it for it in whole.images if it.stop < end]
        end = min([end, *(it.start for it in whole.images[len(images) :])])
        example = Example(whole.tokens[:end].astype(np.int32), whole.loss_mask[:end].copy(), images)
        example.loss_mask[:1] = False  # Nothing predicts it.
        if len(whole.tokens) > longest:
            notices += (f"truncated {{}} rows to {longest} tokens",)
        if example.loss_mask.any():
            return Outcome(example, notices)
        return Outcome(None, (*notices, _NOTHING_TO_LEARN))


def _notices(messages: Messages, first_reply: int) -> tuple[str, ...]:
    notices = []
    if has_unfilled_tag(messages):
        notices.append(
            "{} rows keep an <image> or <video> tag as text; images come from a column `images`"
        )
    if any(message["role"] == "assistant" for message in messages[:first_reply]):
        notices.append("{} rows open with the assistant's greeting, which carries no loss")
    return tuple(notices)


def _masked(
    row: _Text, ids: list[int], ends: np.ndarray, config: SFTRun, chat: ChatTokenizer
) -> Example:
    """A token carries loss if its last character does."""
    spans = row.spans or [(0, 0)]
    mask = np.any([(start < ends) & (ends <= end) for start, end in spans], axis=0).tolist()
    adds_bos = chat.adds_bos if config.data.add_bos is None else config.data.add_bos
    bos, eos = chat.tokenizer.bos_token_id, chat.tokenizer.eos_token_id
    while ids[:2] == [bos, bos]:
        ids, mask = ids[1:], mask[1:]
    if adds_bos and bos is not None and ids[:1] != [bos]:
        ids, mask = [bos, *ids], [False, *mask]
    ended = eos is None or row.text.rstrip().endswith(chat.tokenizer.eos_token)
    if config.data.add_eos and not ended:
        ids, mask = [*ids, eos], [*mask, spans[-1][1] == len(row.text)]
    return Example(np.array(ids, dtype=np.int64), np.array(mask, dtype=bool))


def _with_images(example: Example, images: Sequence[Image]) -> Example:
    loss_mask = example.loss_mask.copy()
    for image in images:
        loss_mask[image.start : image.stop] = False
    return Example(example.tokens, loss_mask, images)
