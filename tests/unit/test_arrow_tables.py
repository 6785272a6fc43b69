"""A Parquet or Arrow table gives the rows that were put into it."""

import json

import datasets
import pyarrow as pa
import pytest
from pyarrow import parquet

from nemo_rl.config.data import SourceConfig
from nemo_rl.data.sources.rows import read_rows
from nemo_rl.errors import UserError


def rows_of(path, **source):
    return [row for _, row in read_rows(SourceConfig(data_path=str(path), **source))]


def through_parquet(folder, columns, **source):
    parquet.write_table(pa.table(columns), folder / "a.parquet")
    return rows_of(folder / "a.parquet", **source)


def calling(**arguments):
    call = {"role": "assistant", "tool_calls": [{"function": {"arguments": arguments}}]}
    schema = {"parameters": {"properties": {name: {"type": "string"} for name in arguments}}}
    messages = [{"role": "user", "content": "Hi"}, call]
    return {"messages": messages, "tools": [schema], "output": arguments}


@pytest.mark.parametrize("form", ["parquet", "feather", "saved", "prepared"])
def test_a_row_gets_no_fields_from_other_rows(tmp_path, monkeypatch, form):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    rows = [calling(city="Oslo"), calling(secs=0, gaps=[1, None]), calling()]
    table, folder = pa.Table.from_pylist(rows), tmp_path / "set"
    folder.mkdir()
    if form == "parquet":
        parquet.write_table(table, folder / "a.parquet")
    elif form == "saved":
        datasets.Dataset(table).save_to_disk(folder)
    else:
        new = pa.ipc.new_file if form == "feather" else pa.ipc.new_stream
        with new(folder / "a.arrow", table.schema) as stream:
            stream.write_table(table)
    if form == "prepared":
        card = "---\nconfigs: [{config_name: default, data_files: a.arrow}]\n---\n"
        (folder / "README.md").write_text(card)
    assert rows_of(folder) == rows


def test_nulls_that_json_states_stay(tmp_path):
    row = {"input": None, "output": {"limit": None}}
    (tmp_path / "a.jsonl").write_text(json.dumps(row))
    features = datasets.Features(input=datasets.Value("string"), output=datasets.Json())
    datasets.Dataset.from_list([row], features).to_parquet(tmp_path / "a.parquet")
    assert rows_of(tmp_path / "a.jsonl") == rows_of(tmp_path / "a.parquet") == [row]


def test_a_map_becomes_a_dict(tmp_path):
    answers = pa.array([[("x", 1)], [("y", None)]], pa.map_(pa.string(), pa.int64()))
    rows = through_parquet(tmp_path, {"output": answers})
    assert rows == [{"output": {"x": 1}}, {"output": {"y": None}}]


def test_bytes_become_text_except_in_images_and_columns_that_are_not_read(tmp_path):
    kept = {"images": [b"\xff\xd8"], "blob": b"\xff"}
    part = {"type": b"image", "image": b"GIF89a"}
    row = {"Input": [{"content": [part]}], "r": {"truth": "é".encode(), "blob": b"\xff"}} | kept
    columns = {name: [value] for name, value in row.items()}
    assert through_parquet(tmp_path, columns, output_key="r.truth") == [
        {"input": [{"content": [part | {"type": "image"}]}], "r": {"truth": "é", "blob": b"\xff"}}
        | kept
    ]


@pytest.mark.parametrize("value", [b"\xff\xd8", b"*\0\0\0"])
def test_bytes_that_are_no_text_are_refused(tmp_path, value):
    with pytest.raises(UserError, match="row 2: output holds bytes that are not UTF-8 text"):
        through_parquet(tmp_path, {"output": [b"42", value]})


def test_a_float32_answer_gains_no_digits(tmp_path):
    assert through_parquet(tmp_path, {"output": pa.array([0.1], pa.float32())}) == [{"output": 0.1}]
