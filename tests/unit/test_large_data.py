"""A large source is neither tokenized at the start nor held in memory."""

import csv
import json
import resource
import tracemalloc

import pyarrow as pa
import pytest
from pyarrow import parquet

from fixtures import tiny
from fixtures.configs import SFT_EXAMPLE
from nemo_rl.config.data import DataConfig
from nemo_rl.config.load import load_config
from nemo_rl.config.policy import TokenizerConfig
from nemo_rl.data.chat.tokenizer import ChatTokenizer
from nemo_rl.data.formats import base
from nemo_rl.data.prompts import PromptLimits, load_prompts
from nemo_rl.data.sft import load_examples
from nemo_rl.data.sources import source
from nemo_rl.data.sources.sampler import RowSampler
from nemo_rl.data.text_packing import first_samples
from nemo_rl.errors import UserError

FORMATS = ["jsonl", "json", "csv", "parquet"]
PICKY = "{{ raise_exception('no') if 'broken' in messages[0].content }}" + tiny.TEMPLATE
OVERLONG = "x" * 30


def write(path, inputs):
    rows = [{"input": text, "output": "1"} for text in inputs]
    if path.suffix == ".parquet":
        parquet.write_table(pa.Table.from_pylist(rows), path)
    elif path.suffix == ".json":
        path.write_text(json.dumps(rows))
    elif path.suffix == ".csv":
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    else:
        tiny.write_rows(path, rows)
    return path


@pytest.fixture(scope="module")
def chat(model_folder):
    return ChatTokenizer(model_folder, TokenizerConfig(chat_template=PICKY))


@pytest.fixture
def load(chat, tmp_path):
    def prompts(inputs, max_length=20, name="rows.jsonl", **keys):
        path = inputs if hasattr(inputs, "suffix") else write(tmp_path / name, inputs)
        config = DataConfig(train={"data_path": str(path), **keys})
        return load_prompts(config, chat, PromptLimits(max_length, tiny.VOCAB))

    return prompts


@pytest.fixture
def large(monkeypatch):
    """Any source counts as large, and 4 of its rows are tried at the start."""
    monkeypatch.setattr(source, "_SMALL_ROWS", 0)
    monkeypatch.setattr(source, "_SAMPLE_ROWS", 4)


def run(sampler, epochs):
    steps = []
    while sampler.steps_left(epochs):
        steps.append([prompt.text for prompt in sampler.draw()])
    return steps


@pytest.mark.parametrize("form", FORMATS)
def test_few_rows_are_tokenized_and_none_is_held(load, chat, tmp_path, monkeypatch, form):
    path = write(tmp_path / f"rows.{form}", (f"{n:08000}" for n in range(2000)))
    monkeypatch.setattr(base, "MAX_ROW_BYTES", 10_000)  # A JSON list is read this far ahead.
    monkeypatch.setattr(source, "_SAMPLE_ROWS", 10)
    counts, encode = [], chat.encode
    monkeypatch.setattr(
        chat, "encode", lambda texts, *rest: counts.append(len(texts)) or encode(texts, *rest)
    )
    tracemalloc.start()
    try:
        train, held_out = load(path, 9000, split_validation_size=0.1)
        sampler = RowSampler(train, 4, seed=0)
        assert len(sampler.draw()) == len(held_out[:4]) == 4 and sampler.steps_left(1) == 449
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (len(train), len(held_out)) == (1800, 200)
    assert sum(counts) < 30 and peak < 2000 * 8000 / 3


@pytest.mark.parametrize(
    ("form", "place"),
    [("jsonl", "line 200"), ("json", "row 200"), ("csv", "line 201"), ("parquet", "row 200")],
)
def test_the_last_row_is_checked_at_the_start(load, large, form, place):
    with pytest.raises(UserError, match=f"rows.{form}, {place}: input is empty"):
        load(["a"] * 199 + [""], name=f"rows.{form}")


@pytest.mark.parametrize("form", FORMATS)
def test_a_row_beyond_the_limit_is_named(load, form):
    with pytest.raises(UserError, match=r"(row 2|line [23]) is larger than the 10 MB"):
        load(["a", "a" * 10_000_001], name=f"rows.{form}")


def test_a_json_row_that_runs_far_past_the_limit_is_not_called_broken(load, monkeypatch):
    monkeypatch.setattr(base, "MAX_ROW_BYTES", 100)
    with pytest.raises(UserError, match="row 2 is larger than"):
        load(["a", "a" * 1000], name="rows.json")


