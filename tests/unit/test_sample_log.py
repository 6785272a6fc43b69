"""These tests check what a logged sample holds, and how its tokens are decoded and saved."""

import json
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from fixtures import tiny
from nemo_rl.batch.images import Image
from nemo_rl.data.chat.token_texts import TokenTexts
from nemo_rl.data.prompts import Prompt
from nemo_rl.environments.failures import score_of_exception
from nemo_rl.environments.types import Score
from nemo_rl.generation.engine import Response
from nemo_rl.rollouts.records import sample_records
from nemo_rl.rollouts.tracebacks import TracebackLog
from nemo_rl.rollouts.types import Rollout, Turn, report_errors
from nemo_rl.tracking.console import ConsoleSink
from nemo_rl.tracking.sinks import FileSink, SampleLog
from nemo_rl.tracking.token_log import load_token_logs
from nemo_rl.tracking.wandb_sink import _table_row
from tests.functional.command import read_lines

TOKENIZER = tiny.tokenizer()
TEXTS = TokenTexts(TOKENIZER)


def ids(text):
    return np.array(TOKENIZER.encode(text, add_special_tokens=False), np.int32)


def rollout(*turns, question="q", score=None):
    """Each turn is an observation and a reply. A reply's nth token has a log-probability of -n."""
    tokens = ids(f"<s>u:{question}")
    prompt = Prompt(tokens, question, "7", "mine", "sums.jsonl, line 3", source="sums")
    made = []
    for seen, said in turns:
        logprobs = -np.arange(1, len(ids(said)) + 1, dtype=np.float32)
        observed, parent = (ids(seen), len(made) - 1) if made else (tokens, None)
        made.append(Turn(observed, Response(ids(said), logprobs, False), parent=parent))
    return Rollout(prompt, made, "text", score or Score(1.0), False, 0)


def test_a_record_holds_the_rendered_prompt_its_origin_each_turn_and_each_reward(tmp_path):
    score = Score(0.5, terms={"right": 1.0, "brief": None}, extras={"right/steps": 2})
    conversation = rollout(("", "ab</s>"), ("u:7", "c"), score=score)
    FileSink(tmp_path).log(1, {}, {"val": SampleLog.of(sample_records([conversation], 1, TEXTS))})
    assert read_lines(tmp_path / "val_data_step1.jsonl") == [
        {
            "prompt": "q",
            "response": "text",
            "answer": "7",
            "environment": "mine",
            "reward": 0.5,
            "reward_error": None,
            "response_tokens": 4,
            "turns": 2,
            "truncated": False,
            "rewards": {"right": 1.0, "brief": None},
            "reward_metrics": {"right/steps": 2},
            "reward_notes": {},
            "unscored": False,
            "source": "sums",
            "row": "sums.jsonl, line 3",
            "group": 0,
            "rendered_prompt": "<s>u:q",
            "transcript": [
                {"role": "assistant", "text": "ab</s>", "tokens": 3},
                {"role": "environment", "text": "u:7", "tokens": 3},
                {"role": "assistant", "text": "c", "tokens": 1},
            ],
        }
    ]
    (log,) = load_token_logs(tmp_path / "val_tokens_step1.npz")
    assert log.text_lengths.tolist() == [1, 1, 4, 1] and log.trainer_logprobs is None
    assert log.generator_logprobs.tolist() == [-1, -2, -3, -1]


def test_each_sample_gets_its_own_group_and_trainer_logprobs_until_a_restart(tmp_path):
    replies = zip("xxyy", ["a", "abc", "ab", "a"], strict=True)
    rollouts = [rollout(("", reply), question=question) for question, reply in replies]
    records = sample_records(rollouts, 2, TEXTS)
    found = [(record["group"], record["rendered_prompt"]) for record in records]
    assert found == [(0, "<s>u:x"), (0, "<s>u:x"), (1, "<s>u:y"), (1, "<s>u:y")]
    sink = FileSink(tmp_path)
    sink.log(1, {}, {"train": SampleLog.of(records).with_trainer_logprobs(np.arange(7.0))})
    logs = load_token_logs(tmp_path / "train_tokens_step1.npz")
    assert [log.trainer_logprobs.tolist() for log in logs] == [[0], [1, 2, 3], [4, 5], [6]]
    sink.rewind(1)
    assert [path.name for path in tmp_path.iterdir()] == ["metrics.jsonl"]


