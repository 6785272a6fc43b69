"""Text packing joins documents end to end, and cuts them into samples of one length.

A document is a row of plain text, as opposed to a conversation or a row of token ids.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from nemo_rl.data.sft import Example
from nemo_rl.data.sources.sampler import Position, RowSampler, Step
from nemo_rl.errors import UserError

_ROWS_AT_ONCE = 64
_NOTHING = Example(np.zeros(0, np.int32), np.zeros(0, bool))


def first_samples(rows: Iterable[Example], length: int, count: int | None) -> list[Example]:
    """Return the first `count` samples that `rows` give, or all of them if `count` is None.

    Documents are packed into samples of `length` tokens, of which the last may be shorter. A packed
    sample with no token to learn is dropped. A row that is not a document is one sample, and those
    samples come before the packed ones.
    """
    documents: list[Example] = []
    others: list[Example] = []
    tokens = 0
    for row in rows:
        if row.is_document:
            documents.append(row)
            tokens += len(row.tokens)
        else:
            others.append(row)
        if count and len(others) + tokens // length >= count:
            break
    text = _join(documents)
    samples = (_cut_sample(text, start, length) for start in range(0, tokens, length))
    return (others + [sample for sample in samples if sample.loss_mask.any()])[:count]


@dataclass
class PackedTextSampler(RowSampler[Example]):
    """This sampler draws `per_step` samples a step, and packs documents into them.

    A sample is either `length` tokens cut from the joined documents, or one row that is not a
    document. `carried` counts the tokens at the end of the documents drawn so far that no sample
    has used yet. A resumed run tokenizes those documents again to recover the tokens.
    """

    length: int = field(kw_only=True)
    _left_over: dict[Position, Example] = field(default_factory=dict, init=False)

    @cached_property
    def fingerprint(self) -> str:
        return f"{super().fingerprint} joined"

    def steps_left(self, epochs: int) -> int:
        """Estimate the remaining steps from the lengths of the next step's rows.

        If the result is not 0, there is at least one more step.
        """
        end = self._next_end(epochs)
        if end is None:
            return 0
        start = self.position if self.epoch == end.epoch else Position(end.epoch)
        carried_samples = end.carried / self.length
        samples_read = self.per_step + carried_samples - start.carried / self.length
        rows_read = end.drawn - start.drawn
        samples_per_row = samples_read / rows_read if rows_read > 0 else 1
        samples_left = carried_samples + (len(self.rows) - end.drawn) * samples_per_row
        steps_this_epoch = samples_left / self.per_step
        steps_per_epoch = math.floor(len(self.rows) * samples_per_row / self.per_step)
        return 1 + math.floor(steps_this_epoch) + (epochs - end.epoch - 1) * steps_per_epoch

    def _load_step(self, start: Position) -> Step[Example]:
        order = self._order(start.epoch)
        drawn = start.drawn
        documents = [self._left_over.get(start) or self._last_tokens(order[:drawn], start.carried)]
        others: list[Example] = []
        tokens = len(documents[0].tokens)
        while (room := self.per_step - len(others) - tokens // self.length) > 0:
            rows, used = self.rows.take(order[drawn:], min(room, _ROWS_AT_ONCE))
            if not rows and not start.drawn:
                raise UserError(
                    f"policy.train_global_batch_size={self.per_step} is more than the "
                    f"{self.per_step - room} samples of {self.length} tokens that the training "
                    "rows make once their text is packed; lower it, or set data.pack_text=false"
                )
            if not rows:
                return self._load_step(Position(start.epoch + 1))
            others += [row for row in rows if not row.is_document]
            documents += [row for row in rows if row.is_document]
            tokens += sum(len(row.tokens) for row in rows if row.is_document)
            drawn += used

        text = _join(documents)
        needed = (self.per_step - len(others)) * self.length
        end = Position(start.epoch, drawn, tokens - needed)
        self._left_over = {end: _tokens_from(text, needed)}
        samples = [
            _cut_sample(text, offset, self.length) for offset in range(0, needed, self.length)
        ]
        return Step(others + samples, end)

    def _last_tokens(self, indices: np.ndarray, count: int) -> Example:
        """Return the last `count` tokens of the documents at `indices`, reading from the end."""
        documents: list[Example] = []
        backwards = indices[::-1]
        while len(backwards) and sum(len(row.tokens) for row in documents) < count:
            rows, used = self.rows.take(backwards, _ROWS_AT_ONCE)
            documents += [row for row in rows if row.is_document]
            backwards = backwards[used:]
        text = _join(documents[::-1])
        return _tokens_from(text, max(len(text.tokens) - count, 0))


def _join(documents: Sequence[Example]) -> Example:
    if len(documents) <= 1:
        return documents[0] if documents else _NOTHING
    return Example(
        np.concatenate([document.tokens for document in documents]),
        np.concatenate([document.loss_mask for document in documents]),
    )


def _tokens_from(text: Example, start: int) -> Example:
    return Example(text.tokens[start:], text.loss_mask[start:])


def _cut_sample(text: Example, start: int, length: int) -> Example:
    loss_mask = text.loss_mask[start : start + length].copy()
    loss_mask[0] = False  # No earlier token predicts the first.
    return Example(text.tokens[start : start + length], loss_mask)
