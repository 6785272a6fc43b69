"""These tests parse replies, with small templates that write calls as the real families' do."""

import random
from pathlib import Path

import pytest

from nemo_rl.data.chat.reply_parser import ParsedReply
from tests.parsing import ARGUMENTS, CALL, GOOD, TOOLS, chat_and_parser
from tests.rendering import PLAIN, THINKING, assistant, call, message, user

SMOLLM2_TOOLS = (Path(__file__).parents[2] / "examples/templates/smollm2_tools.jinja").read_text()


def writing(calls):
    """Return a template that writes a message's `calls` in this way."""
    return (
        "{{ tools | tojson if tools }}{% for m in messages %}{{ m.role }}:{{ m.content }}"
        "{% if m.tool_calls %}{% set calls = m.tool_calls | map(attribute='function') | list %}"
        f"{calls}"
        "{% endif %}</s>{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
    )


HERMES = writing("{% for c in calls %}<tool_call>\n{{ c | tojson }}\n</tool_call>\n{% endfor %}")
XML = writing(
    "{% for c in calls %}<tool_call>\n<function={{ c.name }}>\n"
    "{% for key, value in c.arguments | items %}<parameter={{ key }}>\n"
    "{{ value | tojson if value is iterable and value is not string else value }}\n</parameter>\n"
    "{% endfor %}</function>\n</tool_call>{% endfor %}"
)
GLM = writing(
    "{% for c in calls %}<tool_call>{{ c.name }}{{ '\\n' }}"
    "{% for key, value in c.arguments | items %}<arg_key>{{ key }}</arg_key>{{ '\\n' }}"
    "<arg_value>{{ value if value is string else value | tojson }}</arg_value>{{ '\\n' }}"
    "{% endfor %}</tool_call>{% endfor %}"
)
MINIMAX = writing(
    '<minimax:tool_call>\n{% for c in calls %}<invoke name="{{ c.name }}">\n'
    '{% for key, value in c.arguments | items %}<parameter name="{{ key }}">'
    "{{ value if value is string else value | tojson }}</parameter>\n"
    "{% endfor %}</invoke>\n{% endfor %}</minimax:tool_call>"
)
LLAMA = writing("{{ {'name': calls[0].name, 'parameters': calls[0].arguments} | tojson }}")
NEMOTRON = writing("<TOOLCALL>{{ calls | tojson }}</TOOLCALL>")
TEMPLATES = {"hermes": HERMES, "xml": XML, "llama": LLAMA, "nemotron": NEMOTRON}
TEMPLATES |= {"minimax": MINIMAX, "mistral": writing("[TOOL_CALLS] {{ calls | tojson }}")}
TEMPLATES |= {"glm4.5": GLM, "glm4.7": GLM.replace("{{ '\\n' }}", "")}
for version, call_id in {"mistral-args": "", "mistral-id": "[CALL_ID]a1"}.items():
    one = "[TOOL_CALLS]{{ c.name }}" + call_id + "[ARGS]{{ c.arguments | tojson }}"
    TEMPLATES[version] = writing("{% for c in calls %}" + one + "{% endfor %}")
TEMPLATES["gemma4"] = (
    "{% macro show(v) %}{% if v is string %}<|\"|>{{ v }}<|\"|>{% elif v is mapping %}{{ '{' }}"
    "{% for key, it in v | items %}{{ key }}:{{ show(it) }}{{ ',' if not loop.last }}{% endfor %}}"
    "{% elif v is sequence %}[{% for it in v %}{{ show(it) }}{{ ',' if not loop.last }}"
    "{% endfor %}]{% else %}{{ v | lower if v is boolean else v }}{% endif %}{% endmacro %}"
) + writing(
    "{% for c in calls %}<|tool_call>call:{{ c.name }}{{ show(c.arguments) }}<tool_call|>"
    "{% endfor %}"
)
for version, form in {
    "deepseek-v3.1": "{{ c.name }}<|tool_sep|>{{ c.arguments | tojson }}",
    "deepseek-v3": "function<|tool_sep|>{{ c.name }}\n```json\n{{ c.arguments | tojson }}\n```",
}.items():
    listed = "{% for c in calls %}<|tool_call_begin|>" + form + "<|tool_call_end|>{% endfor %}"
    listed = f"<|tool_calls_begin|>{listed}<|tool_calls_end|>".replace("_", "\u2581")
    TEMPLATES[version] = writing(listed.replace("<|", "<\uff5c").replace("|>", "\uff5c>"))


