"""An observation is tokenized by itself, so that the sampled replies keep their own tokens."""

import copy
import re
from functools import cache, cached_property
from typing import Any

import numpy as np

from nemo_rl.data.chat.assistant_spans import common_prefix_length
from nemo_rl.data.chat.tokenizer import ChatTokenizer
from nemo_rl.data.images.content_parts import IMAGE_MARK
from nemo_rl.errors import UserError

_REPLY, _OBSERVATION = "\ue000", "\ue001"  # Code points for private use, which no template holds.
_NOT_TEXT = re.compile(f"[\ud800-\udfff{IMAGE_MARK}]")


class Observations:
    """This turns an environment's observation into the tokens to append after a reply."""

    def __init__(self, chat: ChatTokenizer) -> None:
        self._chat = chat
        self._frame = cache(self._find_frame)

    def tokens(self, last_sampled: int, text: str, role: str) -> np.ndarray:
        """Return the tokens that close a reply, give `text` from `role`, and open the next reply.

        The first closing token is left out if it is `last_sampled`, the reply's own last token. The
        template writes `text`, so it is trimmed or escaped as it would be when served. It stays
        text, even where it spells a control token.
        """
        before, after = self._frame(role)
        written = self._after_reply(_NOT_TEXT.sub("\ufffd", text), role)
        start = common_prefix_length(before, written)
        end = len(written) - common_prefix_length(after[::-1], written[start:][::-1])
        encoded = self._tokenizer.encode(written, add_special_tokens=False)
        control = self._chat.control_tokens
        ids: list[int] = []
        for token, (first, stop) in zip(encoded.ids, encoded.offsets, strict=True):
            # The offsets of one of the template's own tokens may take in spaces of the text.
            if token in control.texts and written[max(first, start) : min(stop, end)].strip():
                ids += control.spelled_out(written[first:stop])
            else:
                ids.append(token)
        if before and ids[:1] == [last_sampled]:
            ids = ids[1:]
        return np.array(ids, np.int32)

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
        """Return all that the template writes after a reply that `role` answers with `text`."""
        turns = [("user", "a"), ("assistant", _REPLY), (role, text)]
        messages = [{"role": speaker, "content": content} for speaker, content in turns]
        rendered = self._chat.render(messages, f"an observation with the role {role}")
        return rendered.partition(_REPLY)[2]

    @cached_property
    def _tokenizer(self) -> Any:
        """This is a copy of the tokenizer, since another thread uses the original for prompts."""
        tokenizer = copy.deepcopy(self._chat.tokenizer.backend_tokenizer)
        tokenizer.no_padding()
        tokenizer.no_truncation()
        return tokenizer
