"""This module decodes replies with their reasoning tags, and finds the text after the reasoning.

A reasoning block is the text between a pair of tags such as `<think>` and `</think>`. Its opening
tag may be in the prompt, and not in the reply.
"""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from nemo_rl.data.chat import harmony

if TYPE_CHECKING:  # Rewards import this module, and should not have to load transformers.
    from nemo_rl.data.chat.tokenizer import ChatTokenizer

_TAGS = {
    "<think>": "</think>",  # Qwen, Nemotron, DeepSeek, GLM
    "[THINK]": "[/THINK]",  # Mistral
    "<seed:think>": "</seed:think>",
    "<|channel>": "<channel|>",  # Gemma 4
}
REASONING_TAGS = frozenset((*_TAGS, *_TAGS.values()))
_OPENING = re.compile(rf"(?:{'|'.join(map(re.escape, _TAGS))})\s*")
_CLOSING = re.compile("|".join(map(re.escape, _TAGS.values())))
_USER_TEXT = "\ue000"  # A code point for private use, which no template holds.


def after_reasoning(response: str) -> str:
    """Return the text after the last reasoning block, which is empty if that block never closed.

    A response with no reasoning tags is returned whole.
    """
    rest = _CLOSING.split(response)[-1]
    return "" if _OPENING.search(rest) else rest


def continued(prefill: str, response: str) -> str:
    """Join a prefill and its decoded `response`, which repeats any tag that was left open."""
    open_tags = _OPENING.findall(_CLOSING.split(prefill)[-1])
    return prefill + (response.removeprefix(open_tags[-1]) if open_tags else response)


def reasoning_of(response: str) -> str:
    """Return the text of the reasoning blocks without their tags, or "" if there are none.

    A block that never closed counts too. Several blocks are joined with line breaks.
    """
    # Gemma 4's tag is followed by the name of its channel.
    *closed, rest = _CLOSING.split(response.replace("<|channel>thought\n", "<|channel>"))
    blocks = [_OPENING.split(part, maxsplit=1)[-1] for part in closed]
    blocks += _OPENING.split(rest, maxsplit=1)[1:]
    return "\n".join(block.strip() for block in blocks)


class ReplyDecoder:
    """This decodes replies for rewards and logs, and keeps the tags around their reasoning.

    It also keeps `other_tags`, where those are special tokens. A reply in harmony's format is
    decoded as `harmony.plain_reply` describes.
    """

    def __init__(self, chat: "ChatTokenizer", other_tags: Sequence[str] = ()) -> None:
        self._chat = chat
        added = chat.tokenizer.added_tokens_decoder
        special = {token_id: token.content for token_id, token in added.items() if token.special}
        self._is_harmony = harmony.TAGS.issubset(token.content for token in added.values())
        tags = {*REASONING_TAGS, *other_tags, *(harmony.TAGS if self._is_harmony else ())}
        self._skipped = {token_id for token_id, text in special.items() if text not in tags}
        self._has_special_tags = len(self._skipped) < len(special)
        self._header = self._assistant_header()

    def decode(self, context: Sequence[int], replies: Sequence[Sequence[int]]) -> list[str]:
        """Return the text of each reply to `context`, a prompt or an observation.

        Special tokens give no text, except for reasoning tags. If `context` left a reasoning block
        open, each text starts with the opening tag.
        """
        if self._has_special_tags:
            kept = [[token for token in reply if token not in self._skipped] for reply in replies]
            texts = [self.with_special_tokens(tokens) for tokens in kept]
        else:
            texts = self._chat.decode(replies)
        before = self.with_special_tokens(context)
        if self._is_harmony:
            return [harmony.plain_reply(before, text) for text in texts]
        opening = self._open_tag(before)
        return [opening + text for text in texts]

    def as_in_template(self, reasoning: str) -> str:
        """Return a decoded reply's `reasoning`, with its tags, as the chat template writes it."""
        return harmony.written_reasoning(reasoning) if self._is_harmony else reasoning

    def _open_tag(self, context: str) -> str:
        """Return the reasoning tag that the assistant's turn in `context` leaves open, or "".

        The white space after the tag is included.
        """
        openings = list(_OPENING.finditer(context))
        if not openings or _CLOSING.search(context, openings[-1].end()):
            return ""
        last = openings[-1]
        # A tag before the assistant's header is in someone else's message. Without a template
        # there is no header, and only a tag that ends the prompt opens a block.
        in_own_turn = self._header and -1 < context.rfind(self._header) < last.start()
        return last[0] if in_own_turn or last.end() == len(context) else ""

    def _assistant_header(self) -> str:
        """Return the text with which the template opens the assistant's turn.

        It stops before any reasoning tag.
        """
        messages = [{"role": "user", "content": _USER_TEXT}]

        def after_user_text(add_generation_prompt: bool) -> str:
            text = self._chat.render(messages, "the generation prompt", add_generation_prompt)
            return text.rpartition(_USER_TEXT)[2]

        prompt = after_user_text(add_generation_prompt=True)
        plain = after_user_text(add_generation_prompt=False)
        # Some templates write the header whether or not they are asked to.
        header = _OPENING.split(prompt.removeprefix(plain) or prompt)[0]
        tokens = self._chat.tokenizer.encode(header, add_special_tokens=False)
        return self.with_special_tokens(tokens).strip()

    def with_special_tokens(self, tokens: Sequence[int]) -> str:
        """Return the text of `tokens`, with every special token written out."""
        text: str = self._chat.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
        return text