def parsed(reply, template=HERMES, context="assistant:", tools=TOOLS, stop=(), special=()):
    chat, parser = chat_and_parser(template, special)
    return parser.parse(*chat.encode([context, reply]), tools, stop)


@pytest.mark.parametrize("name", [*TEMPLATES, "smollm2"])
def test_the_calls_that_a_template_writes_are_read_back(name):
    template = TEMPLATES.get(name, SMOLLM2_TOOLS)
    special = ("<|im_start|>", "<|im_end|>") if name == "smollm2" else ()
    chat, parser = chat_and_parser(template, special)
    calls = [call(ARGUMENTS, "f"), call({}, "g")][: 1 if name == "llama" else 2]
    content = "" if name == "llama" else "Let me see."
    messages = [user("q"), assistant(content, tool_calls=calls)]
    prompt = chat.template.render(messages[:1], "", True, {"tools": TOOLS})
    reply = chat.template.render(messages, "", False, {"tools": TOOLS}).removeprefix(prompt)
    result = parsed(reply, template, prompt, special=special)
    assert parser.why_no_tools is None
    # Unlike the values themselves, their texts tell False from 0.
    assert repr(result) == repr(ParsedReply(content, "", [each["function"] for each in calls]))


def test_the_name_of_gemmas_channel_is_no_part_of_the_reasoning():
    assert parsed("<|channel>thought\nWell.\n<channel|>4") == ParsedReply("4", "Well.")


def test_tags_that_are_special_tokens_still_mark_a_call():
    assert parsed(f"{GOOD}</s>", special=("<tool_call>", "</tool_call>")).calls == [CALL]


@pytest.mark.parametrize(
    ("template", "reason"),
    [
        (PLAIN, "does not show tools to the model"),
        (None, "does not show tools to the model"),
        (THINKING, "writes a tool call as 'probe(word=a bcount=3)</s>', which is none of"),
        (writing("CALL{{ {'name': 'probe', 'parameters': calls[0].arguments} | tojson }}"), "CALL"),
        ("{{ raise_exception('no tools here') if tools }}" + PLAIN, "no tools here"),
    ],
    ids=["no tools", "no template", "unknown", "unknown prefix", "refusing"],
)
def test_a_template_without_a_known_format_is_explained(template, reason):
    why = chat_and_parser(template)[1].why_no_tools
    assert reason in why and "policy.tokenizer.chat_template" in why


@pytest.mark.parametrize(
    ("name", "reply", "reason"),
    [
        ("hermes", GOOD.removesuffix("</tool_call>"), "needs one </tool_call>"),
        ("hermes", GOOD.removeprefix("<tool_call>"), "needs one </tool_call>"),
        ("hermes", f"{GOOD}<tool_call>{{", "needs one </tool_call>"),
        ("hermes", GOOD.replace("1", "one"), "not valid JSON (Expecting value"),
        ("hermes", GOOD.replace("1", "9" * 5000), "not valid JSON"),
        ("hermes", GOOD.replace("1", "[" * 20_000), "not valid JSON"),
        ("hermes", GOOD.replace("1", "[" * 40 + "]" * 40), "nested more than 32"),
        ("hermes", GOOD.replace("1", "NaN"), "NaN"),
        ("hermes", GOOD.replace("1", r'"\ud800"'), "surrogate"),
        ("hermes", GOOD.replace("arguments", "args"), 'an object of "arguments"'),
        ("hermes", GOOD.replace('"f"', "7"), 'needs a "name"'),
        ("hermes", "<tool_call></tool_call>", 'needs a "name"'),
        ("xml", GOOD, "tags do not match"),
        ("xml", "<tool_call><function=f><parameter=count>1</function></tool_call>", "do not match"),
        (
            "xml",
            "<tool_call><function=f><parameter=a>1<parameter=b>2</parameter></function></tool_call>",
            "do not match",
        ),
        ("glm4.5", GOOD, "is not a name with pairs"),
        ("glm4.7", "<tool_call>f<arg_key>count</arg_key><arg_value>1</tool_call>", "with pairs"),
        ("gemma4", '<|tool_call>call:f{code:<|"|>a}<tool_call|>', "lacks its closing"),
        ("llama", '{"name": "f", "param', "not valid JSON"),
        ("llama", '{"name": "f", "parameters": {}}; {"name": "f"}', "nothing else in the reply"),
        ("minimax", '<minimax:tool_call><invoke name="f"></minimax:tool_call>', "do not match"),
        ("mistral", '[TOOL_CALLS] [{"name": "f", "arguments": {}}', "not valid JSON"),
        ("nemotron", '<TOOLCALL>{"name": "f", "arguments": {}}</TOOLCALL>', "not a list"),
    ],
    ids=lambda value: value[:30],
)
def test_a_malformed_call_is_no_call_and_the_model_is_told_why(name, reply, reason):
    result = parsed(reply, TEMPLATES[name])
    assert (result.content, result.calls) == (reply, []) and reason in result.malformed


