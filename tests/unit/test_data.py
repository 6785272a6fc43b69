"""Sources become prompts, are split for validation, and are drawn in an order that can resume."""

from types import SimpleNamespace

import numpy as np
import pytest

from fixtures import tiny
from nemo_rl.config.data import DataConfig
from nemo_rl.config.policy import TokenizerConfig
from nemo_rl.data.chat.tokenizer import ChatTokenizer
from nemo_rl.data.prompts import PromptLimits, load_prompts
from nemo_rl.data.sources.dataset import Dataset
from nemo_rl.data.sources.sampler import RowSampler
from nemo_rl.errors import UserError
from tests.reading import problems, read

ROW = {"input": "q", "output": "1"}


@pytest.fixture
def load(model_folder, tmp_path):
    def prompts(rows, max_length=200, **source):
        path = str(tiny.write_rows(tmp_path / "rows.jsonl", rows))
        config = DataConfig(train={"data_path": path, **source})
        chat = ChatTokenizer(model_folder, TokenizerConfig())
        return load_prompts(config, chat, PromptLimits(max_length, tiny.VOCAB))

    return prompts


def test_numeric_answers_beside_text_ones_become_their_text(tmp_path):
    answers = [7, "007", 1.5, "NA", 10**30, 0]
    path = tiny.write_rows(
        tmp_path / "a.jsonl", [{"input": "q", "output": answer} for answer in answers]
    )
    assert [row["output"] for row in read(path)] == ["7", "007", "1.5", "NA", str(10**30), "0"]


def test_a_reply_may_be_a_number_and_a_role_in_capitals(tmp_path):
    messages = [{"role": "User", "content": "q"}, {"role": "ASSISTANT", "content": 0}]
    path = tiny.write_rows(tmp_path / "a.jsonl", [{"Messages": messages}])
    assert read(path) == [{"input": "q", "output": "0"}]


QUESTION = [{"role": "user", "content": "q"}]


@pytest.mark.parametrize(
    ("name", "row"),
    [
        ("ResponseDataset", {"input": "q", "output": 12}),
        ("GSM8K", {"question": "q", "answer": "3 * 4\n#### 12"}),
        ("OpenMathInstruct-2", {"problem": "q", "expected_answer": "12"}),
        ("DeepScaler", {"problem": "q", "answer": "12"}),
        ("AIME2024", {"problem": "q", "answer": "12"}),
        ("DAPOMath17K", {"prompt": QUESTION, "reward_model": {"ground_truth": "12"}}),
        ("DAPOMathAIME2024", {"prompt": QUESTION, "reward_model": {"ground_truth": "12"}}),
        ("openai_format", {"messages": [*QUESTION, {"role": "assistant", "content": "12"}]}),
        ("tulu3_sft_mixture", {"messages": [*QUESTION, {"role": "assistant", "content": "12"}]}),
    ],
)
def test_a_named_set_reads_its_own_columns_from_a_local_copy(tmp_path, name, row):
    path = tiny.write_rows(tmp_path / "copy.jsonl", [row])
    for place in (path, tmp_path):
        assert read(place, dataset_name=name) == [{"input": "q", "output": "12"}]


def test_a_squad_prompt_holds_its_passage(tmp_path):
    row = {"context": "c", "question": "q", "answers": {"text": ["12", "twelve"]}}
    path = tiny.write_rows(tmp_path / "copy.jsonl", [row])
    (problem,) = problems(data_path=str(path), dataset_name="squad")
    assert problem == (
        [{"role": "system", "content": "c"}, *QUESTION],
        "12",
    )


def test_a_small_number_is_written_out(tmp_path):
    path = tiny.write_rows(tmp_path / "a.jsonl", [{"input": 1e22, "output": 1e-5}])
    assert read(path) == [{"input": "1" + "0" * 22, "output": "0.00001"}]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ({"input_key": "nope"}, "no column nope"),
        ({"output_key": "nope"}, "no column nope"),
        ({"dataset_name": "gsm8k"}, "line 1: a GSM8K answer follows ####"),
    ],
)
def test_messages_do_not_hide_a_missing_answer_or_column(tmp_path, source, cause):
    row = {"messages": [*QUESTION, {"role": "assistant", "content": "12"}]}
    with pytest.raises(UserError, match=cause):
        read(tiny.write_rows(tmp_path / "a.jsonl", [row]), **source)


def test_validation_sources_take_turns(model_folder, tmp_path):
    sources = [
        {
            "data_path": str(
                tiny.write_rows(tmp_path / f"{it}.jsonl", [{"input": it, "output": 1}] * n)
            )
        }
        for it, n in (("a", 4), ("b", 2))
    ]
    config, chat = (
        DataConfig(train=sources, validation=sources),
        ChatTokenizer(model_folder, TokenizerConfig()),
    )
    _, validation = load_prompts(config, chat, PromptLimits(99, tiny.VOCAB))
    assert "".join(prompt.text for prompt in validation) == "ababaa"