def test_a_fault_of_all_rows_is_found_at_the_start(load, large):
    with pytest.raises(UserError, match=r"line \d+: the chat template failed"):
        load(["broken"] * 50)
    with pytest.raises(UserError, match=r"all 4 prompts of a sample of .* longer than 20 tokens"):
        load([OVERLONG] * 50)


def test_a_small_source_has_every_row_tokenized_at_the_start(load):
    with pytest.raises(UserError, match="line 1501: the chat template failed"):
        load(["a"] * 1500 + ["broken"])


def test_rows_found_unusable_later_are_dropped_named_and_counted_once(load, large, caplog):
    good = [str(number) for number in range(36)]
    train, _ = load([*good[:2], "broken", *good[2:], *[OVERLONG] * 4])
    steps = run(RowSampler(train, 3, seed=1), epochs=2)
    assert len(steps) == 24 and {len(step) for step in steps} == {3}
    for epoch in (steps[:12], steps[12:]):
        assert sorted(text for step in epoch for text in step) == sorted(good)
    assert caplog.text.count("rows.jsonl, line 3: the chat template failed") == 1
    counts = [line.split("dropped ")[1].split()[0] for line in caplog.messages if "longer" in line]
    assert counts[-1] == "4"


@pytest.mark.parametrize(
    "seed", [None, 0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2))]
)
def test_resuming_at_any_step_draws_the_same_prompts_and_ends_at_the_same_step(load, large, seed):
    """With no seed, an epoch ends in more than a step's worth of dropped rows."""
    inputs = [OVERLONG if number % 4 == 1 or number > 13 else str(number) for number in range(19)]
    first = RowSampler(load(inputs)[0], 3, seed)
    expected = run(RowSampler(load(inputs)[0], 3, seed), epochs=3)
    assert len(expected) == 9
    for done in range(10):
        resumed = RowSampler(load(inputs)[0], 3, seed)
        assert resumed.steps_left(3) >= 9 and resumed.fingerprint == first.fingerprint
        resumed.epoch, resumed.drawn = first.epoch, first.drawn
        assert resumed.steps_left(3) >= 9 - done
        assert run(resumed, epochs=3) == expected[done:]
        first.draw()


def test_too_few_usable_rows_for_one_step_is_an_error(load, large):
    train, _ = load(["a", "b", OVERLONG])
    with pytest.raises(UserError, match="a step takes 3 rows, and only 2 training rows"):
        RowSampler(train, 3, seed=0).steps_left(1)


def test_the_fingerprint_follows_the_rows_and_their_order_and_not_their_file(load, large):
    def fingerprint(inputs, seed=0, **keys):
        return RowSampler(load(inputs, **keys)[0], 2, seed).fingerprint

    inputs = [str(number) for number in range(100, 150)]
    assert len({fingerprint(inputs, name=f"moved.{form}") for form in FORMATS}) == 1
    changed = [
        fingerprint(inputs),
        fingerprint(inputs, seed=1),
        fingerprint(inputs[::-1]),
        fingerprint([*inputs[:30], "other", *inputs[31:]]),
        fingerprint(inputs, split_validation_size=0.1),
    ]
    assert len(set(changed)) == len(changed)


def test_validation_is_filled_up_with_usable_rows_that_are_not_trained_on(load, large):
    inputs = [str(number % 40) if number % 3 else f"{OVERLONG}{number}" for number in range(120)]
    train, held_out = load(inputs, split_validation_size=0.5)
    texts = [prompt.text for prompt in held_out]
    assert [prompt.text for prompt in held_out[:10]] == texts[:10] and 10 < len(texts) < 40
    assert len(set(texts)) == len(texts) and not set(texts) & {prompt.text for prompt in train}


def test_supervised_validation_has_an_exact_length(chat, tmp_path, large):
    """Its loop cuts batches by that length."""
    path = write(tmp_path / "rows.jsonl", ["a", OVERLONG] * 10)
    sources = [
        f"data.{split}={{_override_: true, data_path: {path}}}" for split in ("train", "validation")
    ]
    settings = ["policy.max_total_sequence_length=20"]
    _, held_out = load_examples(load_config(SFT_EXAMPLE, sources + settings), chat, tiny.VOCAB)
    assert len(first_samples(held_out, 20, None)) == 10


def test_a_run_does_not_see_later_edits_to_its_file(load, large, tmp_path):
    train, _ = load(["a", "b"])
    write(tmp_path / "rows.jsonl", ["c"])
    assert [prompt.text for prompt in train] == ["a", "b"]


def test_no_room_for_the_rows_names_the_way_out(load, tmp_path):
    path = write(tmp_path / "rows.jsonl", ["a"] * 1000)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(UserError, match="set TMPDIR to a folder with room"):
            load(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
