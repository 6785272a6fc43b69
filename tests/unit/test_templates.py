"""Tools, calls and reasoning reach a template in the form that it takes, or the row is refused."""

import json

import pytest

from nemo_rl.errors import UserError
from tests.rendering import (
    CUTTING,
    ESCAPING,
    PLAIN,
    THINKING,
    TOOLS,
    WEATHER,
    assistant,
    call,
    grpo_text,
    message,
    sft_text,
    user,
)

OSLO = {"city": "Oslo"}
FLAT_CALL = {"name": "weather", "arguments": OSLO}


@pytest.mark.parametrize(
    "reply",
    [
        assistant("", tool_calls=[call(OSLO)]),
        assistant(None, tool_calls=[call('{"city":"Oslo"}')]),
        assistant([], tool_calls=json.dumps([call(json.dumps(OSLO))])),
        assistant(None, tool_calls=[FLAT_CALL]),
        assistant(None, tool_calls=[{"name": "weather", "parameters": OSLO}]),
        assistant(None, tool_calls=[{"function": FLAT_CALL}]),
        assistant(None, function_call=call(json.dumps(OSLO))["function"]),
        {"from": "function_call", "value": json.dumps(FLAT_CALL)},
    ],
)
@pytest.mark.parametrize(
    ("template", "written", "result"),
    [
        (THINKING, "weather(city=Oslo)", "dry"),
        (ESCAPING, 'weather{"city": "Oslo"}', '"dry"'),
        (CUTTING, 'function weather{"city": "Oslo"}', "dry"),
    ],
    ids=["thinking", "escaping", "cutting"],
)
def test_every_spelling_of_a_call_is_written_alike(reply, template, written, result):
    answer = assistant("No.", tool_calls=[])
    text = sft_text(
        {"messages": [user("Rain?"), reply, message("observation", "dry"), answer]}, template
    )
    assert text == f"user:Rain?</s>«assistant:{written}</s>»tool:{result}</s>«assistant:No.</s>»"


def test_sharegpts_text_and_calls_in_succession_are_one_reply():
    calls = [{"from": "function_call", "value": json.dumps(FLAT_CALL)}] * 2
    row = {"conversations": [user("Rain?"), {"from": "gpt", "value": "Look. "}, *calls]}
    assert sft_text(row, THINKING).endswith(f"«assistant:Look. {'weather(city=Oslo)' * 2}</s>»")


@pytest.mark.parametrize(
    "columns",
    [
        {"tools": TOOLS},
        {"tools": json.dumps(TOOLS)},
        {"tools": [json.dumps(TOOLS[0])]},
        {"tools": "", "functions": [WEATHER]},
        {"functions": [WEATHER | {"parameters": json.dumps(WEATHER["parameters"])}]},
    ],
)
def test_every_spelling_of_the_tools_reaches_sft_and_grpo(columns):
    row, prompt = (
        {"input": "Rain?", "output": "No.", **columns},
        f"{json.dumps(TOOLS)}user:Rain?</s>",
    )
    assert sft_text(row, THINKING) == f"{prompt}«assistant:No.</s>»"
    assert grpo_text(row, THINKING) == (f"{prompt}assistant:", "No.")


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning", "thinking"])
@pytest.mark.parametrize(
    ("template", "written"),
    [
        (THINKING, "<think>7*6</think>42"),
        (THINKING.replace("reasoning_content", "thinking"), "<think>7*6</think>42"),
        (CUTTING, "<think>\n7*6\n</think>\n\n42"),
    ],
    ids=["reasoning_content", "thinking", "cutting"],
)
def test_the_last_replys_reasoning_is_trained_and_an_earlier_ones_is_counted(
    field, template, written, caplog
):
    turns = [
        user("a"),
        assistant("b", **{field: "hm"}),
        user("c"),
        assistant("42", **{field: "7*6"}),
    ]
    text = sft_text({"messages": turns}, template)
    assert text == f"user:a</s>«assistant:b</s>»user:c</s>«assistant:{written}</s>»"
    assert "leaves out the reasoning before the last user message in 1 of 1 rows" in caplog.text


@pytest.mark.parametrize(
    ("content", "written"),
    [("<think>7*6</think>42", "<think>7*6</think>42"), ("7*6</think>42", "<think>\n7*6</think>42")],
)
def test_reasoning_is_trained_under_a_template_that_would_cut_it(content, written, caplog):
    text = sft_text({"input": "6*7?", "output": content}, CUTTING)
    assert text == f"user:6*7?</s>«assistant:{written}</s>»" and not caplog.text


@pytest.mark.parametrize(
    ("template", "middle", "part"),
    [
        (PLAIN, assistant("", tool_calls=[call(OSLO)]), "the tool call of message 2"),
        (None, assistant("", tool_calls=[call(OSLO)]), "the tool call of message 2"),
        (CUTTING, assistant("Look.", tool_calls=[call(OSLO)]), "the tool call of message 2"),
        (ESCAPING, assistant("", tool_calls=[call(OSLO)] * 2), "the tool call of message 2"),
        (ESCAPING, assistant("weather", tool_calls=[call(OSLO)]), "the content of message 2"),
        (PLAIN, assistant("b", reasoning="a"), "the reasoning of message 2"),
        (None, assistant("b", reasoning="a"), "the reasoning of message 2"),
        (THINKING, message("critic", "a"), r"the content of message 2 \(from 'critic'\)"),
        (PLAIN.replace("content", "content.split('|')[-1]"), assistant("a|b"), "the content of"),
    ],
    ids=range(9),
)
def test_a_part_that_the_template_leaves_out_is_refused(template, middle, part):
    row = {"messages": [user("a"), middle, message("tool", "b"), assistant("c")]}
    for read in (sft_text, grpo_text):
        with pytest.raises(UserError, match=f"line 1: .*chat template (leaves out|writes) {part}"):
            read(row, template)


