"""A folder or a glob loses no data file, and reads none twice."""

import gzip
import json

import datasets
import pyarrow as pa
import pytest
from pyarrow import parquet

from nemo_rl.config.data import SourceConfig
from nemo_rl.data.sources.rows import read_rows
from nemo_rl.errors import UserError
from tests.reading import read

CARD = """---
configs:
- {config_name: main, data_files: [{split: train, path: main/*}]}
- {config_name: other, data_files: [{split: test, path: other/*}]}
---
"""


def write(folder, names, prompt=None):
    """Give each file one row, whose prompt is the file's name."""
    for name in names.split():
        file, row = folder / name, {"input": prompt or name, "output": "007"}
        file.parent.mkdir(parents=True, exist_ok=True)
        if file.suffix == ".parquet":
            parquet.write_table(pa.Table.from_pylist([row]), file)
        elif file.suffix.lower() == ".csv":
            file.write_text(f"input,output\n{row['input']},007\n")
        else:
            file.write_text(json.dumps(row) + "\n")


def prompts(path, **source):
    return " ".join(row["input"] for row in read(path, **source))


@pytest.mark.parametrize(
    "names",
    [
        "a.jsonl b.JSONL c.jsonl",
        "a.csv a.jsonl b.parquet more/c.json more/d.CSV",
        "Train.csv train-1.jsonl z_train.parquet",
        "constraints.jsonl latest.jsonl",
    ],
)
def test_every_data_file_of_a_folder_is_read(tmp_path, names):
    write(tmp_path, f"{names} .hidden/x.jsonl README.md ~$a.xlsx run.py")
    assert prompts(tmp_path) == names


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("train-1.jsonl a_train.jsonl training.jsonl", "TEST.csv eval.jsonl"),
        ("train/a.jsonl train/b/test.jsonl", "test.jsonl"),
        ("data/train-00000-of-00001.parquet", "data/test-00000-of-00001.parquet"),
    ],
)
def test_splits_are_named_and_ordered_as_on_the_hub(tmp_path, train, test):
    write(tmp_path, f"{train} {test}")
    assert (prompts(tmp_path), prompts(tmp_path, split="test")) == (train, test)


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        ("a.jsonl b.jsonl c_train.jsonl", "a.jsonl has no split in its name, though c_train.jsonl"),
        ("train.jsonl more.xls", "more.xls has no split in its name"),
        ("train_test.jsonl", "more than one split: train and test"),
        ("train.jsonl data/train-00000-of-00001.parquet", "each laid out as the split train"),
        ("a.jsonl b.xls", "b.xls: a data file's name must end in"),
        ("a.jsonl b.zip", "b.zip: a data file's name must end in"),
        ("metadata.csv train/a.png test/b.png", "serves the image folders of test and train"),
        ("metadata.csv.gz train/a.png test/b.png", "serves the image folders of test and train"),
    ],
)
def test_a_file_that_cannot_be_placed_or_read_is_named(tmp_path, names, cause):
    write(tmp_path, names)
    with pytest.raises(UserError, match=cause):
        read(tmp_path)


@pytest.mark.parametrize("name", ["train.jsonl", "a.jsonl"])
def test_files_that_hold_no_rows_are_left_out_and_named(tmp_path, caplog, name):
    write(tmp_path, f"{name} part-0")
    (tmp_path / "stats.json").write_text('{"rows": 1}')
    (tmp_path / "prompt.txt").write_text("Solve {}")
    assert prompts(tmp_path) == name
    assert all(left in caplog.text for left in ("stats.json", "prompt.txt", "part-0"))


def test_a_copy_in_another_format_is_read_once_and_an_outdated_one_refused(tmp_path):
    write(tmp_path, "train.csv train.parquet", prompt="same")
    assert prompts(tmp_path) == "same"
    (tmp_path / "train.csv").write_text("input,output\nsame,007\nnew,1\n")
    with pytest.raises(UserError, match="share a name and some rows"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("*.jsonl", "a.jsonl b.JSONL c_train.jsonl"),
        ("**/?.jsonl", "a.jsonl b.JSONL d/e.jsonl"),
        ("[cd]*", "c_train.jsonl d/e.jsonl d/f.csv"),
        ("**", "a.jsonl b.JSONL c_train.jsonl d/e.jsonl d/f.csv"),
    ],
)
def test_a_glob_reads_each_match_once(tmp_path, pattern, names):
    write(tmp_path, "a.jsonl b.JSONL c_train.jsonl d/e.jsonl d/f.csv README.md")
    assert prompts(tmp_path / pattern) == names


