"""Each common layout of a row is read whole, or refused with its cause."""

import json

import pytest

from nemo_rl.errors import UserError
from tests.rendering import (
    PLAIN,
    THINKING,
    assistant,
    chat_with,
    grpo_text,
    message,
    prompts,
    sft_text,
    sft_texts,
    user,
)

HI_YO = [user("Hi"), assistant("Yo")]
SHAREGPT = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yo"}]


@pytest.mark.parametrize(
    ("row", "keys"),
    [
        ({"conversations": SHAREGPT}, {}),
        ({"conversations": SHAREGPT}, {"input_key": "conversations"}),
        ({"conversation": HI_YO}, {}),
        ({"messages": SHAREGPT, "input": ""}, {}),
        ({"messages": [message("Human", "Hi"), message("model", "Yo")]}, {}),
        ({"prompt": "Hi", "completion": "Yo"}, {}),
        ({"prompt": HI_YO[:1], "completion": "Yo"}, {}),
        ({"prompt": "Hi", "completion": HI_YO[1:]}, {}),
        (
            {"prompt": HI_YO[:1], "completion": HI_YO[1:]},
            {"input_key": "prompt", "output_key": "completion"},
        ),
        ({"instruction": "Hi", "output": "Yo"}, {}),
        ({"instruction": "Hi", "input": "", "output": "Yo", "history": [], "system": ""}, {}),
        ({"instruction": "Hi", "input": " ", "output": "Yo"}, {"input_key": "input"}),
    ],
)
def test_common_layouts_give_the_same_row_and_no_notice(row, keys, caplog):
    assert sft_text(row, **keys) == "user:Hi</s>«assistant:Yo</s>»"
    assert grpo_text(row, **keys) == ("user:Hi</s>assistant:", "Yo")
    assert not caplog.text


@pytest.mark.parametrize("keys", [{}, {"input_key": "instruction"}, {"input_key": "input"}])
@pytest.mark.parametrize("column", ["input", "context"])
def test_an_instruction_comes_before_its_input(keys, column):
    row = {"instruction": "Translate.", column: "Hello", "output": "Salut", "text": "spelled out"}
    assert sft_text(row, **keys) == "user:Translate.\n\nHello</s>«assistant:Salut</s>»"


@pytest.mark.parametrize(
    "history",
    [[["Hi", "Yo"]], '[["Hi", "Yo"]]', '[ ["Hi", "Yo"] ]', HI_YO, json.dumps(HI_YO, indent=2)],
)
def test_a_history_comes_before_the_instruction(history):
    row = {"instruction": "Q", "output": "A", "history": history, "system": "S"}
    assert sft_text(row) == "system:S</s>user:Hi</s>«assistant:Yo</s>»user:Q</s>«assistant:A</s>»"


@pytest.mark.parametrize("completion", ["A", [assistant("A")]])
def test_only_a_completion_carries_loss_and_not_its_prompt(completion):
    row = {"prompt": [*HI_YO, user("Q")], "completion": completion}
    assert sft_text(row) == "user:Hi</s>assistant:Yo</s>user:Q</s>«assistant:A</s>»"


@pytest.mark.parametrize(
    "row",
    [
        {"system": "S\n\nT", "messages": HI_YO},
        {"system_prompt": "S\n\nT", "input": "Hi", "output": "Yo"},
        {"system": "S\n\nT", "messages": [message("system", "S\n\nT"), *HI_YO]},
        {"system": "S\n\nT", "messages": [message("system", ""), *HI_YO]},
        {"conversations": [{"from": "system", "value": "S\n\nT"}, *SHAREGPT]},
        {"messages": [message("developer", "S\n\nT"), *HI_YO]},
        {"messages": [message("system", "S"), message("developer", "T"), *HI_YO]},
        {
            "messages": [
                message("developer", [{"type": "text", "text": "S"}]),
                message("system", "T"),
                *HI_YO,
            ]
        },
    ],
)
def test_a_rows_system_prompt_is_used_once_and_comes_before_the_file(row, tmp_path):
    (tmp_path / "system.txt").write_text("From the file.")
    file = {"system_prompt_file": str(tmp_path / "system.txt")}
    assert sft_text(row, THINKING, **file) == "system:S\n\nT</s>user:Hi</s>«assistant:Yo</s>»"
    assert grpo_text(row, THINKING, **file)[0] == "system:S\n\nT</s>user:Hi</s>assistant:"


@pytest.mark.parametrize("opening", [[], [message("system", "S")]])
def test_a_greeting_is_kept_without_loss_under_a_template_that_needs_a_user(opening, caplog):
    text = sft_text({"messages": [*opening, assistant("Hello"), *HI_YO]}, THINKING)
    assert text.endswith("assistant:Hello</s>user:Hi</s>«assistant:Yo</s>»")
    assert text.count("«") == 1 and "1 of 1 rows open with the assistant's greeting" in caplog.text