def test_a_tool_result_that_the_template_writes_inside_a_reply_is_refused():
    template = (
        "{% for m in messages if m.role != 'tool' %}{{ m.tool_calls | tojson if m.tool_calls }}"
        "{% for result in messages if m.tool_calls and result.role == 'tool' %}{{ result.content }}"
        "{% endfor %}{{ m.content }}</s>{% endfor %}"
    )
    reply = assistant("Look.", tool_calls=[call(OSLO)])
    with pytest.raises(UserError, match="writes a tool's result ahead of the content of message 2"):
        sft_text({"messages": [user("a"), reply, message("tool", "dry")]}, template)


def test_tools_that_the_template_leaves_out_are_refused_unless_the_system_prompt_has_them():
    row = {"input": "Rain in the weather?", "output": "No.", "tools": TOOLS}
    with pytest.raises(UserError, match="leaves out the tool 'weather'"):
        grpo_text(row)
    assert json.dumps(TOOLS) in grpo_text(row | {"system": json.dumps(TOOLS)})[0]


def test_sft_needs_the_tools_in_the_text_only_if_a_reply_calls_one(caplog):
    row = {"messages": [user("Hi"), assistant("Yo")], "tools": json.dumps(TOOLS)}
    assert sft_text(row) == "user:Hi</s>«assistant:Yo</s>»"
    assert "leaves out the tools of 1 of 1 rows, whose replies call none" in caplog.text
    row["messages"][1] = assistant(None, tool_calls=[call(OSLO)])
    with pytest.raises(UserError, match="leaves out the tool 'weather'"):
        sft_text(row, ESCAPING)


def test_fields_and_variables_that_the_template_ignores_are_counted(caplog):
    turns = [user("a", **{"na{me}": "Ada"}), assistant("b", id="1", refusal=None)]
    sft_text({"messages": turns, "chat_template_kwargs": {"effort": "low"}})
    assert [text.partition(": ")[2] for text in caplog.messages] == [
        "1 of 1 rows have the message field 'na{me}', which the template ignores",
        "1 of 1 rows have the template variable 'effort', which the template ignores",
    ]


@pytest.mark.parametrize("variables", [{"enable_thinking": False}, '{"enable_thinking": false}'])
def test_a_rows_variables_reach_the_template(variables):
    row = {"input": "a", "output": "b", "chat_template_kwargs": variables}
    assert grpo_text(row, THINKING)[0] == "user:a</s>assistant:<think></think>"
    assert sft_text(row, "{{ enable_thinking }}" + PLAIN).startswith("Falseuser:a")


@pytest.mark.parametrize(
    ("reply", "columns", "cause"),
    [
        (assistant("", tool_calls=[call("{city")]), {}, "`arguments` .* must be valid JSON"),
        (assistant("", tool_calls=[call("[1]")]), {}, "must be a JSON object"),
        (assistant("", tool_calls=[{"name": "f", "args": OSLO}]), {}, r"it has only \['args'\]"),
        (assistant("", tool_calls=[{"arguments": OSLO}]), {}, "a tool call needs a name"),
        (assistant("b", reasoning="c", thinking="d"), {}, "reasoning and thinking differ"),
        (assistant("b"), {"tools": "weather"}, "tools is text, so it must be valid JSON"),
        (assistant("b"), {"tools": [1]}, "tools must list JSON schemas"),
        (assistant("b"), {"chat_template_kwargs": {"chat_template": "a"}}, "cannot set chat_temp"),
    ],
)
def test_a_broken_call_or_schema_is_refused(reply, columns, cause):
    with pytest.raises(UserError, match=f"line 1: .*{cause}"):
        sft_text({"messages": [user("a"), reply], **columns}, THINKING)


@pytest.mark.parametrize("template", [PLAIN, THINKING, ESCAPING, CUTTING], ids=range(4))
@pytest.mark.parametrize("prefill", ["So <think>", "It is ", "<think>\nSo", "<think>a</think>b"])
def test_a_prefill_is_continued_as_it_stands(template, prefill):
    row = {"input": [user("6*7?"), assistant(prefill)], "output": "42"}
    prompt = grpo_text(row, template, continue_final_message=True)
    assert prompt == (f"user:6*7?</s>assistant:{prefill}", "42")


def test_a_prefill_is_never_the_answer_and_rows_need_not_have_one():
    assert grpo_text({"input": "a", "output": "1"}, continue_final_message=True)[0].endswith(
        "</s>assistant:"
    )
    with pytest.raises(UserError, match="there is no column output"):
        grpo_text({"messages": [user("a"), assistant("b")]}, continue_final_message=True)


@pytest.mark.parametrize("by_tokenizer", [False, True])
@pytest.mark.parametrize("by_template", [False, True])
def test_sft_starts_with_bos_only_where_grpo_does(by_tokenizer, by_template):
    row, template = {"input": "a", "output": "b"}, "{{ bos_token }}" * by_template + PLAIN
    start = "<s>user:" if by_tokenizer or by_template else "user:"
    assert grpo_text(row, template, by_tokenizer)[0].startswith(start)
    assert sft_text(row, template, adds_bos=by_tokenizer).startswith(start)
    assert sft_text(row, template, data={"add_bos": True}).startswith("<s>user:")
