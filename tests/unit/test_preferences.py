"""Pairs in the layouts that people save give the same tokens, and a doubtful one is refused."""

import csv

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fixtures import tiny
from fixtures.configs import DPO_EXAMPLE
from nemo_rl.config.load import load_config
from nemo_rl.data.chat.tokenizer import ChatTokenizer
from nemo_rl.data.preferences import load_pairs
from nemo_rl.errors import UserError
from nemo_rl.hf.model_config import ModelConfig
from nemo_rl.run.preflight import open_chat
from tests.rendering import CLOSING, shown

ROW = {"prompt": "q", "chosen": "good", "rejected": "bad"}
PAIR = ("<s>u:q</s>\na:[good</s>\n]", "<s>u:q</s>\na:[bad</s>\n]")


def turns(*contents, first="user"):
    roles = ["user", "assistant"] * len(contents)
    by_role = zip(roles[first != "user" :], contents, strict=False)
    return [{"role": role, "content": content} for role, content in by_role]


def reply(*contents):
    return turns(*contents, first="assistant")


def ranked(*ranks, texts=("good", "bad", "other")):
    entries = [{"rank": r, "completion": reply(t)} for r, t in zip(ranks, texts, strict=False)]
    return {"context": turns("q"), "completions": entries}


def rated(preference, first="good", second="bad"):
    replies = {"response1": first, "response2": second}
    return {"context": turns("q"), **replies, "overall_preference": preference}


@pytest.fixture
def load(tmp_path):
    def run(rows, *overrides, template=CLOSING):
        tiny.tokenizer(template=template).save_pretrained(tmp_path)
        path = tiny.write_rows(tmp_path / "rows.jsonl", rows) if isinstance(rows, list) else rows
        source = f"data.train={{_override_: true, data_path: {path}}}"
        config = load_config(DPO_EXAMPLE, [source, "dpo.val_period=0", *overrides])
        chat = ChatTokenizer(tmp_path, config.policy.tokenizer)
        return [
            [(shown(chat, pair.chosen), shown(chat, pair.rejected)) for pair in pairs]
            for pairs in load_pairs(config, chat, tiny.VOCAB)
        ]

    return run


@pytest.fixture
def read(load):
    return lambda *arguments, **options: load(*arguments, **options)[0]


LAYOUTS = {
    "text": ROW,
    "messages": {"prompt": turns("q"), "chosen": reply("good"), "rejected": reply("bad")},
    "a prompt of messages": ROW | {"prompt": turns("q")},
    "whole conversations": {"chosen": turns("q", "good"), "rejected": turns("q", "bad")},
    "the prompt twice": ROW | {"chosen": turns("q", "good"), "rejected": turns("q", "bad")},
    "alpaca": {"instruction": "q", "input": "", "chosen": "good", "rejected": "bad"},
    "sharegpt": {
        "conversations": [{"from": "human", "value": "q"}],
        "chosen": {"from": "gpt", "value": "good"},
        "rejected": {"from": "gpt", "value": "bad"},
    },
    "ranked": ranked(0, 1),
    "ranked, with the worse first": ranked(2, 1, texts=("bad", "good")),
    "helpsteer3": rated(-2),
    "helpsteer3, with the worse first": rated(1, "bad", "good"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_every_layout_gives_the_same_pair_and_no_warning(read, tmp_path, caplog, layout, suffix):
    rows = [LAYOUTS[layout]]
    if suffix == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), rows := tmp_path / "rows.parquet")
    assert read(rows) == [PAIR]
    assert "not used" not in caplog.text


