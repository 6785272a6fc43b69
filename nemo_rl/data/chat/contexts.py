"""This module turns the messages of an episode into the tokens that the policy continues.

It can encode just the part that follows an earlier reply. That reply is thus never tokenized again,
and keeps the ids that were sampled.
"""

import copy
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from itertools import accumulate
from typing import Any

import numpy as np

from nemo_rl.batch.images import Image
from nemo_rl.data.chat.messages import SPEAKERS, Message, Messages
from nemo_rl.data.chat.plain_messages import in_a_form_for
from nemo_rl.data.chat.template import HIDDEN_END_THINK
from nemo_rl.data.chat.tokenizer import ChatTokenizer
from nemo_rl.data.chat.tools import function_of, with_function
from nemo_rl.data.images.content_parts import IMAGE_MARK
from nemo_rl.errors import UserError

_REPLY_MARK, _LITERAL_MARK = "\U0010fffd", "\U0010fffb"  # From a private-use plane.
_NOT_TEXT = re.compile(f"[\ud800-\udfff{IMAGE_MARK}{HIDDEN_END_THINK}{_REPLY_MARK}{_LITERAL_MARK}]")
_WHERE = "a conversation"
_QUESTION: Message = {"role": "user", "content": "a"}
_ANSWER: Message = {"role": "assistant", "content": "b"}
_CALL = {"id": "call00001", "type": "function", "function": {"name": "f", "arguments": {}}}
_CALLING: Message = {"role": "assistant", "content": "", "tool_calls": [_CALL]}


class ContextEncoder:
    """This renders and encodes messages as a server would, except that their text stays text.

    Pass messages through `protected` before `render` or `after_reply`. `end_tokens` are the ids
    that end a reply.
    """

    def __init__(self, chat: ChatTokenizer, end_tokens: Collection[int]) -> None:
        self._shared_chat = chat
        self._template = chat.template
        self._control_tokens = chat.control_tokens
        self._end_tokens = frozenset(end_tokens)
        self._check_role = cache(self._refuse_if_left_out)

    def protected(self, messages: Messages, given: int | None) -> Messages:
        """Mark the text of control tokens in `messages`, so that it is encoded as ordinary tokens.

        Otherwise a web page that a tool fetched could end the tool's message, and start one that
        seems to be the user's. The first `given` messages are a row's prompt, which may use control
        tokens, and the others are replies and observations. With None, all come from an agent.

        Replies and an agent's own messages keep tags such as `<think>`. Surrogate code points and
        the marks that rendering uses become U+FFFD.
        """
        follows_call = False
        for index, message in enumerate(messages):
            role = message["role"]
            is_given = given is not None and index < given and role in SPEAKERS
            if index and role != "assistant" and not is_given:
                self._check_role(role, follows_call and role == "tool")
            follows_call = follows_call if role == "tool" else bool(message.get("tool_calls"))
        return self._with_marks(messages, given)

    def render(self, messages: Messages, variables: dict[str, Any]) -> str:
        """Return the text of the messages, up to where the next reply begins."""
        messages = self._template.as_served(self._alternating(messages))
        return self._template.render(messages, _WHERE, True, variables)

    def encode_finished(
        self, messages: Messages, given: int | None, variables: dict[str, Any]
    ) -> list[int]:
        """Return the tokens of a finished conversation, with its reasoning. No BOS is added.

        This protects the messages itself. Where the template cannot write a role or a tool call,
        they are changed as `in_a_form_for` describes.
        """

        def render(messages: Messages) -> str:
            placed = self._template.with_reasoning_placed(self._alternating(messages))
            return self._template.render(placed, _WHERE, False, variables)

        text = render(in_a_form_for(render, self._with_marks(messages, given)))
        return self._chat.encode_literally(*_without_marks(text))[0]

    def encode(self, text: str) -> np.ndarray:
        """Return the tokens of a whole text from `render`."""
        plain, literals = _without_marks(text)
        return np.array(self._chat.encode([plain], [literals])[0], np.int32)

    def after_reply(
        self, messages: Messages, index: int, variables: dict[str, Any], last_sampled: int
    ) -> np.ndarray | None:
        """Return the tokens that close the reply at `index`, give the rest, and open a new reply.

        `last_sampled` is that reply's last token. If it is already the first closing token, it is
        not repeated. The result is None if the template's text does not show where the reply ends.
        """
        reply = messages[index]
        if calls := reply.get("tool_calls"):
            last = with_function(calls[-1], name=function_of(calls[-1])["name"] + _REPLY_MARK)
            reply = reply | {"tool_calls": [*calls[:-1], last]}
        else:
            reply = reply | {"content": reply["content"] + _REPLY_MARK}
        text = self.render([*messages[:index], reply, *messages[index + 1 :]], variables)
        _, is_found, rest = text.partition(_REPLY_MARK)
        if not is_found:
            return None
        plain, literals = _without_marks(rest.replace(_REPLY_MARK, ""))
        ids, _ = self._chat.encode_literally(plain, literals)
        if calls:  # The rest starts with the last call's arguments.
            end = next((at for at, token in enumerate(ids) if token in self._closing_tokens), None)
            if end is None:
                return None
            ids = ids[end:]
        is_closed = last_sampled in self._end_tokens and ids[:1] == [last_sampled]
        return np.array(ids[1:] if is_closed else ids, np.int32)

    @cached_property
    def _closing_tokens(self) -> frozenset[int]:
        """These tokens end a reply, and no protected text can spell them."""
        return self._end_tokens.intersection(self._control_tokens.texts)

    def _alternating(self, messages: Messages) -> Messages:
        return _with_user_messages_joined(messages) if self._needs_alternation else messages

    def _with_marks(self, messages: Messages, given: int | None) -> Messages:
        marked = []
        for index, message in enumerate(messages):
            role = message["role"]
            if role in SPEAKERS and given is not None and index < given:
                marked.append(message)
                continue
            keeps_tags = role == "assistant" or (given is None and role in SPEAKERS)
            marked.append(_with_texts(message, partial(self._marked, keeps_tags=keeps_tags)))
        return marked

    def _marked(self, text: str, keeps_tags: bool) -> str:
        return self._control_tokens.marked(_NOT_TEXT.sub("\ufffd", text), _LITERAL_MARK, keeps_tags)

    def _refuse_if_left_out(self, role: str, answers_call: bool) -> None:
        """Gemma 4's template writes a tool's message only after a reply that has a call."""
        reply, observation = _ANSWER, {"role": role, "content": _REPLY_MARK}
        if answers_call:
            reply, observation = _CALLING, observation | {"tool_call_id": "call00001", "name": "f"}
        text = self._try_render([_QUESTION, reply, observation])
        if text is not None and _REPLY_MARK not in text:
            raise UserError(
                f"the chat template leaves out an observation with the role {role}; give the "
                "message another role, or set policy.tokenizer.chat_template"
            )

    @cached_property
    def _needs_alternation(self) -> bool:
        """This is true if the template refuses two user messages in a row, as Gemma's does."""
        return self._try_render([_QUESTION, _QUESTION]) is None

    def _try_render(self, messages: Messages) -> str | None:
        try:
            return self._template.render(messages, _WHERE, True, {})
        except UserError:
            return None

    @cached_property
    def _chat(self) -> ChatTokenizer:
        """This has a copy of the tokenizer, since another thread uses the original for prompts."""
        chat = copy.copy(self._shared_chat)
        chat.tokenizer = copy.deepcopy(chat.tokenizer)
        return chat


