"""Parquet gives every call the arguments of all calls, as nulls, and none may reach the text."""

import json

import pyarrow as pa
import pytest
from pyarrow import parquet

from tests.rendering import ESCAPING, THINKING, assistant, call, sft_texts, user


def row(name, arguments):
    properties = {argument: {"type": "string"} for argument in arguments}
    schema = {"name": name, "parameters": {"properties": properties}}
    reply = assistant(None, tool_calls=[call(arguments, name)])
    return {"messages": [user("Go."), reply], "tools": [{"type": "function", "function": schema}]}


@pytest.mark.parametrize("template", [THINKING, "{{ tools | tojson }}" + ESCAPING], ids=range(2))
def test_calls_and_tools_are_written_as_from_json_lines(template, tmp_path):
    rows = [row("weather", {"city": "Oslo"}), row("sleep", {"secs": 3}), row("stop", {})]
    parquet.write_table(pa.Table.from_pylist(rows), tmp_path / "rows.parquet")
    texts = sft_texts(tmp_path / "rows.parquet", template)
    assert texts == sft_texts(rows, template)
    assert json.dumps(rows[0]["tools"]) in texts[0] and "secs" not in texts[0]


def test_known_columns_are_read_in_any_letter_case():
    row = {"System": "S", "Instruction": "Q", "Output": "A"}
    assert sft_texts([row]) == ["system:S</s>user:Q</s>«assistant:A</s>»"]
