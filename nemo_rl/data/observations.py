"""The tokens that lie between two replies of a conversation, found without touching the replies."""

import copy
import json
import re
from functools import cache, cached_property
from typing import Any

import numpy as np
from tokenizers import Tokenizer  # type: ignore[import-untyped, unused-ignore]

from nemo_rl.data.chat import Chat
from nemo_rl.data.parts import IMAGE_MARK
from nemo_rl.data.replies import shared_length
from nemo_rl.errors import UserError

_REPLY, _OBSERVATION = "\ue000", "\ue001"  # Code points for private use, which no template holds.
_NOT_TEXT = re.compile(f"[\ud800-\udfff{IMAGE_MARK}]")
_TAG = re.compile(r"<.+>|\[.+\]")


class Observations:
    def __init__(self, chat: Chat) -> None:
        self._chat = chat
        self._frame = cache(self._find_frame)
        self._spelled_out = cache(self._spell_out)

    def tokens(self, last_sampled: int, text: str, role: str) -> np.ndarray:
        """What closes a reply, then `text` as a message from `role`, then what opens a reply.

        The template writes `text`, so it is trimmed or escaped as it would be when served. It stays
        text, even where it spells a control token.
        """
        before, after = self._frame(role)
        written = self._after_reply(_NOT_TEXT.sub("\ufffd", text), role)
        start = shared_length(before, written)
        end = len(written) - shared_length(after[::-1], written[start:][::-1])
        encoded = self._tokenizer.encode(written, add_special_tokens=False)
        ids: list[int] = []
        for token, (first, stop) in zip(encoded.ids, encoded.offsets, strict=True):
            # The offsets of one of the template's own tokens may take in spaces of the text.
            if token in self._control and written[max(first, start) : min(stop, end)].strip():
                ids += self._spelled_out(written[first:stop])
            else:
                ids.append(token)
        return np.array(ids[1:] if before and ids[:1] == [last_sampled] else ids, np.int32)

    def _find_frame(self, role: str) -> tuple[str, str]:
        """Return what the template writes before and after an observation from `role`."""
        before, found, after = self._after_reply(_OBSERVATION, role).partition(_OBSERVATION)
        if not found:
            raise UserError(
                f"the chat template leaves out an observation with the role {role}, or the reply "
                "before it; give the Observation another role, or set "
                "policy.tokenizer.chat_template"
            )
        return before, after

    def _after_reply(self, text: str, role: str) -> str:
        turns = [("user", "a"), ("assistant", _REPLY), (role, text)]
        messages = [{"role": speaker, "content": content} for speaker, content in turns]
        rendered = self._chat.render(messages, f"an observation with the role {role}")
        return rendered.partition(_REPLY)[2]

    def _spell_out(self, text: str) -> list[int]:
        """Encode the text of a control token with ordinary tokens."""
        encode = self._plain_tokenizer.encode
        ids: list[int] = encode(text, add_special_tokens=False).ids
        if self._control.isdisjoint(ids):
            return ids
        # The vocabulary itself holds the token, so it has to be taken apart.
        return [token for part in text for token in encode(part, add_special_tokens=False).ids]

    @cached_property
    def _control(self) -> set[int]:
        """The special tokens, and added tags such as Qwen's `</think>`, which are not special."""
        added = self._tokenizer.get_added_tokens_decoder()
        control = {
            number
            for number, token in added.items()
            if token.special or _TAG.fullmatch(token.content)
        }
        return control - {self._chat.tokenizer.unk_token_id}

    @cached_property
    def _tokenizer(self) -> Any:
        """A copy, as another thread tokenises prompts meanwhile."""
        tokenizer = copy.deepcopy(self._chat.tokenizer.backend_tokenizer)
        tokenizer.no_padding()
        tokenizer.no_truncation()
        return tokenizer

    @cached_property
    def _plain_tokenizer(self) -> Any:
        """The tokenizer without its added tokens."""
        settings = json.loads(self._tokenizer.to_str()) | {"added_tokens": []}
        return Tokenizer.from_str(json.dumps(settings))
