"""From data sources to the tokenised rows of a supervised run, all checked before a model loads."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from nemo_rl.config.data import SourceConfig
from nemo_rl.config.sft import SFTRun
from nemo_rl.data.batch import Batch
from nemo_rl.data.chat import Chat
from nemo_rl.data.framing import Framing
from nemo_rl.data.replies import Conversation, Span
from nemo_rl.data.rows import read_rows
from nemo_rl.data.sources import as_conversation, check_text, holds_conversation
from nemo_rl.data.splits import read_splits
from nemo_rl.errors import UserError

log = logging.getLogger(__name__)

_CHARACTERS_AT_ONCE = 2**22  # The tokenizer needs some hundred bytes for each.
_ROWS_BETWEEN_REPORTS = 50_000
_NO_LOSS = -100


@dataclass(frozen=True, slots=True)
class Example:
    tokens: np.ndarray
    loss_mask: np.ndarray


@dataclass(frozen=True)
class _Text:
    text: str
    spans: list[Span]
    """The characters that carry loss."""


_Row = tuple[str, Example | _Text]


def to_batch(examples: Sequence[Example]) -> Batch:
    return Batch(
        tokens=torch.from_numpy(np.concatenate([it.tokens for it in examples])),
        loss_mask=torch.from_numpy(np.concatenate([it.loss_mask for it in examples])),
        lengths=torch.tensor([len(it.tokens) for it in examples]),
        target_counts=torch.tensor([int(it.loss_mask.sum()) for it in examples]),
    )


def load_examples(
    config: SFTRun, chat: Chat, vocab_size: int
) -> tuple[list[Example], list[Example]]:
    """For training, and for validation."""
    return read_splits(config.data, lambda it: _source_examples(it, config, chat, vocab_size))


def _source_examples(
    source: SourceConfig, config: SFTRun, chat: Chat, vocab_size: int
) -> list[Example]:
    name, longest = source.data_path or source.dataset_name, config.policy.max_total_sequence_length
    longest = min(longest, config.data.max_input_seq_length or longest)
    examples, rows, truncated = [], 0, 0
    for where, whole in _tokenised(source, config, chat):
        if not 0 <= whole.tokens.min() <= whole.tokens.max() < vocab_size:
            raise UserError(
                f"{where} has token ids outside the model's {vocab_size}; do the data, tokenizer "
                "and chat template belong to this model?"
            )
        rows, truncated = rows + 1, truncated + (len(whole.tokens) > longest)
        example = Example(whole.tokens[:longest].astype(np.int32), whole.loss_mask[:longest].copy())
        example.loss_mask[0] = False  # Nothing predicts it.
        if example.loss_mask.any():
            examples.append(example)
        if rows % _ROWS_BETWEEN_REPORTS == 0:
            log.info("%s: tokenised %d rows", name, rows)
    if not rows:
        raise UserError(f"{name} has no rows")
    if not examples:
        raise UserError(
            f"none of the {rows} rows of {name} has a token to learn among its first {longest}"
        )
    if truncated:
        log.warning("%s: truncated %d of %d rows to %d tokens", name, truncated, rows, longest)
    if dropped := rows - len(examples):
        log.warning("%s: dropped %d of %d rows that have no token to learn", name, dropped, rows)
    return examples


def _tokenised(source: SourceConfig, config: SFTRun, chat: Chat) -> Iterator[tuple[str, Example]]:
    framing = Framing(source)
    rows = (
        (where, _read(row, where, source, framing, config, chat))
        for where, row in read_rows(source)
    )
    for some in _in_lots(rows):
        encoded = chat.encode_with_ends([it.text for _, it in some if isinstance(it, _Text)])
        for where, it in some:
            yield where, _masked(it, *next(encoded), config, chat) if isinstance(it, _Text) else it


def _in_lots(rows: Iterator[_Row]) -> Iterator[list[_Row]]:
    lot, size = [], 0
    for where, row in rows:
        lot.append((where, row))
        size += len(row.text if isinstance(row, _Text) else row.tokens)
        if size >= _CHARACTERS_AT_ONCE:
            yield lot
            lot, size = [], 0
    yield lot


def _read(
    row: Any, where: str, source: SourceConfig, framing: Framing, config: SFTRun, chat: Chat
) -> Example | _Text:
    if not isinstance(row, dict):
        raise UserError(f"{where}: expected an object with messages, text or input_ids")
    if row.get("input_ids") is not None and not source.input_key:
        return _from_ids(row["input_ids"], row.get("labels"), where)
    if not holds_conversation(row, source):
        if "text" not in row:
            raise UserError(
                f"{where} has no messages, {source.named.input_key}, text or input_ids to read "
                f"among its columns {list(row)}; input_key names another for the prompts"
            )
        if not (isinstance(text := row["text"], str) and text):
            raise UserError(f"{where}: text is empty, or is not text")
        return _Text(check_text(text, where), [(0, len(text))])
    if not isinstance(tools := row.get("tools") or None, list | None):
        raise UserError(f"{where}: tools must be a list, not text that holds one")
    messages, _ = framing(as_conversation(row, where, source), where)
    conversation = Conversation(chat, messages, tools, where)
    text, spans = conversation.text_and_replies(config.data.add_generation_prompt)
    if not any(start < end for start, end in spans):
        raise UserError(f"{where} has no reply to learn, or the chat template leaves it out")
    return _Text(text, spans[-1:] if config.sft.only_unmask_final else spans)


def _masked(row: _Text, ids: list[int], ends: np.ndarray, config: SFTRun, chat: Chat) -> Example:
    """A token carries loss if its last character does."""
    mask = np.any([(start < ends) & (ends <= end) for start, end in row.spans], axis=0).tolist()
    bos, eos = chat.tokenizer.bos_token_id, chat.tokenizer.eos_token_id
    while ids[:2] == [bos, bos]:
        ids, mask = ids[1:], mask[1:]
    if config.data.add_bos and bos is not None and ids[:1] != [bos]:
        ids, mask = [bos, *ids], [False, *mask]
    ended = eos is None or row.text.rstrip().endswith(chat.tokenizer.eos_token)
    if config.data.add_eos and not ended:
        ids, mask = [*ids, eos], [*mask, row.spans[-1][1] == len(row.text)]
    return Example(np.array(ids), np.array(mask, dtype=bool))


def _from_ids(ids: Any, labels: Any, where: str) -> Example:
    tokens = _integers(ids, f"{where}: input_ids")
    targets = tokens if labels is None else _integers(labels, f"{where}: labels")
    if len(targets) != len(tokens) or np.any((targets != tokens) & (targets != _NO_LOSS)):
        raise UserError(
            f"{where}: labels must equal input_ids place by place, unshifted, with {_NO_LOSS} "
            "where there is no loss"
        )
    return Example(tokens, targets != _NO_LOSS)


def _integers(values: Any, name: str) -> np.ndarray:
    if not (isinstance(values, list) and values and all(type(it) is int for it in values)):
        raise UserError(f"{name} must be a list of integers, and not empty")
    return np.array(values)
