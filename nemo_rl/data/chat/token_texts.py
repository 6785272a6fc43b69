"""This module finds the text of each token, so that a log can show where tokens begin and end."""

from functools import lru_cache
from typing import Any

import numpy as np

_PART_OF_CHARACTER = "\ufffd"
# A model can sample bytes that never form a character. The search for one gives up after this many
# tokens, so that its time stays linear.
_MOST_TOKENS_JOINED = 16


class TokenTexts:
    """This decodes tokens one by one, with special tokens kept.

    It decodes each id once, into tables that NumPy can index, since a step has millions of tokens.
    """

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        # SentencePiece drops a space at the start of a text, so tokens are decoded after another.
        self._lead = tokenizer.encode("a", add_special_tokens=False)
        self._lead_text = tokenizer.decode(self._lead, clean_up_tokenization_spaces=False)
        self._together = lru_cache(2**16)(self._decode)
        self._texts = np.empty(0, object)
        self._lengths = np.empty(0, np.int32)
        """This is the length of each id's text, or -1 if it has not been decoded yet."""
        self._is_partial = np.empty(0, bool)

    def with_lengths(self, tokens: np.ndarray) -> tuple[str, np.ndarray]:
        """Return the text of `tokens`, and the number of characters that each adds to it.

        If several tokens share the bytes of a character, it counts for the last of them.
        """
        self._learn(tokens)
        texts, lengths = self._texts[tokens].tolist(), self._lengths[tokens]
        start = previous = -2
        for index in np.flatnonzero(self._is_partial[tokens]).tolist():
            is_open = index == previous + 1 and texts[previous].endswith(_PART_OF_CHARACTER)
            if is_open and index - start < _MOST_TOKENS_JOINED:
                joined = self._together(*tokens[start : index + 1].tolist())
                texts[previous], lengths[previous] = "", 0
                texts[index], lengths[index] = joined, len(joined)
            else:
                start = index
            previous = index
        return "".join(texts), lengths

    def joined(self, tokens: np.ndarray) -> str:
        """Return the text of `tokens`."""
        text, _ = self.with_lengths(tokens)
        return text

    def _learn(self, tokens: np.ndarray) -> None:
        """Add to the tables those of `tokens` that they lack."""
        if (missing := int(tokens.max(initial=-1)) + 1 - len(self._texts)) > 0:
            self._texts = np.pad(self._texts, (0, missing))
            self._lengths = np.pad(self._lengths, (0, missing), constant_values=-1)
            self._is_partial = np.pad(self._is_partial, (0, missing))
        for token in set(tokens[self._lengths[tokens] < 0].tolist()):
            text = self._texts[token] = self._decode(token)
            self._lengths[token] = len(text)
            self._is_partial[token] = _PART_OF_CHARACTER in text

    def _decode(self, *ids: int) -> str:
        text: str = self._tokenizer.decode([*self._lead, *ids], clean_up_tokenization_spaces=False)
        return text.removeprefix(self._lead_text)