def test_a_table_may_spell_its_header_in_any_case_and_hold_numbers(read, tmp_path):
    with (tmp_path / "rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["Prompt", " Chosen", "REJECTED"], ["q", 7, 0]])
    expected = "<s>u:q</s>\na:[7</s>\n]", "<s>u:q</s>\na:[0</s>\n]"
    assert read(tmp_path / "rows.csv") == [expected]


@pytest.mark.parametrize("key", ["input_key", "prompt_key"])
@pytest.mark.parametrize("section", ["default", "train"])
def test_other_columns_can_be_named(read, section, key):
    keys = f"data.{section}={{{key}: question, chosen_key: pair.0, rejected_key: pair.1}}"
    assert read([{"question": "q", "pair": ["good", "bad"]}], keys) == [PAIR]


def test_helpsteer3_is_a_named_set_and_needs_a_number_as_its_preference(read):
    assert read([rated(3, "bad", "good")], "data.train.dataset_name=HelpSteer3") == [PAIR]
    with pytest.raises(UserError, match="overall_preference must be a number"):
        read([rated(-1), rated(None)])


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": turns("a", "b", "q"), "chosen": "good", "rejected": "bad"},
        {"chosen": turns("a", "b", "q", "good"), "rejected": turns("a", "b", "q", "bad")},
        ROW | {"history": [["a", "b"]]},
        ROW | {"prompt": [*turns("a"), reply("b")[0] | {"weight": 1}, *turns("q")]},
    ],
    ids=["messages", "whole conversations", "history", "a mark in the prompt"],
)
def test_the_prompts_replies_carry_no_loss(read, row):
    earlier = "<s>u:a</s>\na:b</s>\n"
    assert read([row]) == [tuple(earlier + side.removeprefix("<s>") for side in PAIR)]


def test_a_reply_of_several_turns_has_loss_on_each_of_the_assistants(read):
    ((chosen, _),) = read([ROW | {"chosen": reply("x", "y", "z")}])
    assert chosen == "<s>u:q</s>\na:[x</s>\n]u:y</s>\na:[z</s>\n]"


@pytest.mark.parametrize(
    ("row", "notice"),
    [
        (ROW | {"rejected": " "}, "that have a blank reply"),
        (ROW | {"chosen": None}, "that have a blank reply"),
        (ROW | {"chosen": reply("")}, "that have a blank reply"),
        (ROW | {"chosen": turns("q", None)}, "that have a blank reply"),
        (ranked(1, 1), "whose replies have the same rank"),
        (rated(0), "whose replies have the same rank"),
        (ROW | {"rejected": " good"}, "whose replies are the same"),
        (ROW | {"rejected": "bad" * 9}, "whose prompt and longer reply exceed 20 tokens"),
    ],
)
def test_a_pair_that_teaches_nothing_or_is_too_long_is_dropped_whole(read, caplog, row, notice):
    assert read([ROW, row], "policy.max_total_sequence_length=20") == [PAIR]
    assert f"dropped 1 of 2 rows {notice}" in caplog.text
    with pytest.raises(UserError, match="none of the 1 rows"):
        read([row], "policy.max_total_sequence_length=20")


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"prompt": "q", "chosen": "good"}, "there is no column rejected"),
        (ROW | {"prompt": None}, "prompt is empty"),
        ({"chosen": "Human: q Assistant: a", "rejected": "b"}, "input_key names the prompts'"),
        (ROW | {"prompt": turns("q", "a")}, "the prompt ends with a reply"),
        (ROW | {"chosen": '[{"role": "assistant", "content": "a"}]'}, "must be a list"),
        (ROW | {"chosen": ["good"]}, "must be the text of a reply"),
        ({"chosen": turns("q", "a"), "rejected": turns("r", "b")}, "first differ in another"),
        ({"chosen": turns("q"), "rejected": turns("q", "b")}, "or have no reply"),
        (ROW | {"rejected": turns("r", "b")}, "first differ in another"),
        (ranked(0, 1, 2), "must list two objects"),
        (ranked(0, None), "a number as its rank"),
        (["q", "good", "bad"], "expected an object"),
    ],
)
def test_a_doubtful_row_is_refused_with_its_place(read, row, cause):
    with pytest.raises(UserError, match=rf"rows\.jsonl.*2.*{cause}"):
        read([ROW, row])


