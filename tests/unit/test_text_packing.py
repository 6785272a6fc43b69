"""Documents are packed into samples of full length, and a sampler of them resumes exactly."""

import random

import numpy as np
import pytest

from fixtures import tiny
from fixtures.configs import SFT_EXAMPLE
from nemo_rl.algorithms.sft import read_examples
from nemo_rl.config.load import load_config
from nemo_rl.data.chat.tokenizer import ChatTokenizer
from nemo_rl.data.sources import source
from nemo_rl.data.text_packing import PackedTextSampler
from nemo_rl.errors import UserError
from nemo_rl.hf.model_config import ModelConfig

LENGTH, PER_STEP = 16, 3
_draw = random.Random(0)
TEXTS = [
    "".join(_draw.choices("abcdefgh", k=k)) for k in [1, 150, *_draw.choices(range(1, 30), k=30)]
]
DOCUMENTS = [{"text": text} for text in TEXTS]
# Every fourth row is of another kind.
MIXED = [
    {"input_ids": [4, 5, 6 + i // 4]} if i % 4 == 0 else row for i, row in enumerate(DOCUMENTS)
]


@pytest.fixture
def load(tmp_path, model_folder):
    def examples(rows, *overrides):
        path = tiny.write_rows(tmp_path / "rows.jsonl", rows)
        own = f"{{dataset_name: ResponseDataset, data_path: {path}, split: null}}"
        settings = [f"data.train={own}", f"data.validation={own}", "policy.init=random"]
        settings += [f"policy.max_total_sequence_length={LENGTH}", "sft.val_batches=0"]
        config = load_config(SFT_EXAMPLE, [*settings, *overrides])
        chat = ChatTokenizer(model_folder, config.policy.tokenizer)
        train, _, validation = read_examples(config, ModelConfig.read(model_folder, {}), chat)
        return train, validation

    return examples


def sampler_of(rows, seed=None, per_step=PER_STEP):
    return PackedTextSampler(rows, per_step, seed, length=LENGTH)


def run(sampler, epochs=1):
    """Return each step's samples, as tokens and masks, and the position after it."""
    steps = []
    while sampler.steps_left(epochs):
        samples = [(sample.tokens.tolist(), sample.loss_mask.tolist()) for sample in sampler.draw()]
        steps.append((samples, sampler.position))
    return steps


def tokens_of(rows):
    encode = tiny.tokenizer().encode
    return [token for row in rows if "text" in row for token in [*encode(row["text"]), tiny.EOS]]


def test_samples_are_full_and_only_the_end_of_an_epoch_is_left_out(load):
    samples = [sample for step, _ in run(sampler_of(load(DOCUMENTS)[0])) for sample in step]
    text = tokens_of(DOCUMENTS)
    assert len(samples) == len(text) // (LENGTH * PER_STEP) * PER_STEP
    for number, (tokens, loss_mask) in enumerate(samples):
        assert tokens == text[number * LENGTH : (number + 1) * LENGTH]
        assert loss_mask == [False] + [token != tiny.BOS for token in tokens[1:]]


def test_rows_of_other_kinds_stay_samples_of_their_own(load):
    steps = run(sampler_of(load(MIXED)[0]))
    assert {len(step) for step, _ in steps} == {PER_STEP}
    samples = [tokens for step, _ in steps for tokens, _ in step]
    others = [sample for sample in samples if len(sample) != LENGTH]
    text = [token for sample in samples if len(sample) == LENGTH for token in sample]
    assert others == [row["input_ids"] for row in MIXED[::4]][: len(others)]
    assert text == tokens_of(MIXED)[: len(text)]
    assert len(samples) > len(MIXED[::4]) + len(tokens_of(MIXED)) // LENGTH - PER_STEP


@pytest.mark.parametrize(
    "rows", [pytest.param(DOCUMENTS, marks=pytest.mark.slow), MIXED], ids=["text", "mixed"]
)
def test_a_sampler_resumes_exactly_from_any_step(load, rows):
    train = load(rows)[0]
    unbroken = run(sampler_of(train, seed=1), epochs=2)
    assert any(position.carried > LENGTH * PER_STEP for _, position in unbroken)
    assert unbroken[0][0] != next(step for step, position in unbroken if position.epoch)
    for done, (_, position) in enumerate(unbroken, 1):
        resumed = sampler_of(train, seed=1)
        resumed.position = position
        assert run(resumed, epochs=2) == unbroken[done:]


def test_the_steps_left_are_known_if_documents_are_alike(load):
    sampler = sampler_of(load([{"text": "abcdefghi"}] * 100)[0])
    assert [sampler.steps_left(1), sampler.steps_left(2)] == [22, 44] and len(run(sampler, 2)) == 44


def test_a_large_source_is_tokenized_only_as_it_is_drawn(load, monkeypatch):
    monkeypatch.setattr(source, "_SMALL_ROWS", 0)
    train, _ = load(DOCUMENTS * 50, "sft.val_batches=1")
    encoded = []
    encode = ChatTokenizer.encode_with_ends
    monkeypatch.setattr(
        ChatTokenizer,
        "encode_with_ends",
        lambda chat, texts: encoded.extend(texts) or encode(chat, texts),
    )
    sampler = sampler_of(train)
    sampler.draw()
    assert sampler.steps_left(1) and encoded == TEXTS[:PER_STEP]


def test_validation_text_is_packed_whole_up_to_its_limit(load):
    samples = load(DOCUMENTS)[1]
    assert np.concatenate([sample.tokens for sample in samples]).tolist() == tokens_of(DOCUMENTS)
    assert {len(sample.tokens) for sample in samples[:-1]} == {LENGTH}
    assert len(load(DOCUMENTS, "sft.val_batches=1", "sft.val_global_batch_size=2")[1]) == 2


@pytest.mark.parametrize(("packed", "length"), [(True, LENGTH), (False, 4)])
def test_the_limit_on_validation_counts_samples_and_not_documents(load, packed, length):
    limit = ["sft.val_batches=2", "sft.val_global_batch_size=3"]
    samples = load([{"text": "ab"}] * 40, *limit, f"data.pack_text={packed}")[1]
    assert [len(sample.tokens) for sample in samples] == [length] * 6


@pytest.mark.parametrize(
    ("overrides", "is_packed"),
    [
        (["policy.init=pretrained"], False),
        (["policy.init=pretrained", "data.pack_text=true"], True),
        (["data.pack_text=false"], False),
    ],
)
def test_fine_tuning_truncates_unless_asked(load, overrides, is_packed):
    assert len(load(DOCUMENTS, *overrides)[0][1].tokens) == (152 if is_packed else LENGTH)


def test_too_little_text_for_a_step_is_refused(load):
    with pytest.raises(UserError, match="=20 is more than the 9 samples of 16 tokens"):
        sampler_of(load(DOCUMENTS[:2])[0], per_step=20).steps_left(1)
