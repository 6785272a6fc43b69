"""These helpers read back an offline wandb run."""

import json
import struct

from wandb.proto.wandb_internal_pb2 import Record

QUIET_WANDB = (
    "logger.wandb={mode: offline, project: tests, "
    "settings: {x_disable_stats: true, x_disable_meta: true, x_disable_machine_info: true}}"
)
_BLOCK, _HEADER, _WHOLE, _LAST = 32_768, 7, 1, 4


def _records(data):
    """Yield the records of a LevelDB log, whose fragments have a checksum, a length and a kind."""
    at, fragments = _HEADER, b""
    while at + _HEADER <= len(data):
        if (left := -at % _BLOCK) and left < _HEADER:
            at += left
            continue
        _, length, kind = struct.unpack_from("<IHB", data, at)
        fragments += data[at + _HEADER : at + _HEADER + length]
        at += _HEADER + length
        if kind in (_WHOLE, _LAST):
            yield Record.FromString(fragments)
            fragments = b""


def read_history(log_folder):
    """Return each step's values, and each step's tables as lists of rows."""
    path = max(log_folder.glob("wandb/offline-run-*/*.wandb"))
    history, tables = {}, {}
    for record in _records(path.read_bytes()):
        values = {
            item.key or ".".join(item.nested_key): json.loads(item.value_json)
            for item in record.history.item
        }
        if values:
            history[values["_step"]] = values
    for step, values in history.items():
        for key, file in values.items():
            if key.endswith(".path"):
                table = json.loads((path.parent / "files" / file).read_text())
                rows = [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]
                tables.setdefault(step, {})[key.removesuffix(".path")] = rows
    return history, tables