def test_an_answer_in_json_is_not_taken_for_a_call_of_llama():
    answer = '{"name": "Ada", "born": 1815}'
    assert parsed(answer, LLAMA) == ParsedReply(answer)
    assert parsed('{"name": "g", "parameters": {}}', LLAMA).calls == [
        {"name": "g", "arguments": {}}
    ]


@pytest.mark.parametrize(
    ("context", "reply", "expected"),
    [
        ("assistant:", " plain\n</s>", ParsedReply(" plain\n")),
        ("assistant:", f"<think>\nso\n</think>\n\n{GOOD}", ParsedReply("", "so", [CALL])),
        ("assistant:", f"<think>{GOOD}</think>\n\n  no", ParsedReply("  no", GOOD)),
        ("assistant:<think>\n", f"{GOOD}</think>no", ParsedReply("no", GOOD)),
        ("assistant:<think>\n", GOOD, ParsedReply("", GOOD)),
        ("user:<think></s>assistant:", GOOD, ParsedReply("", "", [CALL])),
    ],
)
def test_reasoning_is_separated_and_holds_no_calls(context, reply, expected):
    assert parsed(reply, context=context) == expected


def test_without_tools_a_call_is_only_text():
    assert parsed(f"<think>so</think>{GOOD}", tools=None) == ParsedReply(GOOD, "so")


def test_the_text_from_the_first_stop_string_on_is_dropped():
    assert parsed(f"{GOOD} a STOP b END <tool_call>", stop=["END", "STOP"]) == (
        ParsedReply("a", "", [CALL])
    )
    assert parsed("so</think>a\nb", context="assistant:<think>\n", stop=["\n"]).content == "a"


@pytest.mark.parametrize("name", TEMPLATES)
def test_no_ids_make_the_parser_raise(name):
    chat, parser = chat_and_parser(TEMPLATES[name])
    messages = [user("q"), assistant("", tool_calls=[call(ARGUMENTS, "f")])]
    (valid,) = chat.encode([chat.render(messages, "", False).partition("assistant:")[2]])
    draw, outcomes = random.Random(0), set()
    for _ in range(200):
        ids = list(valid)
        for _ in range(draw.randrange(4)):
            start = draw.randrange(len(ids))
            others = draw.choices([*range(270), -1, 2**40], k=draw.randrange(3))
            ids[start : start + draw.randrange(5)] = others
        result = parser.parse([-1, 2**40], ids, TOOLS)
        outcomes.add((bool(result.calls), bool(result.malformed)))
    assert {(True, False), (False, True)} <= outcomes and (True, True) not in outcomes


def test_smollm2s_tool_template_writes_a_plain_conversation_in_chatml():
    chat, _ = chat_and_parser(SMOLLM2_TOOLS, ("<|im_start|>", "<|im_end|>"))
    default = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"
    for system in ([], [message("system", "Be brief.")]):
        assert chat.render([*system, user("a"), assistant("b"), user("c")], "") == (
            f"<|im_start|>system\n{'Be brief.' if system else default}<|im_end|>\n"
            "<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\nb<|im_end|>\n"
            "<|im_start|>user\nc<|im_end|>\n<|im_start|>assistant\n"
        )
