"""This module finds a tokenizer's control tokens, and can encode their text as ordinary tokens.

Control tokens structure a conversation, as `<|im_end|>` does. Where a tool's result contains the
text of one, that text must therefore not become the control token.
"""

import json
import re
from collections.abc import Iterable
from functools import cache, cached_property
from typing import Any

from tokenizers import Tokenizer  # type: ignore[import-untyped, unused-ignore]

from nemo_rl.data.chat.reasoning import REASONING_TAGS

_TAG = re.compile(r"<.+>|\[.+\]")


class ControlTokens:
    """Control tokens are the special tokens, and other added tags such as Qwen's `</think>`.

    The unknown token does not count as one.
    """

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.spelled_out = cache(self._spell_out)
        self.texts: dict[int, str] = {
            token_id: token.content
            for token_id, token in tokenizer.added_tokens_decoder.items()
            if (token.special or _TAG.fullmatch(token.content))
            and token_id != tokenizer.unk_token_id
        }
        """This maps the id of each control token to its text."""

    def marked(self, text: str, mark: str, keeps_tags: bool = False) -> str:
        """Put `mark` after the first character of each control token that `text` spells.

        With `keeps_tags`, only the special tokens that a decoded reply never shows are marked.
        """
        starts = self._starts_of_hidden if keeps_tags else self._starts
        return starts.sub(rf"\g<0>{mark}", text) if starts else text

    def _spell_out(self, text: str) -> list[int]:
        """Encode the text of a control token with ordinary tokens."""
        encode = self._plain_tokenizer.encode
        ids: list[int] = encode(text, add_special_tokens=False).ids
        if self.texts.keys().isdisjoint(ids):
            return ids
        # The base vocabulary holds the control token too, so encode one character at a time.
        return [token for part in text for token in encode(part, add_special_tokens=False).ids]

    @cached_property
    def _starts(self) -> re.Pattern[str] | None:
        return _first_characters(self.texts.values())

    @cached_property
    def _starts_of_hidden(self) -> re.Pattern[str] | None:
        added = self._tokenizer.added_tokens_decoder
        special = {text for token_id, text in self.texts.items() if added[token_id].special}
        return _first_characters(special - REASONING_TAGS)

    @cached_property
    def _plain_tokenizer(self) -> Any:
        """This is a copy of the tokenizer without its added tokens."""
        settings = json.loads(self._tokenizer.backend_tokenizer.to_str())
        settings |= {"added_tokens": [], "padding": None, "truncation": None}
        return Tokenizer.from_str(json.dumps(settings))


def _first_characters(texts: Iterable[str]) -> re.Pattern[str] | None:
    """Return a pattern that matches the first character of any of `texts`, if there are any.

    Texts are grouped by that character, since Gemma has thousands that start alike.
    """
    rests: dict[str, list[str]] = {}
    for text in texts:
        rests.setdefault(re.escape(text[0]), []).append(re.escape(text[1:]))
    pattern = "|".join(f"{first}(?={'|'.join(rest)})" for first, rest in rests.items())
    return re.compile(pattern) if pattern else None
