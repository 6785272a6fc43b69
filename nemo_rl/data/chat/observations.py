"""This module tokenizes an environment's observation without the conversation before it.

The sampled replies are thus never tokenized again, and keep the ids that were sampled.
"""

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

        `last_sampled` is the reply's last token. If that is already the first closing token, it is
        not repeated. `text` goes through the chat template, so it is trimmed or escaped as it would
        be when the model is served. If it contains the text of a control token, such as
        `<|im_end|>`, that is encoded as ordinary tokens.

        Surrogate code points and `IMAGE_MARK` in `text` are replaced with U+FFFD.
        """
        before, after = self._frame(role)
        written = self._after_reply(_NOT_TEXT.sub("\ufffd", text), role)
        start = common_prefix_length(before, written)
        end = len(written) - common_prefix_length(after[::-1], written[start:][::-1])
        encoded = self._tokenizer.encode(written, add_special_tokens=False)
        control = self._chat.control_tokens
        ids: list[int] = []
        for token, (first, stop) in zip(encoded.ids, encoded.offsets, strict=True):
            # Spell out a control token that overlaps the observation's text. An overlap of only
            # spaces does not count, since a template's own token may absorb the spaces beside it.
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
        """Return the text that the template writes after a reply's content, if `text` follows.

        That text closes the reply, gives `text` as a message from `role`, and opens the next reply.
        """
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
