"""A hash of a source's rows, by which a checkpoint recognises the data that it was trained on."""

import hashlib
import json
from datetime import date, time
from decimal import Decimal
from typing import Any


class RowsDigest:
    """Hashes rows as they were read, so it depends on no file name, format or column order."""

    def __init__(self) -> None:
        self._hash = hashlib.sha256()
        self._encode = json.JSONEncoder(sort_keys=True, default=_as_text).encode

    def add(self, row: Any) -> None:
        self._hash.update(self._encode(row).encode())

    def hexdigest(self) -> str:
        return self._hash.hexdigest()


def _as_text(value: Any) -> str:
    """Stand in for a table's cell that JSON cannot hold. A decoded object counts by its type."""
    if isinstance(value, bytes):
        return hashlib.sha256(value).hexdigest()
    return str(value) if isinstance(value, date | time | Decimal) else type(value).__name__
