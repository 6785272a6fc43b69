"""Every way of saving the same rows gives the same rows."""

import bz2
import gzip
import json
import lzma

import datasets
import pyarrow as pa
import pytest
from datasets import Dataset

from nemo_rl.data.formats import base
from nemo_rl.errors import UserError
from tests.reading import read

# Text that readers like to turn into dates, numbers and gaps.
ROWS = [
    {"input": "2020-01-01", "output": "007"},
    {"input": 'a, "b"\nc é\u2028', "output": "NA"},
    {"input": "null", "output": "1.50"},
]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CSV = 'input,output\n2020-01-01,007\n"a, ""b""\nc é\u2028",NA\nnull,1.50\n'


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", JSONL),
        ("a [1].JSONL", "\ufeff" + JSONL.replace("\n", "\r\n\r\n").rstrip()),
        ("a.json", JSONL),
        ("a.json", json.dumps(ROWS, indent=2)),
        ("a.json", "\ufeff\r\n" + json.dumps(ROWS, indent=2).replace("\n", "\r\n\r\n")),
        ("a.jsonl", JSONL.replace("input", "Input").replace("output", "OUTPUT ")),
        ("a.jsonl", json.dumps(ROWS, indent=2)),
        ("a.jsonl", "\n".join(json.dumps(row, indent=2) for row in ROWS)),
        ("a.csv", CSV),
        ("a.csv", CSV.replace("output\n", "output,\n")),
        ("a.csv", CSV.replace("\n", "\r\n")),
        ("a.csv", CSV.replace("input,output", "Input, OUTPUT")),
        ("a.csv", CSV.replace("\nnull", "\n\ufeffinput,output\nnull")),
        ("a.csv", "\ufeff" + CSV.replace("output\n", " output\r\n") + ",\n\n"),
    ],
)
def test_text_stays_text_in_every_format(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert read(tmp_path / name) == ROWS


def test_parquet_files_and_data_set_folders_are_read(tmp_path):
    Dataset.from_list(ROWS).to_parquet(tmp_path / "test.parquet")
    assert read(tmp_path / "test.parquet") == ROWS
    assert read(tmp_path, split="test") == ROWS


@pytest.mark.parametrize(
    ("split", "rows"), [("train", slice(None)), ("train[70:]", slice(70, None))]
)
def test_a_set_that_datasets_prepares_is_read_whole_or_in_part(tmp_path, monkeypatch, split, rows):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    (tmp_path / "set").mkdir()
    card = "---\nconfigs: [{config_name: default, data_files: train.arrow}]\n---\n"
    (tmp_path / "set/README.md").write_text(card)
    table = pa.Table.from_pylist(ROWS * 50)
    with pa.ipc.new_stream(tmp_path / "set/train.arrow", table.schema) as stream:
        stream.write_table(table, 100)
    assert read(tmp_path / "set", split=split) == (ROWS * 50)[rows]


def test_a_column_of_the_exact_name_comes_before_one_in_another_case(tmp_path):
    (tmp_path / "a.csv").write_text("Input,input,output\na,b,1\n")
    assert read(tmp_path / "a.csv") == [{"input": "b", "output": "1"}]


@pytest.mark.parametrize("limit", range(64, 72))
def test_a_json_list_is_the_same_wherever_its_reads_end(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(base, "MAX_ROW_BYTES", limit)
    text = json.dumps(ROWS * 20, indent=1).replace("},", "}" + " " * 99 + ",", 3)
    (tmp_path / "a.json").write_text(text)
    assert read(tmp_path / "a.json") == ROWS * 20
    (tmp_path / "a.json").write_text("'NA'".join(text.rsplit('"NA"', 1)))
    with pytest.raises(UserError, match=r"row 59 \(line 236\) is not valid JSON"):
        read(tmp_path / "a.json")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", b"input,output\na,1\nb,2,3\n", "line 3"),
        ("a.csv", b"input,output,output\na,1,2\n", "more than one column named output"),
        ("a.csv", b'input,output\n\n"a,1\nb,2\n"c",3\n', "line 3: .* is a quote left open"),
        ("a.csv", b'\n"input";"output"\n"a";1,5\n', "line 3: the answer '1,5' may have a decimal"),
        ("a.csv", b"Input,INPUT,output\na,b,1\n", "more than one column named input"),
        ("a.csv", b'messages,output\n"[{}]",1\n', "messages must be a list, not text"),
        ("a.jsonl", b"```json\n", "line 1 is not valid JSON: Expecting value near '```json'"),
        ("a.jsonl", b"[" * 99_999, "line 1 is not valid JSON"),
        ("a.json", b"[" * 99_999, "row 1 is not valid JSON"),
        ("a.jsonl", b"9" * 9999, "line 1 is not valid JSON"),
        ("a.json", b'[{"input": 1, "output": 1}', "line 1 is not valid JSON: Expecting , or ]"),
        ("a.json", b'[{"input": 1, "output": 1},', "row 2 .* is not valid JSON"),
        ("a.json", b"[]\n[]", "Text follows the list"),
        ("a.parquet", b"text", "cannot read"),
        ("a.xlsx", b"text", "cannot read .* as an Excel workbook"),
        ("a.xls", b"text", "must end in"),
        ("a.jsonl", b'{"input": 1, "output": 1} 2', "line 1 is not valid JSON: Extra data"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode(), mtime=0)[:-9], "cannot read .* ended before"),
        ("a.jsonl.zst", pa.compress(JSONL.encode(), "zstd", True)[:-9], "cannot read .*Truncated"),
        ("a.csv", b"input,output,note\na,1,\nb, c,2,\n", "line 3 has 4 cells"),
        ("a.csv", b"input,output\na,1\nTotal,1\n", "line 3 looks like a row of totals"),
    ],
    ids=lambda value: repr(value[:30]),
)
def test_an_unreadable_file_is_refused_with_the_cause(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=cause):
        read(tmp_path / name)


