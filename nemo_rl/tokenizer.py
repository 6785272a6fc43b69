"""This module loads a tokenizer, and checks that it encodes and decodes a test sentence intact."""

from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, TokenizersBackend
from transformers.models.auto.tokenization_auto import MODEL_IDS_TO_TOKENIZERS_BACKEND

from nemo_rl.errors import UserError

_PROBE = "The sum of 12 and 30 is 42 a b 1 2"


def load_tokenizer(folder: Path) -> Any:
    """Return the tokenizer in `folder`.

    This refuses a tokenizer that is missing or damaged, or that changes one plain test sentence
    when it encodes and decodes it (a "round trip").

    transformers 5.27 picks a tokenizer class from the folder's settings or the model's type, and
    that class rebuilds the tokenizer by its own rules. The wrong class may lose every space.
    transformers has a list of repositories that name a wrong one, and loads their tokenizer.json
    unchanged. It recognizes them only by hub name, and we give it a folder. So if the folder has a
    tokenizer.json, we load that file unchanged in two cases: the folder is the download of a listed
    repository, or the class fails the round trip.
    """
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        has_file = (folder / "tokenizer.json").is_file()
        if has_file and (_is_listed_as_misnamed(folder) or _round_trip_fault(tokenizer)):
            tokenizer = TokenizersBackend.from_pretrained(folder)
    except Exception as error:  # The tokenizers library raises a bare Exception for a damaged file.
        raise UserError(f"cannot load a tokenizer from {folder}: {error}") from error
    if tokenizer.vocab_size <= len(tokenizer.all_special_ids):
        raise UserError(f"{folder} holds no tokenizer; name one in policy.tokenizer.name")
    if fault := _round_trip_fault(tokenizer):
        raise UserError(
            f"the tokenizer in {folder} fails a round trip: {fault}. A tokenizer must give back "
            "the text that it is given; name the model's original one in policy.tokenizer.name"
        )
    return tokenizer


def _is_listed_as_misnamed(folder: Path) -> bool:
    """Return whether transformers lists this download as naming the wrong tokenizer class."""
    # The hub's cache keeps a repository in models--OWNER--NAME/snapshots/COMMIT.
    name = folder.parent.parent.name.removeprefix("models--").replace("--", "/").lower()
    return any(fnmatch(name, pattern) for pattern in MODEL_IDS_TO_TOKENIZERS_BACKEND)


def _round_trip_fault(tokenizer: Any) -> str | None:
    """Describe how encoding and decoding changes a plain sentence, or return None if it does not.

    A small vocabulary may lack some of the sentence's words, so those are left out of the test.
    """

    def round_trip(text: str) -> str:
        ids = tokenizer.encode(text, add_special_tokens=False)
        return str(tokenizer.decode(ids, clean_up_tokenization_spaces=False)).strip()

    def is_known(word: str) -> bool:
        return round_trip(word).replace(" ", "").casefold() == word.casefold()

    text = " ".join(filter(is_known, _PROBE.split()))
    decoded = round_trip(text)
    return None if decoded == text else f"{text!r} comes back as {decoded!r}"