def test_a_glob_with_no_match_is_refused(tmp_path):
    with pytest.raises(UserError, match="no data file matches"):
        read(tmp_path / "*.jsonl")


def test_a_subset_is_a_folder_or_what_the_card_says(tmp_path):
    write(tmp_path, "main/a.jsonl other/b.jsonl")
    assert prompts(tmp_path, subset="other") == "other/b.jsonl"
    (tmp_path / "README.md").write_text(CARD)
    assert prompts(tmp_path, subset="other", split="test") == "other/b.jsonl"
    write(tmp_path, "main/c.JSONL")
    with pytest.raises(UserError, match=r"c\.JSONL would be left out"):
        read(tmp_path, subset="main")


def test_splits_from_save_to_disk_are_read(tmp_path):
    sets = {name: {"input": [name], "output": ["1"]} for name in ("train", "hard")}
    saved = {name: datasets.Dataset.from_dict(columns) for name, columns in sets.items()}
    datasets.DatasetDict(saved).save_to_disk(tmp_path)
    assert prompts(tmp_path, split="hard+train") == "hard train"


@pytest.mark.parametrize("unrelated", ["a.csv", "a.jsonl", "a.parquet"])
def test_two_copies_are_read_once_beside_a_third_file_of_their_name(tmp_path, unrelated):
    write(tmp_path, "a.csv a.jsonl a.parquet", prompt="same")
    write(tmp_path, unrelated, prompt="other")
    assert sorted(prompts(tmp_path).split()) == ["other", "same"]


@pytest.mark.parametrize("name", ["a.png\n", "a.png ", " a.png"])
def test_white_space_around_a_file_name_does_not_lose_the_image(tmp_path, name):
    (tmp_path / "a.png").touch()
    (tmp_path / "metadata.jsonl").write_text(json.dumps({"file_name": name, "output": "7"}))
    ((_, row),) = read_rows(SourceConfig(data_path=str(tmp_path)))
    assert row["image"]["path"] == str(tmp_path / "a.png")


@pytest.mark.parametrize("has_card", [False, True])
def test_a_compressed_metadata_file_gives_images(tmp_path, has_card):
    write(tmp_path, "a.png b.png")
    (tmp_path / "metadata.jsonl.gz").write_bytes(gzip.compress(b'{"file_name": "a.png"}'))
    if has_card:
        card = "---\nconfigs: [{config_name: default, data_files: ['*.png', '*.gz']}]\n---\n"
        (tmp_path / "README.md").write_text(card)
    ((_, row),) = read_rows(SourceConfig(data_path=str(tmp_path)))
    assert row == {"image": {"bytes": None, "path": str(tmp_path / "a.png")}}


def test_text_files_give_lines_and_image_folders_keep_their_text(tmp_path):
    (tmp_path / "a.txt").write_bytes("un\r\n\r\n café\r\n".encode("utf-16"))
    source = SourceConfig(data_path=str(tmp_path))
    assert [row for _, row in read_rows(source)] == [{"text": t} for t in ("un", "", " café")]
    (tmp_path / "a.txt").rename(tmp_path / "a.png")
    (tmp_path / "metadata.csv").write_text("file_name,output\na.png,007\n")
    image = {"bytes": None, "path": str(tmp_path / "a.png")}
    assert [row for _, row in read_rows(source)] == [{"image": image, "output": "007"}]
    card = "---\nconfigs: [{config_name: default, data_files: [a.png, metadata.csv]}]\n---\n"
    (tmp_path / "README.md").write_text(card)
    assert [row for _, row in read_rows(source)] == [{"image": image, "output": "007"}]


def test_a_name_such_as_config_json_is_ignored_only_without_rows(tmp_path):
    write(tmp_path, "a.jsonl config.json state.json")
    (tmp_path / "dataset_infos.json").write_text('{"description": "sums"}')
    assert prompts(tmp_path) == "a.jsonl config.json state.json"


def test_skipped_folders_and_unread_splits_are_named(tmp_path, caplog):
    unread = "__old/b.jsonl dev_ops.jsonl unit_test_problems.jsonl"
    write(tmp_path, f"train.jsonl {unread} __MACOSX/._train.jsonl")
    assert prompts(tmp_path) == "train.jsonl"
    assert all(name in caplog.text for name in unread.split())
    assert "train.jsonl" not in " ".join(caplog.messages)
    caplog.clear()
    assert "__old/b.jsonl" in prompts(tmp_path / "**") and "Left out" not in caplog.text
