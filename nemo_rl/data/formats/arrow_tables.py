"""The rows of Parquet and Arrow tables, as they were before they were put into a table.

A table gives every nested object the fields of all the others, with nulls for those that it did
not have, and some programs save text as bytes. Both are undone here.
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

_ROWS_AT_ONCE = 64  # Of a table, as Python objects.
_IMAGE_FIELDS = {"image", "images", "image_url", "bytes"}
_CONTROL_BYTES = re.compile(rb"[\0-\x08\x0e-\x1a]")
_BYTES = (pa.binary(), pa.large_binary(), pa.binary_view())

Restore = Callable[[Any], Any]
"""Takes a value that is not None, and returns it as it was before it was put into a table."""


def parquet_rows(file: Path, expected: ExpectedColumns) -> Rows:
    # By default it would read a row group whole, and one group may be the whole file.
    with _reading(file), parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False) as table:
        check_width(len(table.schema_arrow), str(file))
        batches = table.iter_batches(_ROWS_AT_ONCE, use_threads=False)
        yield from _table_rows(batches, table.schema_arrow, str(file), expected)


def arrow_rows(file: Path, expected: ExpectedColumns) -> Rows:
    """Read Arrow's stream format, which `datasets` writes, or its file format, called Feather."""
    with _reading(file), pa.OSFile(str(file)) as stream:
        is_feather = stream.read(6) == b"ARROW1"
        stream.seek(0)
        table = batches = ipc.open_file(stream) if is_feather else ipc.open_stream(stream)
        if is_feather:
            batches = map(table.get_batch, range(table.num_record_batches))
        check_width(len(table.schema), str(file))
        yield from _table_rows(batches, table.schema, str(file), expected)


def data_set_rows(table: Dataset, name: str, expected: ExpectedColumns) -> Rows:
    """Through its memory map, every page that was read would count as this process's memory."""
    files = [cached["filename"] for cached in table.cache_files]
    is_whole = files and str(table.split) in table.info.splits
    streams = (ipc.open_stream(pa.OSFile(file)) for file in files)
    batches = chain.from_iterable(streams) if is_whole else table.data.to_batches()
    return _table_rows(batches, table.features.arrow_schema, name, expected)


@contextmanager
def _reading(file: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, TypeError, NotImplementedError) as error:
        raise UserError(f"cannot read {file}: {str(error).strip()}") from error


def _table_rows(batches: Iterable[Any], schema: Any, name: str, expected: ExpectedColumns) -> Rows:
    if len(set(schema.names)) < len(schema):
        raise UserError(f"{name} has more than one column of the same name: {schema.names[:20]}")
    # `datasets` 5.2 has no feature for Arrow's maps, and they need none.
    described = [field for field in schema if "map<" not in str(field.type)]
    features = Features.from_arrow_schema(pa.schema(described, schema.metadata))
    _leave_images_encoded(features)
    keys = [_path(folded(key)) for key in expected.keys]
    restores = {
        field.name: restore
        for field in schema
        if (restore := _restorer(field.type, _path(folded(field.name)), keys))
    }
    numbers = count(1)
    for batch in batches:
        for start in range(0, len(batch), _ROWS_AT_ONCE):
            columns = batch.slice(start, _ROWS_AT_ONCE).to_pydict()
            columns |= features.decode_batch({column: columns[column] for column in features})
            for cells in zip(*columns.values(), strict=True):
                where, row = f"{name}, row {next(numbers)}", dict(zip(columns, cells, strict=True))
                for column, restore in restores.items():
                    try:
                        row[column] = None if row[column] is None else restore(row[column])
                    except UnicodeError as error:
                        raise UserError(f"{where}: {column} {error}") from error
                yield where, row


def _path(key: str) -> tuple[str, ...]:
    """Return the fields that a dotted key steps through, without the places in lists."""
    return tuple(part for part in key.split(".") if not part.isdigit())


def _restorer(kind: Any, path: tuple[str, ...], keys: list[tuple[str, ...]]) -> Restore | None:
    """Return what restores values of the Arrow type `kind`, or None if they need nothing.

    Going by the type spares long lists of token ids, and the nulls in a column of JSON.
    """
    if pa.types.is_struct(kind):
        if {field.name for field in kind} == {"bytes", "path"}:  # An image, as `datasets` has it.
            return None
        inner = {f.name: _restorer(f.type, (*path, folded(f.name)), keys) for f in kind}
        return _struct_restorer({name: restore for name, restore in inner.items() if restore})
    if pa.types.is_map(kind):
        item = _restorer(kind.item_type, path, keys) or (lambda value: value)
        return lambda pairs: {key: None if value is None else item(value) for key, value in pairs}
    if pa.types.is_dictionary(kind):
        return _restorer(kind.value_type, path, keys)
    if pa.types.is_nested(kind) and hasattr(kind, "value_type"):
        if not (each := _restorer(kind.value_type, path, keys)):
            return None
        return lambda values: [None if value is None else each(value) for value in values]
    if _IMAGE_FIELDS.intersection(path) or not any(path[: len(key)] == key for key in keys):
        return None
    if kind in _BYTES or pa.types.is_fixed_size_binary(kind):
        return _as_text
    if pa.types.is_float32(kind):  # Widened as it is, 0.1 would become 0.10000000149011612.
        return lambda value: float(str(np.float32(value)))
    return None


def _struct_restorer(restores: dict[str, Restore]) -> Restore:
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
    """`datasets` would decode each one, and fetch it first if its path is a URL."""
    if isinstance(feature, Image):
        feature.decode = False
    elif isinstance(feature, dict):
        for inner in feature.values():
            _leave_images_encoded(inner)
    elif hasattr(feature, "feature"):
        _leave_images_encoded(feature.feature)
