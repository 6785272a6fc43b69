"""This module finds the text of each token, so that a log can show where tokens begin and end."""

from functools import cache, lru_cache
from typing import Any

import numpy as np

_PART_OF_CHARACTER = "\ufffd"
# A model can sample bytes that never form a character. The search for one gives up after this many
# tokens, so that its time stays linear.
_MOST_TOKENS_JOINED = 16


class TokenTexts:
    """This decodes tokens one by one, with special tokens kept, and remembers each one's text."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        # SentencePiece drops a space at the start of a text, so tokens are decoded after another.
        self._lead = tokenizer.encode("a", add_special_tokens=False)
        self._lead_text = tokenizer.decode(self._lead, clean_up_tokenization_spaces=False)
        self._alone = cache(self._decode)
        self._together = lru_cache(2**16)(self._decode)

    def each(self, tokens: np.ndarray) -> list[str]:
        """Return the text of each of `tokens`.

        If several tokens share the bytes of a character, the last of them gets their text, and the
        others get "".
        """
        ids = tokens.tolist()
        texts = list(map(self._alone, ids))
        if _PART_OF_CHARACTER in "".join(texts):
            self._join_characters(ids, texts)
        return texts

    def joined(self, tokens: np.ndarray) -> str:
        """Return the text of all of `tokens`."""
        return "".join(self.each(tokens))

    def _join_characters(self, ids: list[int], texts: list[str]) -> None:
        """Replace, in place, the `texts` of neighbors that each hold a part of a character."""
        start = 0
        for index, text in enumerate(texts):
            if _PART_OF_CHARACTER not in text:
                start = index + 1
                continue
            if index > start:
                texts[index - 1] = ""
                texts[index] = self._together(*ids[start : index + 1])
            is_whole = not texts[index].endswith(_PART_OF_CHARACTER)
            if is_whole or index + 1 - start == _MOST_TOKENS_JOINED:
                start = index + 1

    def _decode(self, *ids: int) -> str:
        text: str = self._tokenizer.decode([*self._lead, *ids], clean_up_tokenization_spaces=False)
        return text.removeprefix(self._lead_text)
