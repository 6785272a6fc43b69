"""This module loads data sources as the tokenized examples of an SFT run."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from nemo_rl.batch.batch import Batch
from nemo_rl.batch.images import Image
from nemo_rl.config.data import SourceConfig
from nemo_rl.config.env import OwnEnvConfig
from nemo_rl.config.sft_run import SFTRun
from nemo_rl.data.chat.assistant_spans import Conversation, Span
from nemo_rl.data.chat.columns import Columns
from nemo_rl.data.chat.messages import Messages, as_bytes, carries_loss, check_text, standardized
from nemo_rl.data.chat.prompt_template import PromptTemplate
from nemo_rl.data.chat.template import read_variables
from nemo_rl.data.chat.tokenizer import ChatTokenizer
from nemo_rl.data.chat.tools import read_tools
from nemo_rl.data.formats.base import RowLabel
from nemo_rl.data.image_files import ImageFile
from nemo_rl.data.images.attachments import extract_images, pack_attachments, unpack_attachments
from nemo_rl.data.images.content_parts import (
    column_images,
    has_unfilled_tag,
)
from nemo_rl.data.images.processor import ExpandedText
from nemo_rl.data.sources.dataset import Dataset
from nemo_rl.data.sources.row_cache import CheckedRow
from nemo_rl.data.sources.source import Outcome
from nemo_rl.data.sources.splits import read_splits
from nemo_rl.data.token_rows import TOKEN_COLUMNS, read_token_row
from nemo_rl.errors import UserError

_NOTHING_TO_LEARN = "dropped {} rows that have no token to learn"


@dataclass(frozen=True, slots=True)
class Example:
    """An example is one tokenized row. `tokens` and `loss_mask` are both `[tokens]`."""

    tokens: np.ndarray
    loss_mask: np.ndarray
    """This is true for each token that the model is trained to predict."""
    images: Sequence[Image] = ()
    is_document: bool = False
    """This is true for a plain text row that is left untruncated, for text packing to cut up."""


class ExampleRules(NamedTuple):
    """These settings decide a row's tokens, and which of them carry loss."""

    add_bos: bool | None
    add_eos: bool
    header_is_prompt: bool
    only_last_reply: bool = False
    packs_text: bool = False
    max_length: int = sys.maxsize


@dataclass(frozen=True)
class _Rendered:
    """This is a row as text, before it is tokenized."""

    text: str
    spans: list[Span]
    """These ranges of characters carry loss."""
    expanded: ExpandedText | None = None
    notices: tuple[str, ...] = ()
    literals: Sequence[int] = ()
    """At these offsets, a tool's result has a control token's text, which must stay plain text."""


def to_batch(examples: Sequence[Example]) -> Batch:
    """Return a batch with one sample for each example."""
    return Batch.from_samples(
        [torch.tensor(example.tokens) for example in examples],
        [torch.tensor(example.loss_mask) for example in examples],
        [example.images for example in examples],
    )


def load_examples(
    config: SFTRun, chat: ChatTokenizer, vocab_size: int
) -> tuple[Dataset[Example], Dataset[Example]]:
    """Return the training examples and the validation examples."""
    data = config.data
    rules = ExampleRules(
        data.add_bos,
        data.add_eos,
        header_is_prompt=data.add_generation_prompt,
        only_last_reply=config.sft.only_unmask_final,
        packs_text=config.packs_text,
        max_length=config.max_row_length,
    )
    return read_splits(data, lambda source: ExampleReader(source, rules, chat, vocab_size))


