"""An SFT run's rows become the right tokens, of which the right ones carry loss."""

import pytest

from fixtures import tiny
from fixtures.configs import SFT_EXAMPLE
from nemo_rl.config.load import load_config, to_yaml
from nemo_rl.data.chat.tokenizer import ChatTokenizer
from nemo_rl.data.sft import load_examples
from nemo_rl.data.sources import source
from nemo_rl.errors import UserError
from tests.rendering import CLOSING, shown

# As Qwen3's does, this keeps the reasoning of the last message only.
FORGETTING = CLOSING.replace(
    "m.content | trim", "m.content if loop.last else m.content.split(':')[-1]"
)


def turns(*contents):
    roles = ["user", "assistant"] * len(contents)
    return {"messages": [{"role": r, "content": c} for r, c in zip(roles, contents, strict=False)]}


@pytest.fixture
def read(tmp_path):
    def run(rows, *overrides, template=CLOSING):
        tiny.tokenizer(template=template).save_pretrained(tmp_path)
        path = f"data.train.data_path={tiny.write_rows(tmp_path / 'rows.jsonl', rows)}"
        settings = [path, "data.train.dataset_name=null", "policy.tokenizer.chat_template=null"]
        settings += ["data.validation=null", "sft.val_period=0", *overrides]
        config = load_config(SFT_EXAMPLE, settings)
        chat = ChatTokenizer(tmp_path, config.policy.tokenizer)
        return [shown(chat, example) for example in load_examples(config, chat, tiny.VOCAB)[0]]

    return run


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ((), "<s>u:a</s>\n[a:b</s>\n]u:c</s>\n[a:d</s>\n]"),
        (("data.add_generation_prompt=true",), "<s>u:a</s>\na:[b</s>\n]u:c</s>\na:[d</s>\n]"),
        (("sft.only_unmask_final=true",), "<s>u:a</s>\na:b</s>\nu:c</s>\n[a:d</s>\n]"),
        (("data.add_bos=false",), "u:a</s>\n[a:b</s>\n]u:c</s>\n[a:d</s>\n]"),
    ],
)
def test_only_the_assistants_messages_carry_loss(read, overrides, expected):
    assert read([turns("a", " b\n", "c", "d")], *overrides) == [expected]


def test_a_template_that_rewrites_earlier_turns_shifts_no_mask(read):
    assert read([turns("a", "why:b", "c", "because:d", "e", "so:f")], template=FORGETTING) == [
        "<s>u:a</s>\n[a:b</s>\n]u:c</s>\n[a:d</s>\n]u:e</s>\n[a:so:f</s>\n]"
    ]


# As Qwen3's does, this also puts a line break between any content and a call.
CALLING = (
    "{{ tools[0].name if tools }}{% for m in messages %}{{ m.role[0] }}:"
    "{{ 'hm ' if loop.last and m.role == 'assistant' }}{{ m.content }}{% if 'tool_calls' in m %}"
    "{{ '\\n' if m.content }}call {{ m.tool_calls[0] }}{% endif %}</s>{% endfor %}"
)


@pytest.mark.parametrize("content", ["", None])
def test_a_call_of_a_tool_carries_loss_and_its_result_does_not(read, content):
    messages = [
        {"role": "user", "content": "a", "tool_calls": None},
        {"role": "assistant", "content": content, "tool_calls": ["f"]},
        {"role": "tool", "content": "b"},
        {"role": "assistant", "content": "c"},
    ]
    assert read([{"messages": messages, "tools": [{"name": "fg"}]}], template=CALLING) == [
        "<s>fgu:a</s>[a:call f</s>]t:b</s>[a:hm c</s>]"
    ]


def test_an_opening_greeting_and_the_templates_preamble_carry_no_loss(read):
    row = {"messages": turns("", "hi", "a", "b")["messages"][1:]}
    assert read([row], template="rules " + CLOSING) == ["<s>rules a:hi</s>\nu:a</s>\n[a:b</s>\n]"]


def test_rows_are_the_same_however_many_are_tokenized_at_once(read, monkeypatch):
    rows = [{"text": "ab" * size} for size in range(1, 6)] + [{"input_ids": [4, 5]}]
    at_once = read(rows)
    monkeypatch.setattr(source, "_BYTES_AT_ONCE", 5)
    assert read(rows) == at_once and len(at_once) == 6


def test_a_reply_that_also_stands_in_the_prompt_is_found_in_its_own_place(read):
    assert read([turns("a:b", "b", "b")]) == ["<s>u:a:b</s>\n[a:b</s>\n]u:b</s>\n"]