def test_a_prompt_that_the_conversations_lack_is_reported(read, caplog):
    assert read([LAYOUTS["whole conversations"] | {"prompt": "be brief"}]) == [PAIR]
    assert "these columns are not used: 'prompt'" in caplog.text


def test_no_prompt_is_both_trained_on_and_held_out(load):
    rows = [ROW | {"prompt": prompt, "rejected": worse} for prompt in "abcd" for worse in "xyz"]
    train, held_out = load(rows, "data.train.split_validation_size=0.5")
    prompts = [{chosen for chosen, _ in pairs} for pairs in (train, held_out)]
    assert [len(train), *map(len, prompts)] == [6, 2, 2] and not prompts[0] & prompts[1]


def test_the_same_words_about_another_image_are_another_prompt(tmp_path):
    model = tiny.save_model(tmp_path / "model", "qwen3_5", images=True)
    for number in range(10):
        tiny.write_image(tmp_path / f"{number}.png", seed=number)
    rows = [ROW | {"images": [f"{number}.png"]} for number in range(10)]
    source = f"{{dataset_name: null, data_path: {tiny.write_rows(tmp_path / 'rows.jsonl', rows)}}}"
    config = load_config(
        DPO_EXAMPLE, [f"data.train={source}", "data.train.split_validation_size=0.2"]
    )
    chat = open_chat(config.policy, model, ModelConfig.read(model, {}))
    train, held_out = load_pairs(config, chat, 1000)
    assert (len(train), len(held_out)) == (8, 2)
    assert len(train[0].chosen.images) == len(train[0].rejected.images) == 1


def test_the_prompt_file_wraps_the_prompt_and_no_message_of_a_reply(read, tmp_path):
    (tmp_path / "prompt.txt").write_text("solve {}")
    row = ROW | {"chosen": reply("x", "y", "z")}
    ((chosen, rejected),) = read([row], f"data.train.prompt_file={tmp_path}/prompt.txt")
    assert chosen == "<s>u:solve q</s>\na:[x</s>\n]u:y</s>\na:[z</s>\n]"
    assert rejected == "<s>u:solve q</s>\na:[bad</s>\n]"


@pytest.mark.parametrize("prompt", [{}, {"prompt": "q"}])
def test_whole_conversations_may_open_with_a_greeting(read, prompt):
    row = prompt | {"chosen": reply("hi", "q", "good"), "rejected": reply("hi", "q", "bad")}
    assert read([row]) == [tuple(side.replace("<s>", "<s>a:hi</s>\n") for side in PAIR)]


# As Nemotron's does, this opens the reasoning for the model. A reply with none closes it at once.
OPENS_REASONING = (
    "{% for m in messages %}{{ m.role[0] }}:{% if m.role == 'assistant' %}"
    "{{ 'think ' ~ m.reasoning_content if m.reasoning_content else 'think' }}:{% endif %}"
    "{{ m.content }}</s>{% endfor %}{{ 'a:think ' if add_generation_prompt }}"
)


def test_the_choice_to_reason_carries_loss_on_both_sides(read):
    row = ROW | {"chosen": [reply("good")[0] | {"reasoning_content": "hm"}]}
    assert read([row], template=OPENS_REASONING) == [
        ("<s>u:q</s>a:think[ hm:good</s>]", "<s>u:q</s>a:think[:bad</s>]")
    ]


def test_a_pair_whose_prompts_render_differently_is_dropped(read, caplog):
    """As Mistral's does with its system prompt, the template adds to the user's last message."""
    is_last = "m.role == 'user' and loop.revindex < 3"
    adding = CLOSING.replace("{{ m.content", f"{{{{ 'now ' if {is_last} }}}}{{{{ m.content")
    longer = ROW | {"chosen": reply("x", "y", "z")}
    assert read([ROW, longer], template=adding) == [tuple(it.replace("q", "now q") for it in PAIR)]
    assert "dropped 1 of 2 rows whose prompt the chat template writes in two ways" in caplog.text