class ExampleReader:
    """This turns the rows of one source into SFT examples, in the two passes of a `Reader`.

    At the start of a run, `check` reduces each row to a tuple, which is cached. Later, `tokenize`
    makes an `Example` of it, or drops a row with no token to learn. The tuple has one of three
    forms:

    - `("input_ids", tokens, loss_mask)`, with both arrays as bytes;
    - `("text", text)`;
    - `("messages", messages, tools, *attachments)`.
    """

    def __init__(
        self, source: SourceConfig, rules: ExampleRules, chat: ChatTokenizer, vocab_size: int
    ) -> None:
        self.columns = Columns(source)
        self.keeps_columns = False
        self.environment: OwnEnvConfig | None = None
        self._prompt_template = PromptTemplate(source)
        self._source = source
        self._rules = rules
        self._chat = chat
        self._vocab_size = vocab_size

    def check(self, row: Any, where: RowLabel) -> tuple[bytes, Any]:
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
        return self.check_messages(self.columns.conversation(row, where), row, where)

    def check_messages(
        self, messages: Messages, row: dict[str, Any], where: RowLabel
    ) -> tuple[bytes, Any]:
        """Do the rest of `check` for a conversation that has been read from `row`."""
        for message in messages:
            if len(message) > 2:
                carries_loss(message, where)  # This call only refuses invalid loss marks.
        messages, files = extract_images(messages, self._chat.processor, where)
        problem = as_bytes(messages[:-1]) + b"".join([file.identity for file in files])
        side_columns = self.columns.side_columns(row)
        attachments = pack_attachments(files, read_variables(side_columns, where))
        return problem, ("messages", messages, read_tools(side_columns, where), *attachments)

    def bytes_in_files(self, content: Any) -> int:
        return sum(file.size_on_disk for file in self.files_of(content))

    def files_of(self, content: Any) -> Sequence[ImageFile]:
        return unpack_attachments(content[3:])[0]

    def tokenize(self, rows: list[CheckedRow]) -> list[Outcome[Example]]:
        rendered = [self._render(content, where) for where, content, _ in rows]
        texts = [row.text for row in rendered if isinstance(row, _Rendered)]
        encoded = self._chat.encode_with_ends(texts)
        outcomes = []
        for (where, content, _), row in zip(rows, rendered, strict=True):
            if isinstance(row, Example):
                outcomes.append(self._truncated(row, ()))
                continue
            ids, ends = next(encoded)
            example = self._to_example(row, ids, ends, where)
            if content == ("text", ""):
                outcomes.append(Outcome[Example](None, (_NOTHING_TO_LEARN,)))
            elif content[0] == "text" and self._rules.packs_text:
                tokens = example.tokens.astype(np.int32)
                outcomes.append(Outcome(Example(tokens, example.loss_mask, is_document=True)))
            else:
                outcomes.append(self._truncated(example, row.notices))
        return outcomes

    def all_dropped(self, count: int, name: str) -> str:
        return (
            f"none of the {count} rows of {name} has a token to learn among its first "
            f"{self._rules.max_length}"
        )

    def _read_text(self, row: dict[str, Any], where: str) -> str:
        if "text" not in row:
            raise UserError(
                f"{where} has no messages, {self._source.named.input_key}, text or input_ids to "
                f"read among its columns {list(row)}; input_key names another for the prompts"
            )
        text = row["text"]
        if not isinstance(text, str | None):
            raise UserError(f"{where}: text holds a {type(text).__name__}, and not text")
        return check_text(text or "", where)

    def _render(self, content: tuple[Any, ...], where: RowLabel) -> Example | _Rendered:
        """Return a row's text, or the example itself if the row is already tokenized."""
        match content:
            case "input_ids", tokens, loss_mask:
                return Example(np.frombuffer(tokens, np.int32), np.frombuffer(loss_mask, bool))
            case "text", text:
                return _Rendered(text, [(0, len(text))])
        _, stored, tools, *attachments = content
        files, variables = unpack_attachments(attachments)
        messages, _ = self._prompt_template(standardized(stored, where))
        if tools:
            variables = variables | {"tools": tools}
        conversation = Conversation(self._chat, messages, variables, where, for_generation=False)
        text, replies = conversation.text_and_replies(self._rules.header_is_prompt)
        if not any(start < end for start, end in replies.values()):
            raise UserError(f"{where} has no reply to learn, or the chat template leaves it out")
        indices = [max(replies)] if self._rules.only_last_reply else list(replies)
        spans = [replies[index] for index in indices if carries_loss(messages[index], where)]
        notices = conversation.notices + _notices(messages, min(replies))
        literals = conversation.literal_offsets(text)
        if not files:
            return _Rendered(text, spans, None, notices, literals)
        expanded = self._chat.processor.expand_image_tokens(text, files, where)
        spans = [(expanded.shift_offset(start), expanded.shift_offset(end)) for start, end in spans]
        literals = [expanded.shift_offset(offset) for offset in literals]
        return _Rendered(expanded.text, spans, expanded, notices, literals)

    def _to_example(self, row: _Rendered, ids: list[int], ends: np.ndarray, where: str) -> Example:
        """Return the untruncated example, given its token ids and the offset at which each ends."""
        if row.literals:
            ids, ends = self._chat.encode_literally(row.text, row.literals)
        example = _with_loss_mask(row, ids, ends, self._rules, self._chat)
        if row.expanded:
            example = _with_images(example, row.expanded.place_images(example.tokens, where))
        self._check_vocabulary(example.tokens, where)
        return example

    def _check_vocabulary(self, tokens: np.ndarray, where: str) -> None:
        # Read as unsigned, a negative id is a large one.
        if tokens.view(np.uint64).max(initial=0) >= self._vocab_size:
            raise UserError(
                f"{where} has token ids outside the model's {self._vocab_size}; do the data, "
                "tokenizer and chat template belong to this model?"
            )

    def _truncated(self, whole: Example, notices: tuple[str, ...]) -> Outcome[Example]:
        """Cut an example to the length limit, never inside an image. Drop it if no loss is left."""
        max_length = self._rules.max_length
        end = min(max_length, len(whole.tokens))
        # A sample's last token is only predicted, never an input, so an image must end before it.
        images = [image for image in whole.images if image.stop < end]
        end = min([end, *(image.start for image in whole.images[len(images) :])])
        example = Example(whole.tokens[:end].astype(np.int32), whole.loss_mask[:end].copy(), images)
        example.loss_mask[:1] = False  # No earlier token predicts the first.
        if len(whole.tokens) > max_length:
            notices += (f"truncated {{}} rows to {max_length} tokens",)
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