def test_there_is_one_bos_whoever_adds_it(read):
    assert read([{"text": "<s><s>ab"}, {"text": "ab</s>"}]) == ["<s>[ab</s>]"] * 2


def test_each_kind_of_row_in_one_file(read):
    rows = [
        {"input": "a", "output": 7},
        {"text": "abc", "input_ids": None},
        {"input_ids": [4, 5, 6]},
        {"input_ids": [4, 5, 6, 7], "labels": [4, -100, 6, -100], "text": "unused"},
        turns("a") | {"output": "b", "text": "unused"},
    ]
    assert read(rows) == [
        "<s>u:a</s>\n[a:7</s>\n]",
        "<s>[abc</s>]",
        "0[12]",
        "01[2]3",
        "<s>u:a</s>\n[a:b</s>\n]",
    ]
    assert read(rows[1:2], "data.add_eos=false") == ["<s>[abc]"]


def test_labels_in_another_letter_case_still_mask(read):
    assert read([{"Input_IDs": [4, 5, 6], "Labels": [4, -100, 6]}]) == ["01[2]"]


def test_a_problem_is_held_out_with_all_of_its_solutions(read):
    rows = [turns(problem, solution) for problem in "abcd" for solution in "123"]
    kept = read(rows, "data.train.split_validation_size=0.5")
    assert len(kept) == 6 and len({shown.partition("\n")[0] for shown in kept}) == 2


def test_the_shipped_template_trains_on_the_answer_alone(read):
    row = {"context": "c", "question": "q", "answers": {"text": ["42"]}}
    template = load_config(SFT_EXAMPLE).policy.tokenizer.chat_template
    (shown,) = read([row], "data.train.dataset_name=squad", template=template)
    assert shown == "<s><unk>ontext: c <unk>uestion: q <unk>nswer:[ 42</s>]"


def test_long_rows_are_truncated_and_counted_and_dropped_if_nothing_is_left(read, caplog):
    rows = [{"text": "abcdefghij"}, {"text": "a"}, turns("abcdefghij", "b")]
    assert read(rows, "policy.max_total_sequence_length=6") == ["<s>[abcde]", "<s>[a</s>]"]
    assert "truncated 2 of 3 rows to 6 tokens" in caplog.text and "dropped 1 of 3" in caplog.text


@pytest.mark.parametrize("packed", [False, True])
def test_empty_texts_are_dropped_and_counted(read, caplog, packed):
    rows = [{"text": ""}, {"text": "a"}, {"text": None}]
    assert read(rows, f"data.pack_text={packed}") == ["<s>[a</s>]"]
    assert "dropped 2 of 3 rows that have no token to learn" in caplog.text


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (turns("a"), "line 2: there is no column output"),
        ({"text": "\ud83d"}, "line 2: the text holds half a surrogate pair"),
        ({"input_ids": "[1, 2]"}, "line 2: input_ids must be a list of integers"),
        ({"input_ids": [4, 5.5]}, "line 2: input_ids must be a list of integers"),
        ({"input_ids": [4, 2**70]}, "line 2: input_ids must be a list of integers"),
        ({"input_ids": [4, 2**32 + 4]}, "line 2 has token ids outside the model's 53"),
        ({"input_ids": [4, 53]}, "line 2 has token ids outside the model's 53"),
        ({"input_ids": [4, -1]}, "line 2 has token ids outside the model's 53"),
        ({"input_ids": [4, 5, 6], "labels": [5, 6, -100]}, "line 2: labels must equal input_ids"),
        ({"input_ids": [4, 5, 6], "labels": [4, 5]}, "line 2: labels must equal input_ids"),
        ({"input": "a", "output": ["b"]}, "line 2: output must be the text of a reply"),
        ({"text": ["a"]}, "line 2: text holds a list"),
        ({"txt": "a"}, "line 2 has no messages, input, text or input_ids to read"),
        ("a", "line 2: expected an object"),
    ],
)
def test_a_bad_row_is_named(read, row, cause):
    with pytest.raises(UserError, match=cause):
        read([{"text": "fine"}, row])


def test_the_resolved_config_loads_to_the_same_run(tmp_path):
    config = load_config(SFT_EXAMPLE)
    (tmp_path / "again.yaml").write_text(to_yaml(config))
    assert to_yaml(load_config(tmp_path / "again.yaml")) == to_yaml(config)