def test_the_tokens_of_an_image_are_logged_as_one_tag():
    plain = rollout(("", "a"), question="1xxxx2yy3")
    images = [Image(4, (2, 2), b"", None), Image(9, (1, 2), b"", None)]
    with_images = replace(plain, turns=[plain.turns[0]._replace(images=images)])
    (record,) = sample_records([with_images], 1, TEXTS)
    assert record["rendered_prompt"] == "<s>u:1<image>2<image>3"


def test_a_rewards_error_is_logged_without_its_secret(monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", "sk-planted-value")
    failed = rollout(("", "a"), score=Score(0, "401 for sk-planted-value"))
    assert sample_records([failed], 1, TEXTS)[0]["reward_error"] == "401 for <hidden>"


@pytest.mark.parametrize("padding", [0, 600])
def test_a_reply_that_a_rewards_error_quotes_cannot_steer_the_terminal(caplog, padding):
    error = ValueError("cannot parse \x1b]0;title\x07\r\x9b2J é" + " x" * padding)
    failed = rollout(("", "a"), score=score_of_exception(error))
    TracebackLog().show_if_new(failed.score.traceback, failed.prompt)
    report_errors([failed, rollout(("", "b"))])
    assert [r"\x1b]0;title\x07\r\x9b2J é" in message for message in caplog.messages] == [True] * 2


def test_wandb_gets_a_column_for_each_reward_and_the_turns_as_json():
    scored = rollout(("", "a"), score=Score(1.0, terms={"right": 1.0, "brief": None}))
    (record,) = SampleLog.of(sample_records([scored], 1, TEXTS)).records
    row = _table_row(record)
    assert (row["rewards/right"], row["rewards/brief"]) == (1.0, None) and "tokens" not in row
    assert json.loads(row["transcript"]) == record["transcript"]


def test_the_console_claims_no_kl_without_a_reference(capsys):
    metrics = {"train/loss": 0, "train/kl_penalty": 0, "timing/train/total_step_time": 1}
    ConsoleSink(1, 0, has_reference=False).log(1, metrics, {})
    assert "| KL off |" in capsys.readouterr().out


def texts_of(words, pre_tokenizer, decoder):
    core = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizer, decoder
    return core, TokenTexts(PreTrainedTokenizerFast(tokenizer_object=core))


def each(texts, tokens):
    text, lengths = texts.with_lengths(tokens)
    return [text[start:end] for start, end in pairwise([0, *lengths.cumsum()])]


@pytest.fixture
def byte_level():
    splitter = pre_tokenizers.ByteLevel(add_prefix_space=False)
    return texts_of(sorted(splitter.alphabet()), splitter, decoders.ByteLevel())


def test_a_character_of_several_tokens_belongs_to_the_last(byte_level):
    core, texts = byte_level
    tokens = np.array(core.encode("é你 😀").ids)
    assert each(texts, tokens) == ["", "é", "", "", "你", " ", "", "", "", "😀"]
    assert texts.joined(tokens[:-1]) == "é你 \ufffd"


def test_bytes_that_form_no_character_and_unknown_ids_decode_as_in_the_whole_text(byte_level):
    core, texts = byte_level
    _, stray_byte, letter = core.encode("éa").ids
    tokens = [stray_byte] * 40 + [999, letter]
    assert texts.joined(np.array(tokens)) == core.decode(tokens) == "\ufffd" * 40 + "a"


def test_a_sentencepiece_token_keeps_its_leading_space():
    _, texts = texts_of(["▁", "a", "▁b", "c"], pre_tokenizers.Metaspace(), decoders.Metaspace())
    assert each(texts, np.array([2, 3, 2])) == [" b", "c", " b"]
