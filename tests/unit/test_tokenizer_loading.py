"""A tokenizer gives back the text that it is given, wherever it is loaded from."""

import json

import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

from fixtures import tiny
from nemo_rl.config.policy import TokenizerConfig
from nemo_rl.data.chat.tokenizer import ChatTokenizer
from nemo_rl.errors import UserError
from nemo_rl.tokenizer import load_tokenizer

TEXT = "What is 6 times 7?\nÉcris-le."


def save_byte_level(folder, tokenizer_class, normalizer=None):
    """Save a byte-level tokenizer beside a Llama config, under any class name."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({token: number for number, token in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder, core.normalizer = decoders.ByteLevel(), normalizer
    core.add_special_tokens(["<s>", "</s>"])
    tiny.model_config("llama").save_pretrained(folder)
    core.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": None, "legacy": True}
    settings["tokenizer_class"] = tokenizer_class
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def round_trip(tokenizer):
    return tokenizer.decode(tokenizer.encode(TEXT), skip_special_tokens=True)


def test_a_tokenizer_that_names_the_wrong_class_keeps_its_spaces_also_once_saved(tmp_path):
    folder = save_byte_level(tmp_path / "model", "LlamaTokenizerFast")
    tokenizer = ChatTokenizer(folder, TokenizerConfig()).tokenizer
    assert round_trip(tokenizer) == TEXT

    tokenizer.save_pretrained(tmp_path / "export")
    tiny.model_config("llama").save_pretrained(tmp_path / "export")
    assert round_trip(transformers.AutoTokenizer.from_pretrained(tmp_path / "export")) == TEXT


def test_a_tokenizer_that_its_models_class_would_spoil_is_loaded_unchanged(tmp_path):
    """transformers rebuilds any Qwen3.5 tokenizer as byte-level, which the tiny one is not."""
    tiny.model_config("qwen3_5").save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    spoiled, loaded = transformers.AutoTokenizer.from_pretrained(tmp_path), load_tokenizer(tmp_path)
    assert spoiled.decode(spoiled.encode("a b"), skip_special_tokens=True) == "ab"
    assert loaded.decode(loaded.encode("a b"), skip_special_tokens=True) == "a b"


@pytest.mark.parametrize(
    ("repository", "loaded_as"),
    [("allenai--dolma2-tokenizer", "TokenizersBackend"), ("some--other", "GPT2Tokenizer")],
)
def test_a_download_is_loaded_as_transformers_loads_its_name(tmp_path, repository, loaded_as):
    folder = save_byte_level(tmp_path / f"models--{repository}/snapshots/0a", "GPT2Tokenizer")
    assert type(load_tokenizer(folder)).__name__ == loaded_as


@pytest.mark.parametrize("normalizer", [normalizers.Replace(" ", ""), normalizers.Lowercase()])
def test_a_tokenizer_that_changes_text_is_refused(tmp_path, normalizer):
    with pytest.raises(UserError, match=r"fails a round trip: 'The sum .* comes back as"):
        load_tokenizer(save_byte_level(tmp_path, "TokenizersBackend", normalizer))


def test_a_damaged_file_is_named(tmp_path):
    (save_byte_level(tmp_path, "TokenizersBackend") / "tokenizer.json").write_text("{")
    with pytest.raises(UserError, match="cannot load a tokenizer from"):
        load_tokenizer(tmp_path)


def test_a_vocabulary_of_few_whole_words_is_not_taken_for_a_broken_one(tmp_path):
    core = Tokenizer(models.WordLevel({str(number): number for number in range(50)}, "3"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=core).save_pretrained(tmp_path)
    assert load_tokenizer(tmp_path).encode("12 42") == [12, 42]
