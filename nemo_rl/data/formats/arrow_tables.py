"""This module reads Parquet and Arrow tables, and undoes what storing rows in a table changes.

In a table, a nested object has a null for each field that only other rows have. So the null fields
of such objects are dropped here, including any that the row really had. In the columns that the
source reads, bytes other than images are also decoded as text, and a float32 is read as it prints:
0.1, and not 0.10000000149011612.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, count
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Dataset, Features, Image
from pyarrow import ipc, parquet

from nemo_rl.data.formats.base import Rows, check_width
from nemo_rl.data.formats.headers import ExpectedColumns, folded
from nemo_rl.errors import UserError

_ROWS_AT_ONCE = 64  # This many rows are converted to Python objects together.
_IMAGE_FIELDS = {"image", "images", "image_url", "bytes"}
_CONTROL_BYTES = re.compile(rb"[\0-\x08\x0e-\x1a]")
_BINARY_TYPES = (pa.binary(), pa.large_binary(), pa.binary_view())

Restore = Callable[[Any], Any]
"""A `Restore` turns a non-null value from a table back into its original form."""


def parquet_rows(file: Path, expected: ExpectedColumns) -> Rows:
    """Yield the rows of a Parquet file, holding only a few in memory."""
    # By default pyarrow would read a row group whole, and one group may be the whole file.
    with _reading(file), parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False) as table:
        check_width(len(table.schema_arrow), str(file))
        batches = table.iter_batches(_ROWS_AT_ONCE, use_threads=False)
        yield from _table_rows(batches, table.schema_arrow, str(file), expected)


def arrow_rows(file: Path, expected: ExpectedColumns) -> Rows:
    """Read Arrow's stream format, which `datasets` writes, or its file format, called Feather."""
    with _reading(file), pa.OSFile(str(file)) as stream:
        is_feather = stream.read(6) == b"ARROW1"
        stream.seek(0)
        if is_feather:
            table = ipc.open_file(stream)
            batches = map(table.get_batch, range(table.num_record_batches))
        else:
            table = batches = ipc.open_stream(stream)
        check_width(len(table.schema), str(file))
        yield from _table_rows(batches, table.schema, str(file), expected)


def data_set_rows(table: Dataset, name: str, expected: ExpectedColumns) -> Rows:
    """Yield the rows of a data set that the `datasets` library has prepared.

    The library maps its cache files into memory, so every page that is read through it counts as
    this process's memory. To avoid that, a whole split is streamed from the files. A slice, such as
    `train[:10%]`, is still read through the library.
    """
    files = [cached["filename"] for cached in table.cache_files]
    is_whole_split = files and str(table.split) in table.info.splits
    streams = (ipc.open_stream(pa.OSFile(file)) for file in files)
    batches = chain.from_iterable(streams) if is_whole_split else table.data.to_batches()
    return _table_rows(batches, table.features.arrow_schema, name, expected)


@contextmanager
def _reading(file: Path) -> Iterator[None]:
    """Turn pyarrow's errors into a UserError that names the file."""
    try:
        yield
    except (OSError, ValueError, TypeError, NotImplementedError) as error:
        raise UserError(f"cannot read {file}: {str(error).strip()}") from error


def _table_rows(batches: Iterable[Any], schema: Any, name: str, expected: ExpectedColumns) -> Rows:
    if len(set(schema.names)) < len(schema):
        raise UserError(f"{name} has more than one column of the same name: {schema.names[:20]}")
    # `datasets` 5.2 has no `Features` type for Arrow's maps, and they need no decoding by it.
    described = [field for field in schema if "map<" not in str(field.type)]
    features = Features.from_arrow_schema(pa.schema(described, schema.metadata))
    _leave_images_encoded(features)
    keys = [_field_path(folded(key)) for key in expected.keys]
    restores = {}
    for field in schema:
        if restore := _restorer_for(field.type, _field_path(folded(field.name)), keys):
            restores[field.name] = restore
    numbers = count(1)
    for batch in batches:
        for start in range(0, len(batch), _ROWS_AT_ONCE):
            columns = batch.slice(start, _ROWS_AT_ONCE).to_pydict()
            columns |= features.decode_batch({column: columns[column] for column in features})
            for cells in zip(*columns.values(), strict=True):
                where = f"{name}, row {next(numbers)}"
                row = dict(zip(columns, cells, strict=True))
                for column, restore in restores.items():
                    try:
                        row[column] = None if row[column] is None else restore(row[column])
                    except UnicodeError as error:
                        raise UserError(f"{where}: {column} {error}") from error
                yield where, row


