"""Documents joined end to end, and cut into samples of one length."""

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
    """Up to `count`, or all. The last of those that documents make may be shorter."""
    documents: list[Example] = []
    others: list[Example] = []
    tokens = 0
    for row in rows:
        (documents if row.is_document else others).append(row)
        tokens += len(row.tokens) if row.is_document else 0
        if count and len(others) + tokens // length >= count:
            break
    text = _join(documents)
    samples = (_sample(text, start, length) for start in range(0, tokens, length))
    return (others + [it for it in samples if it.loss_mask.any()])[:count]


@dataclass
class PackedTextSampler(RowSampler[Example]):
    """A step is `per_step` samples: `length` tokens of documents, or one row of another kind.

    The `carried` tokens are the end of the documents before `drawn`, which a resumed run reads
    again.
    """

    length: int = field(kw_only=True)
    _left_over: dict[Position, Example] = field(default_factory=dict, init=False)

    @cached_property
    def fingerprint(self) -> str:
        return f"{super().fingerprint} joined"

    def steps_left(self, epochs: int) -> int:
        """A guess from the lengths of the next step's rows, but if it is not 0 there is a step."""
        if self.epoch >= epochs or (end := self._next_step().result().end).epoch >= epochs:
            return 0
        start = self.position if self.epoch == end.epoch else Position(end.epoch)
        in_hand = end.carried / self.length
        read = self.per_step + in_hand - start.carried / self.length
        per_row = read / (end.drawn - start.drawn) if end.drawn > start.drawn else 1
        in_its_epoch = (in_hand + (len(self.rows) - end.drawn) * per_row) / self.per_step
        in_each_later = math.floor(len(self.rows) * per_row / self.per_step)
        return 1 + math.floor(in_its_epoch) + (epochs - end.epoch - 1) * in_each_later

    def _step_after(self, start: Position) -> Step[Example]:
        order, drawn = self._order(start.epoch), start.drawn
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
                return self._step_after(Position(start.epoch + 1))
            others += [it for it in rows if not it.is_document]
            documents += [it for it in rows if it.is_document]
            tokens += sum(len(it.tokens) for it in rows if it.is_document)
            drawn += used

        text, needed = _join(documents), (self.per_step - len(others)) * self.length
        end = Position(start.epoch, drawn, tokens - needed)
        self._left_over = {end: _from(text, needed)}
        samples = [_sample(text, it, self.length) for it in range(0, needed, self.length)]
        return Step(others + samples, end)

    def _last_tokens(self, places: np.ndarray, count: int) -> Example:
        documents: list[Example] = []
        backwards = places[::-1]
        while len(backwards) and sum(len(it.tokens) for it in documents) < count:
            rows, used = self.rows.take(backwards, _ROWS_AT_ONCE)
            documents += [it for it in rows if it.is_document]
            backwards = backwards[used:]
        text = _join(documents[::-1])
        return _from(text, max(len(text.tokens) - count, 0))


def _join(documents: Sequence[Example]) -> Example:
    if len(documents) <= 1:
        return documents[0] if documents else _NOTHING
    return Example(
        np.concatenate([it.tokens for it in documents]),
        np.concatenate([it.loss_mask for it in documents]),
    )


def _from(text: Example, start: int) -> Example:
    return Example(text.tokens[start:], text.loss_mask[start:])


def _sample(text: Example, start: int, length: int) -> Example:
    loss_mask = text.loss_mask[start : start + length].copy()
    loss_mask[0] = False  # Nothing predicts it.
    return Example(text.tokens[start : start + length], loss_mask)
