"""An episode samples replies to chat messages, and keeps the exact tokens of each.

Whoever drives the episode deals in messages, and may rewrite them between calls. A call that has an
earlier reply among its messages continues from the ids of that reply. Any other call starts a new
branch. docs/design/episodes.md explains the rules.
"""

import asyncio
import json
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any, Literal, NamedTuple

import numpy as np

from nemo_rl.batch.images import Image
from nemo_rl.config.env import OwnEnvConfig
from nemo_rl.data.chat.contexts import ContextEncoder, starts_with, with_images
from nemo_rl.data.chat.messages import Message, Messages
from nemo_rl.data.chat.reasoning import ReplyDecoder, after_reasoning, reasoning_of
from nemo_rl.data.chat.reply_parser import ReplyParser
from nemo_rl.data.chat.tokenizer import ChatTokenizer
from nemo_rl.data.chat.tools import function_of
from nemo_rl.data.prompts import Prompt
from nemo_rl.errors import UserError
from nemo_rl.generation.engine import Request, Response
from nemo_rl.rollouts.request import reply_limit, seed_from
from nemo_rl.rollouts.types import Turn
from nemo_rl.sampling import Sampling


class ContextFull(Exception):
    """The messages take so many `tokens` that no reply fits within `limit`."""

    def __init__(self, tokens: int, limit: int) -> None:
        super().__init__(
            f"the messages take {tokens} tokens, which leaves no room for a reply in "
            f"policy.max_total_sequence_length={limit}"
        )
        self.tokens, self.limit = tokens, limit


class TurnLimit(Exception):
    """The episode has already asked for `limit` replies."""

    def __init__(self, limit: int) -> None:
        super().__init__(
            f"the episode has used all its {limit} turns; env.NAME.max_turns sets that"
        )
        self.limit = limit


@dataclass(frozen=True)
class Completion:
    """A completion is one reply, in the forms that the driver of an episode needs."""

    message: Message
    """This has any `reasoning_content` and `tool_calls`, and its content ends before a stop string.

    For an environment class, nothing is parsed, and the content is `text`.
    """
    text: str
    """This is the whole reply, as `ReplyDecoder.decode` gives it."""
    finish_reason: Literal["stop", "length", "tool_calls"]
    prompt_tokens: int
    response: Response
    malformed: str | None = None
    """If the reply has a tool call that cannot be read, this tells the model why."""


def parses_replies(environment: OwnEnvConfig) -> bool:
    """Say whether the environment's replies are split into reasoning, content and tool calls."""
    return environment.kind not in (None, "class")


class ChatCodec:
    """This holds what the episodes of a run share for going between messages and tokens.

    It has a parser only if it `parses`, as it must if any environment `parses_replies`.
    """

    def __init__(
        self, chat: ChatTokenizer, end_tokens: Collection[int], parses: bool = True
    ) -> None:
        self.encoder = ContextEncoder(chat, end_tokens)
        self.decoder = ReplyDecoder(chat)
        self.parser = ReplyParser(chat) if parses else None


@dataclass(frozen=True)
class EpisodeSettings:
    """These say how an episode's replies are sampled, and how many and how long they may be."""

    environment: OwnEnvConfig
    sampling: Sampling
    seed: Sequence[int]
    """Each call gets a random stream of its own, from this and the call's number."""
    max_turns: int
    max_length: int
    max_new_tokens: int | None = None
    priority: int = 0


class _Gist(NamedTuple):
    """This is what must be equal in a message when it is sent again."""

    role: str
    content: str
    calls: str

    @classmethod
    def of(cls, message: Message) -> "_Gist":
        role, content = message["role"], message["content"]
        calls = [function_of(call) for call in message.get("tool_calls", ())]
        return cls(
            role,
            (after_reasoning(content) if role == "assistant" else content).strip(),
            json.dumps(calls, sort_keys=True, default=str) if calls else "",
        )


@dataclass(frozen=True)
class _Context:
    """This is what one call asked the policy to continue."""

    messages: Messages
    gists: list[_Gist]
    variables: dict[str, Any]
    text: str
    tokens: np.ndarray
    images: Sequence[Image]
    parent: int | None
    observed: np.ndarray
    """These are the tokens after the parent's reply, or without a parent all of `tokens`."""