def _field_path(key: str) -> tuple[str, ...]:
    """Return the field names that a dotted key steps through, without its list indices."""
    return tuple(part for part in key.split(".") if not part.isdigit())


def _restorer_for(
    arrow_type: Any, path: tuple[str, ...], keys: list[tuple[str, ...]]
) -> Restore | None:
    """Return a function that restores values of `arrow_type`, or None if they need no change.

    `path` holds the field names that lead to the values, and `keys` are the paths of the expected
    columns. Deciding from the type, and not from each value, avoids a walk over long lists of token
    ids, and keeps the nulls in a column of JSON.
    """
    if pa.types.is_struct(arrow_type):
        if {field.name for field in arrow_type} == {"bytes", "path"}:
            return None  # This is how `datasets` stores an image.
        inner = {
            field.name: _restorer_for(field.type, (*path, folded(field.name)), keys)
            for field in arrow_type
        }
        return _struct_restorer({name: restore for name, restore in inner.items() if restore})
    if pa.types.is_map(arrow_type):
        restore_item = _restorer_for(arrow_type.item_type, path, keys) or (lambda value: value)
        return lambda pairs: {
            key: None if value is None else restore_item(value) for key, value in pairs
        }
    if pa.types.is_dictionary(arrow_type):
        return _restorer_for(arrow_type.value_type, path, keys)
    if pa.types.is_nested(arrow_type) and hasattr(arrow_type, "value_type"):
        restore_element = _restorer_for(arrow_type.value_type, path, keys)
        if restore_element is None:
            return None
        return lambda values: [
            None if value is None else restore_element(value) for value in values
        ]
    if _IMAGE_FIELDS.intersection(path) or not any(path[: len(key)] == key for key in keys):
        return None
    if arrow_type in _BINARY_TYPES or pa.types.is_fixed_size_binary(arrow_type):
        return _as_text
    if pa.types.is_float32(arrow_type):
        # A plain conversion to float64 would turn 0.1 into 0.10000000149011612.
        return lambda value: float(str(np.float32(value)))
    return None


def _struct_restorer(restores: dict[str, Restore]) -> Restore:
    """Return a function that drops a struct's null fields, and applies `restores` to the rest."""

    def restore(fields: dict[str, Any]) -> dict[str, Any]:
        if None in fields.values():
            fields = {name: value for name, value in fields.items() if value is not None}
        for name, inner in restores.items():
            if name in fields:
                fields[name] = inner(fields[name])
        return fields

    return restore


def _as_text(value: bytes) -> str:
    text = value.decode(errors="ignore")
    if len(text.encode()) < len(value) or _CONTROL_BYTES.search(value):
        raise UnicodeError(
            f"holds bytes that are not UTF-8 text, starting {value[:30]!r}; save the column as "
            "text, or, if it holds images, name it images"
        )
    return text


def _leave_images_encoded(feature: Any) -> None:
    """Stop `datasets` from decoding images, since it would first fetch one whose path is a URL."""
    if isinstance(feature, Image):
        feature.decode = False
    elif isinstance(feature, dict):
        for inner in feature.values():
            _leave_images_encoded(inner)
    elif hasattr(feature, "feature"):
        _leave_images_encoded(feature.feature)
