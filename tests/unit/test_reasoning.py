"""Rewards can tell a model's reasoning from its answer, wherever the reasoning was opened."""

import string

import pytest
from tokenizers import AddedToken

from fixtures import tiny
from nemo_rl.config.policy import TokenizerConfig
from nemo_rl.data.chat.reasoning import ReplyDecoder, after_reasoning
from nemo_rl.data.chat.tokenizer import ChatTokenizer
from nemo_rl.environments import Observation
from nemo_rl.environments.types import Score
from tests.episodes import Game, collect

TURNS = "{% for m in messages %}<s>{{ m.role }}:{{ m.content }}</s>{% endfor %}"


@pytest.fixture(params=["text", "added", "special"])
def chat_with(request, tmp_path):
    """The tags are spelled in characters, or are tokens of their own, or are special tokens."""

    def build(opening, has_template=True):
        prompting = "{% if add_generation_prompt %}{{ '<s>assistant:" + opening + "' }}{% endif %}"
        tokenizer = tiny.tokenizer(template=TURNS + prompting if has_template else None)
        tokenizer.add_tokens([*string.punctuation])
        if request.param != "text":
            special = request.param == "special"
            tokenizer.add_tokens(
                [AddedToken(tag, special=special) for tag in ("<think>", "</think>")]
            )
        tokenizer.save_pretrained(tmp_path)
        return ChatTokenizer(tmp_path, TokenizerConfig())

    return build


def tokens_of(chat, text):
    return chat.tokenizer.encode(text, add_special_tokens=False)


@pytest.mark.parametrize(
    ("opening", "question", "prefill", "start"),
    [
        ("<think>\\n", "q", "", "<think>\n"),
        ("<think>\\n", "q </think>", "", "<think>\n"),
        ("<think>\\n\\n</think>\\n\\n", "q", "", ""),
        ("", "reason after <think>", "", ""),
        ("", "q", "well <think> first", "<think> "),
        ("", "q", "<think>a</think> so", ""),
        ("<think></think>", "q <think>", "<think>", "<think>"),
    ],
)
def test_a_reply_starts_with_the_tag_that_its_own_turn_left_open(
    chat_with, opening, question, prefill, start
):
    chat = chat_with(opening)
    prompt = chat.render([{"role": "user", "content": question}], "") + prefill
    replies = [tokens_of(chat, reply) for reply in ("7", "6</think> 7</s>", "<think>6")]
    texts = ReplyDecoder(chat).decode(tokens_of(chat, prompt), replies)
    assert texts == [f"{start}7", f"{start}6</think> 7", f"{start}<think>6"]


def test_without_a_template_only_a_tag_that_ends_the_prompt_opens_reasoning(chat_with):
    chat = chat_with("", has_template=False)
    for prompt, text in [("use <think> tags: q", "7"), ("q assistant: <think>", "<think>7")]:
        assert ReplyDecoder(chat).decode(tokens_of(chat, prompt), [tokens_of(chat, "7")]) == [text]


@pytest.mark.parametrize(("opening", "start"), [("<think>", "<think>"), ("", "")])
def test_every_turn_of_a_conversation_shows_its_environment_the_open_tag(chat_with, opening, start):
    game = Game(*[Score(0, None, [Observation("no <think>")])] * 3)
    chat = chat_with(opening)
    (rollout,) = collect(chat, [tokens_of(chat, "6</think>7</s>")] * 3, game, max_turns=3)
    assert [call[1] for call in game.calls if call[0] == "step"] == [f"{start}6</think>7"] * 3
    assert rollout.text.startswith(f"{start}6</think>7")


@pytest.mark.parametrize(
    ("response", "rest"),
    [
        ("7", "7"),
        ("<think>6</think>7", "7"),
        ("6</think>7", "7"),
        ("<think>6", ""),
        ("<think>5</think>6<think>7", ""),
        ("<think>5</think>6<think>7</think>8", "8"),
        ("[THINK]6[/THINK]7", "7"),
        ("<|channel>thought\n6", ""),
    ],
)
def test_only_what_follows_the_last_closed_block_is_left(response, rest):
    assert after_reasoning(response) == rest
