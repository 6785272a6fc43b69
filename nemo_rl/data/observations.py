"""The tokens that lie between two replies of a conversation, found without touching the replies."""

import copy
from functools import cache, cached_property
from typing import Any

import numpy as np

from nemo_rl.data.chat import Chat
from nemo_rl.errors import UserError

_REPLY, _OBSERVATION = "\ue000", "\ue001"  # Code points for private use, which no template holds.


class Observations:
    def __init__(self, chat: Chat) -> None:
        self._chat = chat
        self._frame = cache(self._find_frame)

    def tokens(self, last_sampled: int, text: str, role: str) -> np.ndarray:
        """What closes a reply, then `text` as a message from `role`, then what opens a reply.

        `text` stays text, even where it spells a special token.
        """
        before, after = self._frame(role)
        if before[:1] == [last_sampled]:
            before = before[1:]
        return np.array([*before, *self._encode(text, is_text=True), *after], np.int32)

    def _find_frame(self, role: str) -> tuple[list[int], list[int]]:
        turns = [("user", "a"), ("assistant", _REPLY), (role, _OBSERVATION)]
        where = f"an observation with the role {role}"
        text = self._chat.render([{"role": who, "content": said} for who, said in turns], where)
        _, has_reply, rest = text.rpartition(_REPLY)
        before, has_observation, after = rest.partition(_OBSERVATION)
        if not (has_reply and has_observation):
            raise UserError(
                f"the chat template leaves out {where}, or the reply before it; give the "
                "Observation another role, or set policy.tokenizer.chat_template"
            )
        return self._encode(before, is_text=False), self._encode(after, is_text=False)

    def _encode(self, text: str, is_text: bool) -> list[int]:
        self._tokenizer.encode_special_tokens = is_text
        ids: list[int] = self._tokenizer.encode(text, add_special_tokens=False).ids
        return ids

    @cached_property
    def _tokenizer(self) -> Any:
        """A copy, as another thread tokenises prompts meanwhile."""
        tokenizer = copy.deepcopy(self._chat.tokenizer.backend_tokenizer)
        tokenizer.no_padding()
        tokenizer.no_truncation()
        return tokenizer