@pytest.mark.parametrize(
    ("row", "unused"),
    [
        ({"messages": HI_YO, "id": 0, "documents": ["d"], "note": None}, "'documents', 'id'"),
        ({"messages": HI_YO, "output": "42"}, "'output'"),
        ({"input": "Hi", "output": "Yo", "messages": HI_YO}, "'messages'"),
        ({"text": "Hi", "prompt": "Write."}, "'prompt'"),
        ({"input_ids": [4, 5], "weight": 2}, "'weight'"),
    ],
)
def test_columns_that_are_not_used_are_named(row, unused, caplog):
    sft_text(row)
    assert caplog.messages[0].endswith(f"these columns are not used: {unused}")


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"system": "S", "messages": [message("system", "T"), *HI_YO]}, "system differs from"),
        ({"system": {"a": 1}, "messages": HI_YO}, "system must be the text of a system message"),
        ({"instruction": "Q", "output": "A", "history": ["Hi"]}, "history must list"),
        ({"instruction": "Q", "output": "A", "history": '["Hi"]'}, "history must list"),
        ({"instruction": "Q", "output": "A", "history": "[('Hi', 'Yo')]"}, "must be valid JSON"),
        ({"prompt": HI_YO, "completion": "No"}, "prompt ends with the assistant's reply"),
        ({"prompt": [*HI_YO, user("Q")], "completion": ""}, "completion is empty"),
        ({"prompt": json.dumps(HI_YO[:1]), "completion": "Yo"}, "prompt must be a list, not text"),
        ({"input": repr(SHAREGPT[:1]), "output": "Yo"}, "input must be a list, not text"),
        ({"input": "Hi", "output": json.dumps(HI_YO[1:])}, "output must be a list, not text"),
        ({"conversations": json.dumps(SHAREGPT)}, "conversations must be a list, not text"),
        ({"messages": [message("client", "Hi"), assistant("Yo")]}, "only from .*'client'"),
    ],
)
def test_an_ambiguous_row_is_refused(row, cause):
    with pytest.raises(UserError, match=f"line 1: .*{cause}"):
        sft_text(row)


@pytest.mark.parametrize("column", ["instruction", "system", "tools", "functions"])
def test_an_answer_in_a_column_with_a_known_name_stays_out_of_the_prompt(column):
    row = {"input": "Hi", column: "Yo"}
    assert grpo_text(row, output_key=column) == ("user:Hi</s>assistant:", "Yo")
    assert sft_text(row, output_key=column) == "user:Hi</s>«assistant:Yo</s>»"


def test_an_answer_does_not_stand_in_for_a_missing_prompt():
    with pytest.raises(UserError, match="input is empty"):
        grpo_text({"input": "", "instruction": "Yo"}, output_key="instruction")


def test_json_that_holds_no_messages_is_an_ordinary_prompt():
    text = '[{"name": "Ada", "role": "chair"}]'
    assert grpo_text({"input": text, "output": 1})[0] == f"user:{text}</s>assistant:"


@pytest.mark.parametrize(
    ("reward_model", "cause"),
    [
        ({"ground_truth": ""}, "reward_model.ground_truth is empty"),
        (None, "reward_model is empty"),
        ({"truth": "1"}, "no column reward_model.ground_truth; reward_model has only 'truth'"),
        ('{"ground_truth": "1"}', "reward_model holds a single value"),
    ],
)
def test_a_missing_nested_answer_is_told_from_an_empty_one(reward_model, cause):
    row = {"prompt": "Hi", "reward_model": reward_model}
    with pytest.raises(UserError, match=cause):
        grpo_text(row, output_key="reward_model.ground_truth")


@pytest.mark.parametrize(
    ("name", "good", "blank"),
    [
        ("DeepScaler", {"problem": "q", "answer": "1"}, {"answer": " "}),
        ("GSM8K", {"question": "q", "answer": "#### 1"}, {"answer": "So.\n#### "}),
        ("DAPOMath17K", {"prompt": "q", "reward_model": {"ground_truth": 1}}, {"reward_model": {}}),
    ],
)
def test_a_named_set_drops_and_counts_a_few_blank_answers(name, good, blank, caplog):
    chat = chat_with(PLAIN)
    kept = prompts([good, good | blank, good], chat, dataset_name=name)
    assert [prompt.answer for prompt in kept] == ["1", "1"]
    assert "dropped 1 of 3 rows whose answer is blank" in caplog.text
    with pytest.raises(UserError, match=r"line 2: .*Of 3 rows, 2 have a blank answer"):
        prompts([good, good | blank, good | blank], chat, dataset_name=name)


def test_sft_drops_a_named_sets_blank_answers_too(caplog):
    rows = [{"context": "c", "question": "q", "answers": {"text": text}} for text in (["a"], [])]
    assert len(sft_texts(rows, dataset_name="squad")) == 1
    assert "dropped 1 of 2 rows whose answer is blank" in caplog.text


@pytest.mark.parametrize("replies", [["It is 42."], ["Well.", "It is 42."]])
def test_a_solution_stays_out_of_the_prompt_and_is_counted(replies, caplog):
    row = {"input": [user("6*7?"), *map(assistant, replies)], "output": "42"}
    assert grpo_text(row) == ("user:6*7?</s>assistant:", "42")
    assert (
        "1 of 1 rows out of the prompt" in caplog.text and "continue_final_message" in caplog.text
    )


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Hi", "completion": "Yo"},
        {"prompt": "Hi", "output": "Yo"},
        {"prompt": HI_YO[:1], "completion": HI_YO[1:]},
        {"conversations": SHAREGPT},
    ],
)
def test_a_complete_conversation_comes_before_a_text(row):
    assert sft_text(row | {"text": "source: quiz 7"}) == sft_text({"messages": HI_YO})


def test_a_text_comes_before_a_conversation_with_no_reply():
    assert sft_text({"conversations": SHAREGPT[:1], "text": "Hi"}) == sft_text({"text": "Hi"})