@pytest.mark.parametrize(("name", "text"), [("train.jsonl", JSONL), ("train.csv", CSV)])
def test_text_stays_text_in_a_folder(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    (tmp_path / name.replace("train", "test")).write_bytes(text.encode())
    assert read(tmp_path) == ROWS
    assert read(tmp_path, split="train[:2]") == ROWS[:2]
    assert read(tmp_path, split="test[-34%:] + train") == ROWS[2:] + ROWS
    assert read(tmp_path, split="all") == ROWS * 2
    with pytest.raises(UserError, match='Unknown split "dev"'):
        read(tmp_path, split="train+dev")


@pytest.mark.parametrize(
    ("name", "pack"),
    [
        ("train.jsonl.gz", gzip.compress),
        ("train.JSONL.GZ", gzip.compress),
        ("train.json.bz2", bz2.compress),
        ("train.csv.xz", lzma.compress),
        ("train.csv.zst", lambda content: pa.compress(content, "zstd", True)),
    ],
)
def test_a_compressed_file_is_read_alone_or_in_a_folder(tmp_path, name, pack):
    (tmp_path / name).write_bytes(pack((CSV if "csv" in name else JSONL).encode()))
    assert read(tmp_path / name) == read(tmp_path) == ROWS


@pytest.mark.parametrize(
    ("name", "start", "filler"),
    [("a.jsonl", b"", b"a"), ("a.json", b'["', b"a"), ("a.csv", b"input,output\n", b'"a\n",')],
)
def test_a_compressed_file_is_unpacked_no_further_than_the_row_limit(
    tmp_path, monkeypatch, name, start, filler
):
    """The file's end is cut off, so reading that far would give another error."""
    monkeypatch.setattr(base, "MAX_ROW_BYTES", 10_000)
    (tmp_path / f"{name}.gz").write_bytes(gzip.compress(start + filler * 2_000_000)[:-9])
    with pytest.raises(UserError, match="is larger than the"):
        read(tmp_path / f"{name}.gz")


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_columns_are_read_up_to_the_limit(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(base, "MAX_COLUMNS", 20)
    row = {f"c{number}": "x" for number in range(18)} | ROWS[0]
    save = getattr(Dataset, f"to_{suffix.removesuffix('l')}")
    save(Dataset.from_list([row]), tmp_path / f"a.{suffix}")
    assert read(tmp_path / f"a.{suffix}") == ROWS[:1]
    save(Dataset.from_list([row | {"more": "x"}]), tmp_path / f"a.{suffix}")
    with pytest.raises(UserError, match="has 21 columns, and the limit is 20"):
        read(tmp_path / f"a.{suffix}")


@pytest.mark.parametrize(
    ("text", "row"),
    [
        ("input,output\na,    return 1\n", {"input": "a", "output": "    return 1"}),
        ('input,output,"a, b"\na,  1,c\n', {"input": "a", "output": "  1"}),
        ('input, output\na, "1, 2"\n', {"input": "a", "output": "1, 2"}),
    ],
)
def test_spaces_after_a_comma_are_text_unless_the_header_has_them(tmp_path, text, row):
    (tmp_path / "a.csv").write_text(text)
    assert read(tmp_path / "a.csv") == [row]
