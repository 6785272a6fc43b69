"""These tests read replies in gpt-oss's format, with a small template that writes it."""

import pytest

from nemo_rl.data.chat import harmony
from nemo_rl.data.chat.contexts import starts_with
from nemo_rl.data.chat.reasoning import ReplyDecoder, after_reasoning
from nemo_rl.data.chat.reply_parser import ParsedReply
from tests.parsing import CALL, TOOLS, chat_and_parser
from tests.rendering import assistant, call, user

TEMPLATE = (
    "{{ tools | tojson if tools }}{% for m in messages %}<|start|>{{ m.role }}"
    "{% if m.thinking and (m.tool_calls or loop.last) %}"
    "<|channel|>analysis<|message|>{{ m.thinking }}<|end|><|start|>assistant{% endif %}"
    "{% if m.tool_calls %}{% set c = m.tool_calls[0].function %} to=functions.{{ c.name }}"
    "<|channel|>commentary json<|message|>{{ c.arguments | tojson }}<|call|>"
    "{% else %}{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>{{ m.content }}<|end|>"
    "{% endif %}{% endfor %}{{ '<|start|>assistant' if add_generation_prompt }}"
)
PROMPT = "<|start|>user<|message|>q<|end|><|start|>assistant"
THOUGHT = "<|channel|>analysis<|message|>Is it 3?<|end|><|start|>assistant"
CALLING = '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"count": 1}<|call|>'


@pytest.fixture(scope="module")
def both():
    return chat_and_parser(TEMPLATE, (*sorted(harmony.TAGS), "<|return|>"))


def decoded(chat, reply, prompt=PROMPT):
    context, tokens = chat.encode([prompt, reply])
    return ReplyDecoder(chat).decode(context, [tokens])[0]


@pytest.mark.parametrize(
    ("prefill", "reply", "text"),
    [
        ("", f"{THOUGHT}<|channel|>final<|message|>4<|return|>", "<think>Is it 3?</think>4"),
        ("", "<|channel|>analysis<|message|>Is it 3", "<think>Is it 3"),
        ("", f"{THOUGHT}<|channel|>fin", "<think>Is it 3?</think>"),
        ("", "no header<|return|>", "no header"),
        ("<|channel|>final<|message|>It is", " 4<|return|>", " 4"),
        ("<|channel|>analysis<|message|>Is", " it 3", "<think> it 3"),
    ],
)
def test_rewards_can_tell_the_reasoning_from_the_answer(both, prefill, reply, text):
    assert decoded(both[0], reply, PROMPT + prefill) == text


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (THOUGHT + CALLING, ParsedReply("", "Is it 3?", [CALL])),
        (
            ' to=functions.f<|channel|>commentary json<|message|>{"count": 1}<|call|>',
            ParsedReply("", "", [CALL]),
        ),
        (
            f"{THOUGHT}<|channel|>final<|message|>Wait.<|end|><|start|>assistant{CALLING}",
            ParsedReply("", "Is it 3?\nWait.", [CALL]),
        ),
        (CALLING.replace('"count": 1', ""), ParsedReply("", "", [CALL | {"arguments": {}}])),
        ("<|channel|>final<|message|>Use to=functions.f", ParsedReply("Use to=functions.f")),
    ],
)
def test_a_call_is_read_wherever_its_header_names_the_recipient(both, reply, expected):
    chat, parser = both
    assert parser.parse(*chat.encode([PROMPT, reply]), TOOLS) == expected


@pytest.mark.parametrize("reply", [CALLING.removesuffix("<|call|>"), CALLING.replace("}", "")])
def test_a_call_that_is_cut_off_or_not_json_is_malformed(both, reply):
    chat, parser = both
    result = parser.parse(*chat.encode([PROMPT, reply]), TOOLS)
    assert result.malformed and not result.calls


def test_reasoning_stays_in_the_history_only_before_a_call(both):
    chat, _ = both
    text = decoded(chat, THOUGHT + CALLING)
    thought = ReplyDecoder(chat).as_in_template(text.removesuffix(after_reasoning(text)))
    calling = assistant("", reasoning_content="Is it 3?", tool_calls=[call({"count": 1}, "f")])
    for reply, is_kept in ((calling, True), (assistant("<think>Is it 3?</think>4"), False)):
        history = chat.render(chat.template.as_served([user("q"), reply, user("r")]), "")
        assert starts_with(history, len(PROMPT), thought) == ("Is it 3?" in history) == is_kept
