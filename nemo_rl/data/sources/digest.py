"""A checkpoint recognizes its training data by a hash of each source's rows."""

import hashlib
import json
from datetime import date, time
from decimal import Decimal
from typing import Any


class RowsDigest:
    """This hashes the values of rows as they were read, before they are checked.

    The file's name and the order of the columns do not matter. The format matters only if it
    changes a value, as when a CSV file gives "1" where a JSON file gives 1.
    """

    def __init__(self) -> None:
        self._hash = hashlib.sha256()
        self._encode = json.JSONEncoder(sort_keys=True, default=_as_text).encode

    def add(self, row: Any) -> None:
        self._hash.update(self._encode(row).encode())

    def hexdigest(self) -> str:
        return self._hash.hexdigest()


def _as_text(value: Any) -> str:
    """Return text to hash for a value that JSON cannot hold.

    Anything but bytes, a date, a time or a decimal is represented only by the name of its type.
    """
    if isinstance(value, bytes):
        return hashlib.sha256(value).hexdigest()
    return str(value) if isinstance(value, date | time | Decimal) else type(value).__name__