def test_overlong_prompts_are_dropped_and_counted(load, caplog):
    train, _ = load([{"input": "a" * size, "output": "1"} for size in (4, 5, 1)], max_length=10)
    assert [len(prompt.tokens) for prompt in train] == [10, 7]
    assert "dropped 1 of 3 prompts that are longer than 10 tokens" in caplog.text


def test_prompt_files_frame_the_input_and_leave_its_braces(load, tmp_path):
    (tmp_path / "p.txt").write_bytes("\ufeffsolve {} {{x}}\r\n".encode())
    (tmp_path / "s.txt").write_text("be kind\n")
    files = {"prompt_file": str(tmp_path / "p.txt"), "system_prompt_file": str(tmp_path / "s.txt")}
    (prompt,), _ = load([{"input": "{a}", "output": "1"}], **files)
    assert prompt.text == "solve {a} {x}"
    assert tiny.tokenizer().decode(prompt.tokens).startswith("<s>s:be kind\nu:solve ")


def test_an_empty_file_is_named(load):
    with pytest.raises(UserError, match=r"rows\.jsonl has no rows"):
        load([])


def test_a_split_must_leave_something_to_train_on(load):
    with pytest.raises(UserError, match="holds out all 1 distinct prompt"):
        load([ROW] * 3, split_validation_size=0.1)


@pytest.mark.parametrize("name", ["cot.txt", "math.txt"])
def test_shipped_prompts_resolve_from_any_folder(load, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    (prompt,), _ = load([{"input": "1+1", "output": "2"}], prompt_file=f"examples/prompts/{name}")
    assert "1+1" in prompt.text and r"\boxed{}" in prompt.text


@pytest.mark.parametrize("template", ["no slot", r"{} \boxed{}", "{question}", "{} }"])
def test_a_prompt_file_needs_exactly_one_slot(load, tmp_path, template):
    (tmp_path / "p.txt").write_text(template)
    with pytest.raises(UserError, match="exactly one"):
        load([ROW], prompt_file=str(tmp_path / "p.txt"))


def test_no_held_out_prompt_is_trained_on(load):
    rows = [{"input": str(number % 20), "output": "1"} for number in range(60)]
    train, held_out = (
        [prompt.text for prompt in part] for part in load(rows, split_validation_size=0.25)
    )
    assert (len(train), len(held_out)) == (45, 5) and not set(train) & set(held_out)


def test_the_quick_start_holds_out_whole_pairs_in_both_orders():
    def pairs(split):
        rows = problems(dataset_name="larger_number", split=split)
        return {tuple(messages[0]["content"].split()[-3::2]) for messages, _ in rows}

    held_out = pairs("validation")
    assert len(held_out) == 128 and held_out == {pair[::-1] for pair in held_out}
    assert not held_out & pairs("train")


@pytest.mark.parametrize(
    ("by_tokenizer", "by_template", "count"),
    [(True, False, 1), (False, True, 1), (True, True, 1), (False, False, 0)],
)
def test_a_prompt_has_one_bos_whoever_adds_it(tmp_path, by_tokenizer, by_template, count):
    template = "{{ bos_token }}" * by_template + tiny.TEMPLATE
    tiny.tokenizer(by_tokenizer, template).save_pretrained(tmp_path)
    chat = ChatTokenizer(tmp_path, TokenizerConfig())
    (ids,) = chat.encode([chat.render(QUESTION, "here")])
    assert ids.count(tiny.BOS) == ids[:1].count(tiny.BOS) == count


def test_ids_beyond_the_tokenizer_decode_to_nothing(model_folder):
    chat = ChatTokenizer(model_folder, TokenizerConfig())
    assert len(chat.tokenizer) < tiny.VOCAB
    assert chat.decode([[5, tiny.VOCAB - 1, 6, tiny.EOS]]) == ["12"]


@pytest.mark.parametrize("stop", range(10))
def test_resuming_at_any_step_draws_the_same_prompts(stop):
    """Steps 3 and 6 end an epoch."""
    rows = Dataset.concatenated([SimpleNamespace(tokenize=list)], [np.arange(10)])
    unbroken = RowSampler(rows, 3, seed=1)
    expected = [unbroken.draw() for _ in range(9)]
    first = RowSampler(rows, 3, seed=1)
    drawn = [first.draw() for _ in range(stop)]
    resumed = RowSampler(rows, 3, 1, first.epoch, first.drawn)
    assert drawn + [resumed.draw() for _ in range(resumed.steps_left(3))] == expected
    assert (
        len({row for step in expected[:3] for row in step}) == 9 and expected[:3] != expected[3:6]
    )