def _with_loss_mask(
    row: _Rendered, ids: list[int], ends: np.ndarray, rules: ExampleRules, chat: ChatTokenizer
) -> Example:
    """Return a row's tokens with their loss mask, and add BOS and EOS as configured.

    A token carries loss if its last character is in one of `row.spans`. Repeated BOS tokens at the
    start are reduced to one. Neither BOS nor EOS is added if the text already has it in that place.
    An added EOS carries loss if the last span reaches the end of the text.
    """
    spans = row.spans or [(0, 0)]
    mask = np.any([(start < ends) & (ends <= end) for start, end in spans], axis=0).tolist()
    adds_bos = chat.adds_bos if rules.add_bos is None else rules.add_bos
    bos, eos = chat.tokenizer.bos_token_id, chat.tokenizer.eos_token_id
    while ids[:2] == [bos, bos]:
        ids, mask = ids[1:], mask[1:]
    if adds_bos and bos is not None and ids[:1] != [bos]:
        ids, mask = [bos, *ids], [False, *mask]
    ended = eos is None or row.text.rstrip().endswith(chat.tokenizer.eos_token)
    if rules.add_eos and not ended:
        ids, mask = [*ids, eos], [*mask, spans[-1][1] == len(row.text)]
    return Example(np.array(ids, dtype=np.int64), np.array(mask, dtype=bool))


def _with_images(example: Example, images: Sequence[Image]) -> Example:
    """Attach images to an example, and turn off the loss on their tokens."""
    loss_mask = example.loss_mask.copy()
    for image in images:
        loss_mask[image.start : image.stop] = False
    return Example(example.tokens, loss_mask, images)
