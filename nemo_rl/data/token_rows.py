"""A row may come already tokenized, with columns that say which of its ids carry loss."""

import struct
from typing import Any

import numpy as np

from nemo_rl.errors import UserError

_NO_LOSS = -100
_LOSS_MASKS = ("completion_mask", "assistant_masks", "assistant_mask", "loss_mask")
TOKEN_COLUMNS = (
    *("input_ids", "labels", "attention_mask", "position_ids", "seq_lengths"),
    *_LOSS_MASKS,
)
"""These are the columns that are read from a tokenized row."""


def read_token_row(row: dict[str, Any], where: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the tokens and their loss mask, each `[tokens]`.

    A token carries loss unless its label is -100, or a mask column such as `completion_mask` is 0
    for it. A row need not have labels or masks. Tokens whose `attention_mask` is 0 are removed,
    since the model attends to every token that it is given. A row is refused if its `seq_lengths`
    or `position_ids` show that it packs several samples.
    """
    tokens = _integers(row, "input_ids", where)
    loss_mask = tokens != _NO_LOSS
    if row.get("labels") is not None:
        labels = _integers(row, "labels", where)
        loss_mask = labels != _NO_LOSS
        if len(labels) != len(tokens) or np.count_nonzero((labels != tokens) & loss_mask):
            raise UserError(
                f"{where}: labels must equal input_ids place by place, unshifted, with {_NO_LOSS} "
                "where there is no loss"
            )
    for column in _LOSS_MASKS:
        if row.get(column) is not None:
            loss_mask &= _mask(row, column, where)
    kept: np.ndarray | slice = slice(None)
    if row.get("attention_mask") is not None:
        kept = _mask(row, "attention_mask", where)
    _refuse_packed(row, kept, where)
    return tokens[kept], loss_mask[kept]


def _refuse_packed(row: dict[str, Any], kept: np.ndarray | slice, where: str) -> None:
    """Refuse a row that is already packed, since its samples would attend to each other."""
    rule = "so the row packs several samples; give each a row of its own, and they are packed here"
    if row.get("seq_lengths") is not None and len(_integers(row, "seq_lengths", where)) > 1:
        raise UserError(f"{where}: seq_lengths has more than one entry, {rule}")
    if row.get("position_ids") is not None:
        positions = _integers(row, "position_ids", where)
        if len(positions) != len(row["input_ids"]) or (np.diff(positions[kept]) != 1).any():
            raise UserError(f"{where}: position_ids do not count the tokens one by one, {rule}")


def _mask(row: dict[str, Any], column: str, where: str) -> np.ndarray:
    values = row[column]
    length = len(row["input_ids"])
    is_list = isinstance(values, list)
    if not (is_list and len(values) == length == values.count(1) + values.count(0)):
        raise UserError(
            f"{where}: {column} must hold a 0 or a 1 for each of the {length} input_ids, not "
            f"{values!r:.80}"
        )
    return np.array(values, dtype=bool)


def _integers(row: dict[str, Any], column: str, where: str) -> np.ndarray:
    values = row[column]
    try:
        if isinstance(values, list) and values and type(values[0]) is int:
            # `struct` refuses floats and strings, which NumPy would convert to integers.
            return np.frombuffer(struct.pack(f"{len(values)}q", *values), np.int64)
    except struct.error:
        pass
    raise UserError(f"{where}: {column} must be a list of integers, and not empty")