def starts_with(text: str, start: int, expected: str) -> bool:
    """Say whether a text from `render` has `expected` at `start`, apart from white space."""
    found = text[start : start + 2 * len(expected) + 100].replace(_LITERAL_MARK, "")
    return "".join(found.split()).startswith("".join(expected.split()))


def with_images(
    tokens: np.ndarray, tagged: np.ndarray, expanded: np.ndarray, images: Sequence[Image]
) -> tuple[np.ndarray, list[Image]]:
    """Put a prompt's images into `tokens`, a context in which each is still the text `<image>`.

    `tagged` is the prompt in that form, and `expanded` is the prompt with its `images`. The stretch
    in which those two differ is found in `tokens`, and replaced.
    """
    start = min(shared_length(tagged, expanded), images[0].start)
    tail = shared_length(tagged[start:][::-1], expanded[images[-1].stop :][::-1])
    stretch = tagged[start : len(tagged) - tail]
    earlier = sum(place < start for place in _places(stretch, tagged))
    places = _places(stretch, tokens)[earlier:]
    if not places:
        raise UserError(
            "the chat template rewrites the text beside a prompt's images as the conversation goes "
            "on, so they cannot be placed; put some text after the last image"
        )
    before, after = tokens[: places[0]], tokens[places[0] + len(stretch) :]
    moved = [replace(image, start=image.start + len(before) - start) for image in images]
    return np.concatenate([before, expanded[start : len(expanded) - tail], after]), moved


def shared_length(first: np.ndarray, second: np.ndarray) -> int:
    """Count the tokens at the start that the two arrays have in common."""
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


def _places(part: np.ndarray, whole: np.ndarray) -> list[int]:
    starts: list[int] = np.flatnonzero(whole == part[0]).tolist()
    return [start for start in starts if np.array_equal(whole[start : start + len(part)], part)]


def _without_marks(text: str) -> tuple[str, list[int]]:
    """Return the text without its marks, and the offset of each control token that had one."""
    segments = text.split(_LITERAL_MARK)
    return "".join(segments), [end - 1 for end in accumulate(map(len, segments[:-1]))]


def _with_texts(value: Any, change: Callable[[str], str]) -> Any:
    """Apply `change` to every text in a message, such as the arguments of its tool calls."""
    if isinstance(value, dict):
        return {_with_texts(key, change): _with_texts(it, change) for key, it in value.items()}
    if isinstance(value, list):
        return [_with_texts(entry, change) for entry in value]
    return change(value) if isinstance(value, str) else value


def _with_user_messages_joined(messages: Messages) -> Messages:
    joined: list[Message] = []
    for message in messages:
        if joined and joined[-1]["role"] == message["role"] == "user":
            message = message | {"content": f"{joined.pop()['content']}\n\n{message['content']}"}
        joined.append(message)
    return joined