@dataclass(frozen=True)
class _Answered:
    """This is a finished call, which later calls may continue."""

    context: _Context
    completion: Completion
    thought: str
    """This is the reply up to the end of its reasoning, as it was sampled."""
    stop: Sequence[str]

    def is_repeated_by(self, message: Message) -> bool:
        """Say whether `message` is this reply. It may lack the reasoning, or add a stop string."""
        own = self.completion.message
        forms = [own | {"content": own["content"] + ending} for ending in ("", *self.stop)]
        is_same = _Gist.of(message) in map(_Gist.of, forms)
        return is_same and _reasoning_in(message) in ("", _reasoning_in(own))


class Episode:
    """An episode is everything that the policy is asked and answers for one sample of a prompt.

    Use it only on the event loop of the rollouts.
    """

    def __init__(
        self,
        prompt: Prompt,
        settings: EpisodeSettings,
        codec: ChatCodec,
        generate: Callable[[Request], Awaitable[Response]],
    ) -> None:
        self.prompt = prompt
        self.settings = settings
        self.sampling = settings.sampling
        self.turns: list[Turn] = []
        """These are the replies, in the order in which they ended."""
        self.counts: Counter[str] = Counter()
        """A step adds these up over its episodes, and logs each as `train/KEY`."""
        self._codec = codec
        self._parser = codec.parser if parses_replies(settings.environment) else None
        self._generate = generate
        self._answered: list[_Answered] = []
        self._calls: list[asyncio.Task[Completion]] = []
        self._tool_call_numbers = count(1)
        self.opening = [] if settings.environment.kind == "agent" else prompt.messages
        """The episode starts with these of the prompt's messages. They do not include a prefill."""
        self._prefill = ""
        if self.opening and self.opening[-1]["role"] == "assistant":
            self.opening, self._prefill = self.opening[:-1], self.opening[-1]["content"]
        self._given = None if settings.environment.kind == "agent" else len(self.opening)

    @property
    def turns_left(self) -> int:
        return self.settings.max_turns - len(self._calls)

    @property
    def last_exchange(self) -> tuple[Messages, Completion]:
        """These are the messages of the call that ended last, and the reply to them."""
        return self._answered[-1].context.messages, self._answered[-1].completion

    async def reply(
        self,
        messages: Messages,
        *,
        variables: dict[str, Any] | None = None,
        max_tokens: int | None = None,
        stop: Sequence[str] = (),
    ) -> Completion:
        """Sample a reply to `messages`, which are in the form that `standardized` gives.

        `variables` go to the chat template, and may hold `tools`. Calls may overlap. If the caller
        is cancelled, the reply is still sampled and kept. This raises `TurnLimit`, `ContextFull`,
        or UserError if the chat template cannot write the messages.
        """
        settings = self.settings
        if not self.turns_left:
            raise TurnLimit(settings.max_turns)
        context = self._context(list(messages), variables or {})
        room = settings.max_length - len(context.tokens)
        if room < 1:
            raise ContextFull(len(context.tokens), settings.max_length)
        request = Request(
            context.tokens,
            samples=1,
            max_new_tokens=reply_limit(room, settings.max_new_tokens, max_tokens),
            sampling=settings.sampling,
            priority=settings.priority,
            images=context.images,
            seed=seed_from(*settings.seed, len(self._calls)),
            stop=tuple(stop),
        )
        self._calls.append(asyncio.create_task(self._sample(context, request)))
        return await asyncio.shield(self._calls[-1])

    def reward_last_turn(self, reward: float) -> None:
        """Add to what the log shows as the latest turn's reward."""
        last = self.turns[-1]
        self.turns[-1] = last._replace(reward=(last.reward or 0.0) + reward)

    async def finish_replies(self) -> None:
        """Wait for the replies that nobody waits for any more, and raise any error of an engine."""
        await asyncio.gather(*self._calls)

    def _context(self, messages: Messages, variables: dict[str, Any]) -> _Context:
        """Return the tokens of `messages`, with the sampled ids of as many replies as can stay."""
        self._check_tools(messages, variables)
        encoder = self._codec.encoder
        protected = encoder.protected(messages, self._given)
        text = encoder.render(protected, variables)
        gists = list(map(_Gist.of, messages))
        for parent in self._replies_among(messages, gists, variables):
            earlier = self._answered[parent]
            if not (self.settings.environment.keep_reasoning or _is_intact(earlier, text)):
                continue
            before, sampled = earlier.context, earlier.completion.response.tokens
            observed = encoder.after_reply(protected, len(before.gists), variables, sampled[-1])
            if observed is not None:
                tokens = np.concatenate([before.tokens, sampled, observed])
                images = before.images
                return _Context(messages, gists, variables, text, tokens, images, parent, observed)
        tokens, images = self._encode_whole(messages, variables, text)
        return _Context(messages, gists, variables, text, tokens, images, None, tokens)

    def _check_tools(self, messages: Messages, variables: dict[str, Any]) -> None:
        uses_tools = variables.get("tools") or any("tool_calls" in message for message in messages)
        if uses_tools and self._parser and (reason := self._parser.why_no_tools):
            raise UserError(reason)

    def _replies_among(
        self, messages: Messages, gists: list[_Gist], variables: dict[str, Any]
    ) -> list[int]:
        """Return the turns whose messages and reply start `messages`, the longest first."""
        found = []
        for turn, earlier in enumerate(self._answered):
            index = len(earlier.context.gists)
            if (
                index < len(messages)
                and gists[:index] == earlier.context.gists
                and variables == earlier.context.variables
                and earlier.is_repeated_by(messages[index])
            ):
                found.append((index, turn))
        return [turn for _, turn in sorted(found, reverse=True)]

    def _encode_whole(
        self, messages: Messages, variables: dict[str, Any], text: str
    ) -> tuple[np.ndarray, Sequence[Image]]:
        prompt, encoder = self.prompt, self._codec.encoder
        if not self.opening:
            return encoder.encode(text), ()
        is_prompt = len(messages) == self._given and variables == prompt.variables
        if is_prompt and self.settings.environment.needs_prompts:
            return prompt.tokens, prompt.images
        if self._prefill and not self._calls:
            raise UserError(
                f"{prompt.where}: continue_final_message cannot go with tools, or with a first "
                "observation from reset(); turn it off for this source"
            )
        if not prompt.images:
            return encoder.encode(text), ()
        opening = encoder.protected(self.opening, self._given)
        tagged = encoder.encode(encoder.render(opening, prompt.variables) + self._prefill)
        return with_images(encoder.encode(text), tagged, prompt.tokens, prompt.images)

    async def _sample(self, context: _Context, request: Request) -> Completion:
        response = await self._generate(request)
        opening_tag, text = self._codec.decoder.decode(
            context.observed.tolist(), [[], response.tokens.tolist()]
        )
        content = text
        if self._prefill and context.tokens is self.prompt.tokens:
            content = self._prefill + text.removeprefix(opening_tag)
        message, malformed = {"role": "assistant", "content": content}, None
        if self._parser:
            message, malformed = self._parsed(self._parser, context, request, response)
        reason: Literal["stop", "length", "tool_calls"] = "length" if response.truncated else "stop"
        if "tool_calls" in message and not response.truncated:
            reason = "tool_calls"
        completion = Completion(message, text, reason, len(context.tokens), response, malformed)
        thought = content.removesuffix(after_reasoning(content)).removeprefix(opening_tag)
        thought = self._codec.decoder.as_in_template(thought)
        self._answered.append(_Answered(context, completion, thought, request.stop))
        self.turns.append(Turn(context.observed, response, None, context.parent, context.images))
        return completion

    def _parsed(
        self, parser: ReplyParser, context: _Context, request: Request, response: Response
    ) -> tuple[Message, str | None]:
        """Return the reply as a message, and what is wrong with its tool calls if anything is."""
        tools = context.variables.get("tools")
        parsed = parser.parse(
            context.observed.tolist(), response.tokens.tolist(), tools, request.stop
        )
        message: Message = {"role": "assistant", "content": parsed.content}
        if parsed.reasoning:
            message["reasoning_content"] = parsed.reasoning
        if parsed.calls:
            message["tool_calls"] = [
                # Mistral's templates take only ids of nine letters and digits.
                {
                    "id": f"call{next(self._tool_call_numbers):05}",
                    "type": "function",
                    "function": it,
                }
                for it in parsed.calls
            ]
        if tools:
            self.counts["tool_calls"] += len(parsed.calls)
            self.counts["malformed_tool_calls"] += parsed.malformed is not None
        return message, parsed.malformed


def _is_intact(earlier: _Answered, text: str) -> bool:
    """Say whether the template, in `text`, still writes that call's context and its reasoning."""
    before = earlier.context.text
    return text.startswith(before) and starts_with(text, len(before), earlier.thought)


def _reasoning_in(message: Message) -> str:
    return (message.get("reasoning_content") or reasoning_of(message["content"])).strip()
